"""Conversion of scenes to network inputs, and random sampling from them.

A view is an image rescaled to a standard object size (the working scale). A waterfall has a view per side, with port
mirrored so that all shadows fall to the right.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from cachetools import LRUCache

from syn2real.datasets.images import read_grayscale
from syn2real.sonar.measurement import find_strongest_blobs
from syn2real.structures.boxes import (
    Affine,
    Box,
    Point,
    RangeSpan,
    Size,
    contains_point,
    get_box_area,
    get_box_center,
    get_box_size,
    slice_range_span,
)
from syn2real.structures.scenes import Instance, Scene, SceneCollection

NADIR_MARGIN_PX = 16  # each side's view extends this far past the nadir, so objects on the nadir are complete
MAX_UPSAMPLING = 4
# PreprocessingConfig field -> key in checkpoints and ONNX metadata. The keys are a released format.
STORED_KEYS = {
    "scale": "scale",
    "has_fixed_shadow_direction": "one_way",
    "swath_px": "swath_px",
    "waterfall_widths": "waterfall_widths",
}
CACHE_BYTES = 1_000_000_000  # of decoded views, per SceneSampler
MINED_FRACTION = 0.6  # of clutter samples that come from a detector's weak contacts, if there are any


@dataclass(frozen=True)
class ViewTransform:
    """The rescaling, optional mirroring and cropping that produce one view of an image.

    Attributes:
        scaled_size: Width and height of the whole image after rescaling.
        first_column: Column of the rescaled, possibly mirrored, image at which the view starts.
        mirrored: Whether the image is mirrored horizontally.
        affine: Maps the file's pixels to the view's.
        range_span: Range fractions of the view's left and right edges. None unless it is a side of a waterfall.
    """

    scaled_size: Size
    first_column: int
    mirrored: bool
    affine: Affine
    range_span: RangeSpan | None

    @classmethod
    def from_size(cls, size: Size, scale: float, mirrored: bool, from_nadir: bool) -> ViewTransform:
        """Create the transform for an image of a given size.

        Args:
            size: Width and height of the image file.
            scale: View pixels per file pixel.
            mirrored: Whether to mirror horizontally, before cropping.
            from_nadir: Whether to keep only the right half, plus `NADIR_MARGIN_PX`.
        """
        width, height = (max(1, round(side * scale)) for side in size)
        first_column = max(0, width // 2 - NADIR_MARGIN_PX) if from_nadir else 0
        scale_x, shift_x = (-width / size[0], width) if mirrored else (width / size[0], 0)
        span = (2 * first_column / width - 1, 1.0) if from_nadir else None
        return cls(
            (width, height), first_column, mirrored, Affine(scale_x, height / size[1], shift_x - first_column, 0), span
        )

    @property
    def size(self) -> Size:
        """Width and height of the view."""
        return self.scaled_size[0] - self.first_column, self.scaled_size[1]

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return the view's pixels as a contiguous array.

        Args:
            image: The whole image, at the file's resolution.
        """
        interpolation = cv2.INTER_AREA if self.scaled_size[0] < image.shape[1] else cv2.INTER_LINEAR
        scaled = cv2.resize(image, self.scaled_size, interpolation=interpolation)
        return np.ascontiguousarray(scaled[:, :: -1 if self.mirrored else 1][:, self.first_column :])

    def contains_box(self, box: Box) -> bool:
        """Return whether a box's center is in the view and on the view's side of the nadir.

        Args:
            box: In the view's pixels.
        """
        return contains_point((NADIR_MARGIN_PX if self.first_column else 0, 0, *self.size), get_box_center(box))

    def may_contain_box(self, box: Box) -> bool:
        """Like `contains_box` with a tolerance, since each side may locate a nadir object just on the other side.

        Args:
            box: In the view's pixels.
        """
        return self.contains_box(Affine(shift_x=NADIR_MARGIN_PX / 4).transform_box(box)) or self.contains_box(box)


