"""Instances, scenes, datasets and contacts. Labels and predictions use the same types."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from syn2real.config import Split
from syn2real.files import hash_value
from syn2real.structures.boxes import Affine, Box, Point, RangeSpan, Size, get_box_center
from syn2real.structures.masks import Mask

SPLITS: tuple[Split, ...] = get_args(Split)
SceneHashes = dict[str, str]  # file digest -> encoded perceptual hash, which identifies the seabed in any encoding
BACKGROUND_LABELS = "empty seabed"  # `provenance["labels"]` of a dataset of target-domain backgrounds


@dataclass(frozen=True)
class Instance:
    """One labeled or predicted object.

    Attributes:
        box: The bounding box, in image pixels.
        label: The class name.
        mask: None if there is only a box.
        score: The confidence, from 0 to 1. Labels have 1.
        mask_is_derived: The mask was estimated ("model-labelled"), not drawn by an annotator or the simulator.
        is_synthetic: A generator produced the object.
    """

    box: Box
    label: str
    mask: Mask | None = None
    score: float = 1.0
    mask_is_derived: bool = False
    is_synthetic: bool = False

    def apply_affine(self, affine: Affine) -> Instance:
        """Return a copy with the box and mask transformed.

        Args:
            affine: From the current image coordinates to the new ones.
        """
        return replace(self, box=affine.transform_box(self.box), mask=self.mask and self.mask.apply_affine(affine))


@dataclass
class Scene:
    """One image file with its instances and metadata.

    Attributes:
        path: The image file.
        size: Width and height in pixels, after EXIF orientation.
        instances: The labeled or predicted objects.
        digest: The hash of the file's contents, which identifies it under any name.
        split: The split that the scene is assigned to.
        group: Scenes with the same group id share seabed.
        is_copy: Another file shows the same frame and is used instead.
        is_waterfall: The image shows port and starboard, with the nadir at its center.
        background: For a synthetic image, the digest of the real scene that supplied the background.
        range_fraction: For a chip of a waterfall, the range of its object: 0 at the nadir, 1 at the far edge.
        range_span: For a synthetic image or target-domain background cropped from a waterfall, its edges' ranges.
        clutter: For a target-domain background, the locations of low-score detections, in pixels.
        metres_per_px: The ground resolution, if the file records it.
        source_scale: For a chip, its pixels per pixel of the image that it was cropped from.
        named_split: The split that the source dataset specifies. Not stored.
        has_no_label_file: No label file was found for the image. Not stored.
        has_skipped_labels: Its label file marks something that is not in `instances`, such as a point. Not stored.
        scale: Working pixels per image pixel, if known; otherwise it is inferred. Not stored.
    """

    path: Path
    size: Size
    instances: list[Instance] = field(default_factory=list)
    digest: str = ""
    split: Split = "train"
    group: int = 0
    is_copy: bool = False
    is_waterfall: bool = False
    background: str | None = None
    range_fraction: float | None = None
    range_span: RangeSpan | None = None
    clutter: list[Point] = field(default_factory=list)
    metres_per_px: float | None = None
    named_split: Split | None = None
    has_no_label_file: bool = False
    scale: float | None = None
    source_scale: float | None = None
    has_skipped_labels: bool = False

    def get_range_fraction(self, instance: Instance) -> float | None:
        """Return an object's range, from 0 at the nadir to 1 at the far edge, or None if unknown.

        Args:
            instance: An object in this scene's pixel coordinates.
        """
        if not self.is_waterfall:
            return self.range_fraction
        return abs(2 * get_box_center(instance.box)[0] / self.size[0] - 1)


@dataclass
class SceneCollection:
    """A dataset: its scenes, class names and provenance.

    Attributes:
        classes: The class names, in category id order.
        scenes: The scenes of every split, including duplicates.
        directory: The root that stored file names are relative to.
        preparation_settings: The dataset settings that `prepare` applied, which cannot be changed afterward.
        source_scenes: If synthetic, digest -> file name of each real labeled scene that it was derived from.
        site_scenes: Digest -> file name of each unlabeled target-domain scene that it was derived from.
        object_px: If synthetic, the median real object size in pixels, at the scale used for generation.
        provenance: If synthetic, the generation scale and speed, and the origin of the labels (`labels`).
        is_optical: The scenes are color photographs, which only the unconditional generators accept.
        warnings: One message for each label or file that was skipped or repaired during reading.
        file_statuses: The status of each file of the sources, and the reason for it. Not stored.
        source_hashes: If chips, group id -> the `SceneHashes` of the images that they were cropped from.
        site_hashes: If target-domain backgrounds, the `SceneHashes` of `site_scenes`.
        inherited_hashes: If synthetic, the `inherited_hashes` of the checkpoints that generated and labelled it.
        source_names: Short names of what it was prepared or made from, for tracking.
    """

    classes: list[str]
    scenes: list[Scene]
    directory: Path = Path()
    preparation_settings: dict[str, Any] = field(default_factory=dict)
    source_scenes: dict[str, str] | None = None
    site_scenes: dict[str, str] = field(default_factory=dict)
    object_px: float | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    is_optical: bool = False
    warnings: list[str] = field(default_factory=list)
    file_statuses: dict[Path, tuple[str, str]] = field(default_factory=dict)
    source_hashes: dict[str, SceneHashes] = field(default_factory=dict)
    site_hashes: SceneHashes = field(default_factory=dict)
    inherited_hashes: SceneHashes = field(default_factory=dict)
    source_names: list[str] = field(default_factory=list)

    @property
    def is_chips(self) -> bool:
        """Whether the scenes are chips. A chip's first instance is the object that it was cropped around."""
        return bool(self.preparation_settings.get("chip_px"))

    @property
    def is_background(self) -> bool:
        """Whether the scenes are target-domain backgrounds with no objects."""
        return self.provenance.get("labels") == BACKGROUND_LABELS

    @property
    def is_synthetic(self) -> bool:
        """Whether it is generated data or a site's backgrounds. A site's `source_scenes` may be empty."""
        return bool(self.source_scenes) or self.is_background

    def get_split(self, split: Split) -> list[Scene]:
        """Return the scenes of one split, excluding duplicates.

        Args:
            split: "train", "validation" or "test".
        """
        return [scene for scene in self.scenes if scene.split == split and not scene.is_copy]

    def get_relative_name(self, scene: Scene) -> str:
        """Return a scene's path relative to `directory`, with forward slashes.

        Args:
            scene: A scene whose file is under `directory`.
        """
        return scene.path.relative_to(self.directory).as_posix()

    def compute_fingerprint(self) -> str:
        """Return a hash of the images, labels and splits that is independent of the files' locations."""
        return hash_value(
            [
                (
                    scene.digest,
                    scene.split,
                    scene.is_copy,
                    scene.is_waterfall,
                    [
                        (
                            instance.label,
                            [round(float(coordinate), 2) for coordinate in instance.box],
                            instance.mask and instance.mask.to_rle(scene.size),
                        )
                        for instance in scene.instances
                    ],
                )
                for scene in self.scenes
            ]
        )

    def summarize_splits(self) -> dict[str, dict[str, int]]:
        """Return the counts of `scenes`, `groups` and `objects` in each non-empty split."""
        return {
            split: {
                "scenes": len(scenes),
                "groups": len({scene.group for scene in scenes}),
                "objects": count_objects(scenes),
            }
            for split in SPLITS
            if (scenes := self.get_split(split))
        }


