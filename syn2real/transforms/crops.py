"""Fixed-size square chips, one per object: the image type that the paper uses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from syn2real.datasets.images import write_png
from syn2real.datasets.leakage import compute_scene_hashes
from syn2real.files import hash_file
from syn2real.structures.boxes import (
    Affine,
    Box,
    Size,
    clip_box,
    expand_box,
    get_box_area,
    get_box_center,
    intersect_boxes,
    to_pixel_window,
)
from syn2real.structures.scenes import SPLITS, Instance, Scene, SceneCollection, SceneHashes
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler, SceneView

MIN_VISIBLE_FRACTION = 0.4  # of an object's box, for it to be labelled in a chip
MAX_CENTER_OFFSET = 1 / 8  # fraction of a chip's side, so that position does not reveal the object
CLEARANCE_PX = 6  # between free background and any object
ATTEMPTS_PER_BACKGROUND_CROP = 20
MAX_STEM_LENGTH = 60  # characters, so that a chip's name fits in 255 bytes


@dataclass(frozen=True)
class Crop:
    """A square chip and its labels.

    Attributes:
        pixels: uint8 array of shape (side, side).
        instances: Objects in the chip's pixels, starting with the one that it was cropped around.
        scene: The scene that it was cropped from.
        range_fraction: Range of the first object, from 0 at the nadir to 1 at the swath's edge, if known.
        scale: Chip pixels per pixel of the scene's image.
    """

    pixels: np.ndarray
    instances: list[Instance]
    scene: Scene
    range_fraction: float | None = None
    scale: float = 1.0


def crop_objects(sampler: SceneSampler, side_px: int) -> Iterator[Crop]:
    """Yield a chip around each object, with a deterministic random offset.

    Args:
        sampler: Source scenes at working scale.
        side_px: Side of a chip in working pixels.
    """
    rng, used_windows = np.random.default_rng(0), set()
    for view, instance in sampler.objects:
        affine = get_crop_transform(
            view.transform.size,
            get_box_center(instance.box) + rng.uniform(-1, 1, 2) * MAX_CENTER_OFFSET * side_px,
            side_px,
        )
        if (view, affine) not in used_windows:  # a chip-sized image with several objects is used once
            used_windows.add((view, affine))
            primary = instance.apply_affine(affine)
            neighbors = crop_instances(
                affine, (side_px, side_px), [other for other in view.instances if other is not instance]
            )
            yield Crop(
                affine.warp_image(sampler.read_pixels(view), (side_px, side_px)),
                [replace(primary, box=clip_box(primary.box, (side_px, side_px))), *neighbors],
                view.scene,
                view.scene.get_range_fraction(instance.apply_affine(view.transform.affine.invert())),
                view.transform.affine.scale_y,
            )


def crop_backgrounds(sampler: SceneSampler, side_px: int, count: int) -> list[Crop]:
    """Return distinct, deterministically chosen chips of empty seabed on which an object could lie.

    Args:
        sampler: Source scenes at working scale.
        side_px: Side of a chip in working pixels.
        count: Maximum number of chips. Fewer are returned if free background is scarce.
    """
    rng, crops = np.random.default_rng(0), dict[tuple[SceneView, Affine], Crop]()
    for _ in range(count * ATTEMPTS_PER_BACKGROUND_CROP):
        view = sampler.sample_view(rng)
        affine = get_crop_transform(view.transform.size, rng.random(2) * view.transform.size, side_px)
        if is_free_background(view, sampler.read_pixels(view), affine.invert().transform_box((0, 0, side_px, side_px))):
            pixels = affine.warp_image(sampler.read_pixels(view), (side_px, side_px))
            crops[view, affine] = Crop(pixels, [], view.scene, scale=view.transform.affine.scale_y)
            if len(crops) == count:
                break
    return list(crops.values())


def write_chips(dataset: SceneCollection, output_directory: Path, side_px: int, object_px: float) -> SceneCollection:
    """Write a chip per object and return the chips as a dataset. They inherit their scene's split and group.

    The training split also gets up to one background chip per object.

    Args:
        dataset: Whole scenes, already split.
        output_directory: Images are written to its `images` subdirectory.
        side_px: Side of a chip in working pixels.
        object_px: Median object size at working scale.
    """
    preprocessing = PreprocessingConfig.from_scenes(replace(dataset, preparation_settings={}), object_px)
    scenes: list[Scene] = []
    for split in SPLITS:
        sampler = SceneSampler(dataset.get_split(split), preprocessing)
        crops = list(crop_objects(sampler, side_px))
        for crop in crops + (crop_backgrounds(sampler, side_px, len(crops)) if split == "train" and crops else []):
            path = output_directory / "images" / f"{crop.scene.path.stem[:MAX_STEM_LENGTH]}_{len(scenes):05}.png"
            write_png(path, crop.pixels)
            scene = Scene(path, (side_px, side_px), crop.instances, hash_file(path), split, crop.scene.group)
            scene.range_fraction, scene.source_scale = crop.range_fraction, crop.scale
            scene.metres_per_px = crop.scene.metres_per_px and crop.scene.metres_per_px / crop.scale
            scenes.append(scene)
    # A chip is too small to be matched with a whole image, so the leakage check uses its sources' hashes.
    originals = [scene for scene in dataset.scenes if not scene.is_copy]
    hashes, source_hashes = compute_scene_hashes(originals), dict[str, SceneHashes]()
    for scene in originals:
        source_hashes.setdefault(str(scene.group), {})[scene.digest] = hashes[scene.digest]
    return replace(dataset, scenes=scenes, directory=output_directory, source_hashes=source_hashes)


def crop_instances(affine: Affine, size: Size, instances: list[Instance]) -> list[Instance]:
    """Return the instances that have at least `MIN_VISIBLE_FRACTION` of their box in a crop, in the crop's pixels.

    Args:
        affine: Maps source pixels to the crop's pixels.
        size: Width and height of the crop.
        instances: Objects in source pixels.
    """
    transformed = (instance.apply_affine(affine) for instance in instances)
    return [
        replace(instance, box=box)
        for instance in transformed
        if get_box_area(box := clip_box(instance.box, size)) >= MIN_VISIBLE_FRACTION * get_box_area(instance.box)
    ]


def is_free_background(view: SceneView, pixels: np.ndarray, box: Box) -> bool:
    """Return whether a box lies within a view, clear of its objects, on seabed bright enough for an object.

    Args:
        view: Provides the bounds and the existing objects.
        pixels: The view's image.
        box: In the view's pixels.
    """
    if clip_box(box, view.transform.size) != box or not view.transform.contains_box(box):
        return False
    if any(get_box_area(intersect_boxes(expand_box(box, CLEARANCE_PX), instance.box)) for instance in view.instances):
        return False
    # The water column, a large shadow and the corners beside a fan are too dark to contain an echo.
    x0, y0, x1, y1 = to_pixel_window(box, view.transform.size)
    stride = 1 + max(pixels.shape) // 64
    min_line_mean = min(pixels[y0:y1, x0:x1].mean(axis=axis).min() for axis in (0, 1))
    return bool(min_line_mean > 0.4 * pixels[::stride, ::stride].mean())


def get_crop_transform(size: Size, point: ArrayLike, side_px: int) -> Affine:
    """Return the translation to a square crop, centered as near to a point as the image's edges allow.

    Args:
        size: Width and height of the image.
        point: (x, y) in the image's pixels.
        side_px: Side of the crop.
    """
    half_side = np.minimum(side_px, size) / 2
    x, y = np.clip(point, half_side, size - half_side)
    return Affine.from_center((x, y), (side_px, side_px))