@dataclass(frozen=True)
class PreprocessingConfig:
    """Determines the views of an image. It is stored in checkpoints, so it holds plain values only.

    Attributes:
        scale: Working pixels per file pixel.
        has_fixed_shadow_direction: Whether shadows always fall to the right in training.
        swath_px: If set, waterfalls are rescaled to this width instead of by `scale`.
        waterfall_widths: Distinct widths of the training waterfalls, in file pixels.
    """

    scale: float
    has_fixed_shadow_direction: bool = False
    swath_px: float | None = None
    waterfall_widths: list[int] = field(default_factory=list)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> PreprocessingConfig:
        """Read the form that checkpoints and ONNX files store.

        Args:
            values: Keyed by the values of `STORED_KEYS`. Missing optional keys take their defaults.
        """
        return cls(**{name: values[key] for name, key in STORED_KEYS.items() if key in values})

    def to_dict(self) -> dict[str, Any]:
        """Return the form that checkpoints and ONNX files store."""
        return {key: getattr(self, name) for name, key in STORED_KEYS.items()}

    @classmethod
    def from_scenes(cls, dataset: SceneCollection, object_px: float) -> PreprocessingConfig:
        """Fit the scale and shadow direction to a dataset.

        Args:
            dataset: Only its training split is used.
            object_px: Target median of the square root of box area, in working pixels.
        """
        if dataset.is_chips:
            return cls(1.0)  # chips are already at working scale
        # Duplicates are included: they show whether object size is proportional to image width.
        scenes = [scene for scene in dataset.scenes if scene.split == "train"]
        sizes = np.array([math.sqrt(get_box_area(instance.box)) for scene in scenes for instance in scene.instances])
        widths = np.array([scene.size[0] * scene.is_waterfall for scene in scenes for _ in scene.instances])
        is_original = np.array([not scene.is_copy for scene in scenes for _ in scene.instances])
        scale = min(object_px / float(np.median(sizes[is_original])), MAX_UPSAMPLING)
        scale = 1.0 if abs(scale - 1) < 0.15 else scale  # a small rescale is not worth the resampling blur
        has_fixed_shadow_direction = bool(np.mean([scene.is_waterfall for scene in scenes]) >= 0.8)
        sizes, widths = sizes[widths > 0], widths[widths > 0]
        waterfall_widths = sorted({scene.size[0] for scene in scenes if scene.is_waterfall})
        if len(set(widths)) == 1:
            return cls(scale, has_fixed_shadow_direction, scale * int(widths[0]), waterfall_widths)
        if len(widths) and np.log(sizes / widths).std() < np.log(sizes).std():
            swath_px = min(object_px / np.median(sizes / widths), MAX_UPSAMPLING * widths.min())
            return cls(scale, has_fixed_shadow_direction, float(swath_px), waterfall_widths)
        return cls(scale, has_fixed_shadow_direction)

    def get_training_views(self, size: Size, is_waterfall: bool, scale: float | None = None) -> list[ViewTransform]:
        """Return one transform per side of a waterfall, or a single one for any other image.

        Args:
            size: Width and height of the image file.
            is_waterfall: Whether the image is a two-sided waterfall.
            scale: Working pixels per file pixel, if known. Otherwise it is inferred.
        """
        mirror_options = (False, True) if is_waterfall else (False,)
        scale = scale or self._get_candidate_scales(size, is_waterfall)[0]
        return [ViewTransform.from_size(size, scale, mirrored, is_waterfall) for mirrored in mirror_options]

    def compute_area_m2(
        self, size: Size, is_waterfall: bool, pixel_m: float | None, scale: float | None
    ) -> float | None:
        """Return an image's area, or None if `pixel_m` is unknown or the scale is ambiguous.

        Args:
            size: Width and height of the image file.
            is_waterfall: Whether the image is a two-sided waterfall.
            pixel_m: Ground size of a working pixel.
            scale: Working pixels per file pixel, if known. Otherwise it is inferred.
        """
        scales = [scale] if scale else self._get_candidate_scales(size, is_waterfall)
        return math.prod(size) * (scales[0] * pixel_m) ** 2 if pixel_m and len(scales) == 1 else None

    def get_inference_views(
        self, size: Size, is_waterfall: bool, scale: float | None = None, zoom: float = 1
    ) -> list[ViewTransform]:
        """Return a transform for every possible combination of scale and shadow direction.

        Args:
            size: Width and height of the image file.
            is_waterfall: Whether the image is a two-sided waterfall.
            scale: Working pixels per file pixel, if known. Otherwise it is inferred.
            zoom: Additional scale factor, for test-time augmentation.
        """
        mirror_options = (False, True) if is_waterfall or self.has_fixed_shadow_direction else (False,)
        scales = [scale] if scale else self._get_candidate_scales(size, is_waterfall)
        return [
            ViewTransform.from_size(size, view_scale * zoom, mirrored, is_waterfall)
            for view_scale in scales
            for mirrored in mirror_options
        ]

    def _get_candidate_scales(self, size: Size, is_waterfall: bool) -> list[float]:
        if self.swath_px is None or not (is_waterfall or size[0] in self.waterfall_widths):
            return [self.scale]
        swath_scale = self.swath_px / size[0]
        # With one training width, a different width may mean either the same swath or the same pixel size.
        is_ambiguous = len(self.waterfall_widths) == 1 and not 0.8 < swath_scale / self.scale < 1.25
        return [swath_scale, self.scale] if is_ambiguous else [swath_scale]


@dataclass(frozen=True, eq=False)
class SceneView:
    """One view of a scene. Compared and hashed by identity.

    Attributes:
        scene: The source scene.
        transform: Produces the view from the scene's image.
        instances: All of the scene's objects in the view's pixels, including those outside the view.
    """

    scene: Scene
    transform: ViewTransform
    instances: list[Instance]

    def get_range_span(self, left: float, right: float) -> RangeSpan | None:
        """Return the range fractions of two columns, or None if the view's range is unknown.

        Args:
            left: First column, in the view's pixels.
            right: Second column.
        """
        return slice_range_span(self.transform.range_span or self.scene.range_span, self.transform.size[0], left, right)