@dataclass(frozen=True)
class ContactMeasurement:
    """A contact's position and dimensions, each None if it cannot be measured. The fields are contacts.csv columns.

    Attributes:
        latitude: WGS 84 degrees north.
        longitude: WGS 84 degrees east.
        length_m: The object's longer horizontal dimension, in meters.
        width_m: The object's shorter horizontal dimension, in meters.
        height_m: The height above the seabed, in meters, estimated from the shadow.
    """

    latitude: float | None = None
    longitude: float | None = None
    length_m: float | None = None
    width_m: float | None = None
    height_m: float | None = None


@dataclass(frozen=True)
class Contact:
    """A detection as it is reported to the user.

    Attributes:
        image: The name of the image that contains it.
        instance: The detection, in that image's pixels.
        measurement: Its geographic position and dimensions, where navigation data gives them.
        frame_index: The index of the frame that contains it, unique across all input files.
        sightings: The number of detections merged into this contact.
        chip: A JPEG-encoded crop around it.
    """

    image: str
    instance: Instance
    measurement: ContactMeasurement = field(default_factory=ContactMeasurement)
    frame_index: int = 0
    sightings: int = 1
    chip: bytes = b""


def count_objects(scenes: list[Scene]) -> int:
    """Return the total number of instances.

    Args:
        scenes: All are counted, including any duplicates.
    """
    return sum(len(scene.instances) for scene in scenes)