class SceneSampler:
    """Samples views, objects and clutter from scenes at working scale, and caches the decoded pixels.

    `views` lists every view, and `objects` every (view, instance) pair that `sample_object` can return.

    Args:
        scenes: Usually one split of a dataset.
        preprocessing: Determines each scene's views.
    """

    def __init__(self, scenes: list[Scene], preprocessing: PreprocessingConfig) -> None:
        self.preprocessing = preprocessing
        self.views = [
            SceneView(scene, transform, [instance.apply_affine(transform.affine) for instance in scene.instances])
            for scene in scenes
            for transform in preprocessing.get_training_views(scene.size, scene.is_waterfall)
        ]
        self.objects = [
            (view, instance)
            for view in self.views
            for instance in view.instances
            # Real objects in a synthetic image's background keep their labels, but are not sampled.
            if view.transform.contains_box(instance.box) and (instance.is_synthetic or view.scene.background is None)
        ]
        self._mined_clutter = [
            (view, view.transform.affine.transform_point(point)) for view in self.views for point in view.scene.clutter
        ]
        self._cumulative_areas = np.cumsum([view.transform.size[0] * view.transform.size[1] for view in self.views])
        self._pixel_cache: LRUCache[tuple[Path, ViewTransform], np.ndarray] = LRUCache(CACHE_BYTES, getsizeof=np.size)
        self._clutter_cache: dict[SceneView, np.ndarray] = {}

    def create_synthetic_sampler(self, synthetic: SceneCollection) -> SceneSampler:
        """Return a sampler of synthetic images, rescaled to this sampler's working scale.

        Args:
            synthetic: Its `object_px` gives the scale at which it was generated. If None, it is not rescaled.
        """
        return SceneSampler(
            synthetic.scenes, PreprocessingConfig(self.object_px / (synthetic.object_px or self.object_px))
        )

    @property
    def instances(self) -> list[Instance]:
        """The objects that can be sampled, each in its view's pixels."""
        return [instance for _, instance in self.objects]

    @property
    def object_px(self) -> float:
        """Square root of the objects' median box area, in working pixels."""
        return float(np.median([get_box_area(instance.box) for instance in self.instances]) ** 0.5)

    def get_pixel_m(self, metres_per_px: float | None) -> float | None:
        """Return the size of a working pixel, or None unless every image with an object has a known scale.

        Args:
            metres_per_px: The size of a file's pixel, before any resize to chips. By default, each scene's own.
        """
        sizes = [
            (metres_per_px / (view.scene.source_scale or 1) if metres_per_px else view.scene.metres_per_px or math.nan)
            / view.transform.affine.scale_y
            for view, _ in self.objects
        ]
        return float(np.median(sizes)) if np.isfinite(sizes).all() else None

    def sample_object(self, rng: np.random.Generator) -> tuple[SceneView, Instance]:
        """Return a uniformly chosen object and its view.

        Args:
            rng: Source of randomness.
        """
        return self.objects[rng.integers(len(self.objects))]

    def sample_view(self, rng: np.random.Generator) -> SceneView:
        """Return a view, with probability proportional to its area.

        Args:
            rng: Source of randomness.
        """
        cumulative_areas = self._cumulative_areas
        return self.views[np.searchsorted(cumulative_areas, rng.random() * cumulative_areas[-1], side="right")]

    def sample_clutter(self, rng: np.random.Generator) -> tuple[SceneView, Point]:
        """Return a view and an unlabeled, object-like location in it, or a uniform location if it has none.

        Args:
            rng: Source of randomness.
        """
        if self._mined_clutter and rng.random() < MINED_FRACTION:
            return self._mined_clutter[rng.integers(len(self._mined_clutter))]
        view = self.sample_view(rng)
        if view not in self._clutter_cache:
            locations = find_strongest_blobs(self.read_pixels(view))
            is_labeled = [
                any(contains_point(instance.box, tuple(location)) for instance in view.instances)
                for location in locations
            ]
            self._clutter_cache[view] = locations[~np.array(is_labeled, bool)]
        locations = self._clutter_cache[view]
        x, y = locations[rng.integers(len(locations))] if len(locations) else rng.random(2) * view.transform.size
        return view, (x, y)

    def read_pixels(self, view: SceneView) -> np.ndarray:
        """Return a view's uint8 pixels. The array is cached and shared between calls.

        Args:
            view: One of `views`.
        """
        key = view.scene.path, view.transform
        pixels = self._pixel_cache.get(key)
        if pixels is None:
            pixels = view.transform.apply(read_grayscale(view.scene.path))
            if pixels.size <= CACHE_BYTES:
                self._pixel_cache[key] = pixels
        return pixels


def get_box_size_percentile(instances: list[Instance], percentile: float) -> tuple[float, float]:
    """Return a percentile of the box widths, and the same percentile of the heights.

    Args:
        instances: At least one object.
        percentile: From 0 to 100.
    """
    width, height = np.percentile([get_box_size(instance.box) for instance in instances], percentile, axis=0)
    return float(width), float(height)
