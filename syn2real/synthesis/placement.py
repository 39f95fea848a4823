"""Selection of a location on real seabed for a synthetic object, and compositing of the object into it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import cv2
import numpy as np

from syn2real.errors import InputError
from syn2real.structures.boxes import (
    Affine,
    Box,
    Point,
    RangeSpan,
    clip_box,
    get_box_center,
    get_box_size,
    get_image_size,
)
from syn2real.structures.scenes import Instance, Scene
from syn2real.transforms.crops import crop_instances, is_free_background
from syn2real.transforms.patches import Patch, PatchSampler
from syn2real.transforms.preprocessing import SceneSampler, SceneView

MIN_IMAGE_PX = 160  # side of a synthetic image; larger if the object needs it, smaller if the view is smaller
MAX_SHAPE_ATTEMPTS = 50  # a site's images may be too small for the larger objects
MAX_LOCATION_ATTEMPTS = 30

RANGE_JITTER = 0.15  # fraction of the view's width; a shadow's length is plausible only near its original range
CLUTTER_FRACTION = 0.5  # of a site's objects, placed next to clutter, where detection is hardest
CLUTTER_SPREAD_PX = 24

HARD_CASE_FRACTION = 1 / 3  # of a site's objects, made to resemble those that detectors miss
HARD_CASE_PROBABILITIES = {"first return": 0.4, "truncated": 0.3, "faint": 0.3}
FIRST_RETURN_SPREAD_PX = (-3, 10)  # from the first return to the object's near edge
MAX_WATER_RATIO = 0.4  # brightness of the water column relative to the seabed

Locations = Iterator[tuple[SceneView, Point]]  # candidate object centers, in the view's pixels


@dataclass(frozen=True)
class Placement:
    """A real background and the location and shape of the object to add to it.

    Attributes:
        background: The scene that `image` is cropped from.
        image: uint8 crop of real seabed.
        neighbors: The real objects in `image`.
        patch: The region of `image` to inpaint, with the new object's shape.
        source_patch: The real object that provides the shape.
        to_image: Maps the pixels of `patch` to those of `image`.
        replaces_object: Whether the new object overwrites a real one.
        range_span: Range fractions of the left and right edges of `image`, if known.
        opacity: Alpha of the new object, from 0 to 1.
    """

    background: Scene
    image: np.ndarray
    neighbors: list[Instance]
    patch: Patch
    source_patch: Patch
    to_image: Affine
    replaces_object: bool
    range_span: RangeSpan | None
    opacity: float = 1

    def get_copy_paste_pixels(self) -> np.ndarray:
        """Return the source object's pixels, matched to the background's brightness: the copy-paste baseline."""
        gain = (self.patch.compute_context_profile() / self.source_patch.compute_context_profile()) ** 2
        # Limit the gain, since the source's context amplitude is near 0 over the water column.
        gain = gain.clip(max=2 * gain[self.source_patch.inpainting_mask.any(0)].min())
        return np.rint((self.source_patch.pixels * gain).clip(max=255)).astype(np.uint8)

    def blend(self, patch_pixels: np.ndarray) -> tuple[np.ndarray, list[Instance]]:
        """Return the synthetic image and its labels, starting with the new object.

        Only the object's pixels are composited, so that a detector cannot use generated seabed as a cue.

        Args:
            patch_pixels: uint8 inpainted or pasted pixels, with the shape of `patch.pixels`.
        """
        size, instance = get_image_size(self.image), self.patch.instance.apply_affine(self.to_image)
        assert instance.mask
        inpainting_mask = self.to_image.warp_image(self.patch.inpainting_mask.astype(np.float32), size, fill=0)
        blend_mask = (
            inpainting_mask if self.replaces_object else instance.mask.to_array((0, 0, *size)).astype(np.float32)
        )
        alpha = np.maximum(cv2.GaussianBlur(cv2.dilate(blend_mask, np.ones((3, 3))), (0, 0), 0.8), blend_mask)
        alpha *= self.opacity
        foreground = self.to_image.warp_image(patch_pixels, size)
        image = np.rint(alpha * foreground + (1 - alpha) * self.image).astype(np.uint8)
        return image, [replace(instance, box=clip_box(instance.box, size), is_synthetic=True), *self.neighbors]


def sample_placement(
    patch_sampler: PatchSampler, rng: np.random.Generator, site_sampler: SceneSampler | None = None
) -> Placement:
    """Choose an object shape and a background location for it.

    Args:
        patch_sampler: Source of the shapes, and of the backgrounds if there is no site.
        rng: Source of randomness.
        site_sampler: Backgrounds of the target site. Raises `InputError` if no object fits in them.
    """
    if site_sampler:
        return _sample_site_placement(patch_sampler, site_sampler, rng)
    sampler = patch_sampler.scene_sampler
    source_view, source_instance = sampler.sample_object(rng)
    patch = patch_sampler.crop_augmented(source_view, source_instance, rng)
    for view, center in sample_uniform_locations(sampler, _get_x_fraction(source_view, source_instance), rng):
        if is_free_background(view, sampler.read_pixels(view), _get_object_box(patch, center)):
            return _create_placement(view, sampler.read_pixels(view), center, patch, None, rng)
    # A dataset of object chips has no free background, so the source object is replaced instead.
    patch = Patch.from_instance(sampler, source_view, source_instance, patch_sampler.size, np.ones(2))
    return _create_placement(
        source_view, sampler.read_pixels(source_view), get_box_center(source_instance.box), patch, source_instance, rng
    )


def sample_uniform_locations(sampler: SceneSampler, x_fraction: float, rng: np.random.Generator) -> Locations:
    """Yield uniformly distributed candidate locations near a given range.

    Args:
        sampler: The background scenes.
        x_fraction: The object's original x over its view's width. Candidates are within `RANGE_JITTER` of it.
        rng: Source of randomness.
    """
    for _ in range(MAX_LOCATION_ATTEMPTS):
        view = sampler.sample_view(rng)
        x, y = np.array([x_fraction + rng.uniform(-RANGE_JITTER, RANGE_JITTER), rng.random()]) * view.transform.size
        yield view, (x, y)


def sample_clutter_locations(sampler: SceneSampler, x_fraction: float, rng: np.random.Generator) -> Locations:
    """Yield candidate locations next to clutter, near a given range.

    Args:
        sampler: The background scenes.
        x_fraction: The object's original x over its view's width. Candidates are within `RANGE_JITTER` of it.
        rng: Source of randomness.
    """
    for _ in range(MAX_LOCATION_ATTEMPTS):
        view, clutter = sampler.sample_clutter(rng)
        x, y = clutter + rng.uniform(-CLUTTER_SPREAD_PX, CLUTTER_SPREAD_PX, 2)
        if abs(x / view.transform.size[0] - x_fraction) <= RANGE_JITTER:
            yield view, (x, y)


def sample_first_return_locations(sampler: SceneSampler, object_width: float, rng: np.random.Generator) -> Locations:
    """Yield candidate locations at the boundary between the water column and the seabed.

    Args:
        sampler: The background scenes. Only sides of waterfalls, which have a `range_span`, yield locations.
        object_width: Width of the object's box, in working pixels.
        rng: Source of randomness.
    """
    for _ in range(MAX_LOCATION_ATTEMPTS):
        view = sampler.sample_view(rng)
        if view.scene.range_span:
            y = rng.integers(view.transform.size[1])
            profile = cv2.blur(np.median(sampler.read_pixels(view)[max(0, y - 8) : y + 8], axis=0)[None], (5, 1))[0]
            water_columns = np.flatnonzero(profile[: len(profile) // 2] < MAX_WATER_RATIO * np.median(profile))
            if water_columns.size:
                yield view, (water_columns[-1] + rng.uniform(*FIRST_RETURN_SPREAD_PX) + object_width / 2, float(y))


def _sample_site_placement(
    patch_sampler: PatchSampler, site_sampler: SceneSampler, rng: np.random.Generator
) -> Placement:
    hard_case = None
    if rng.random() < HARD_CASE_FRACTION:
        hard_case = rng.choice(list(HARD_CASE_PROBABILITIES), p=list(HARD_CASE_PROBABILITIES.values()))
    if hard_case == "first return" and (placement := _sample_first_return_placement(patch_sampler, site_sampler, rng)):
        return placement
    scale, opacity = (rng.uniform(0.6, 0.85), rng.uniform(0.5, 0.85)) if hard_case == "faint" else (1, 1)
    for _ in range(MAX_SHAPE_ATTEMPTS):
        source_view, source_instance = patch_sampler.scene_sampler.sample_object(rng)
        patch = patch_sampler.crop_augmented(source_view, source_instance, rng, scale)
        x_fraction = _get_x_fraction(source_view, source_instance)
        clutter_locations = (
            sample_clutter_locations(site_sampler, x_fraction, rng) if rng.random() < CLUTTER_FRACTION else ()
        )
        for view, center in chain(clutter_locations, sample_uniform_locations(site_sampler, x_fraction, rng)):
            if is_free_background(view, site_sampler.read_pixels(view), _get_object_box(patch, center)):
                placement = _create_placement(
                    view, site_sampler.read_pixels(view), center, patch, None, rng, at_edge=hard_case == "truncated"
                )
                return replace(placement, opacity=opacity)
    directory = site_sampler.views[0].scene.path.parent
    raise InputError(f"{directory}: the site's images are too small or too dark to place an object in")


def _sample_first_return_placement(
    patch_sampler: PatchSampler, site_sampler: SceneSampler, rng: np.random.Generator
) -> Placement | None:
    """Use the nearest-range of three random objects, since shadows are short at the first return."""
    source_view, source_instance = min(
        (patch_sampler.scene_sampler.sample_object(rng) for _ in range(3)),
        key=lambda candidate: _get_x_fraction(*candidate),
    )
    patch = patch_sampler.crop_augmented(source_view, source_instance, rng)
    object_width, _ = get_box_size(_get_object_box(patch, (0, 0)))
    for view, center in sample_first_return_locations(site_sampler, object_width, rng):
        if clip_box(box := _get_object_box(patch, center), view.transform.size) == box:
            return _create_placement(view, site_sampler.read_pixels(view), center, patch, None, rng)
    return None


def _get_x_fraction(view: SceneView, instance: Instance) -> float:
    return get_box_center(instance.box)[0] / view.transform.size[0]


def _get_object_box(patch: Patch, center: Point) -> Box:
    half_width, half_height = np.array(get_box_size(patch.instance.box)) / patch.zoom / 2
    return center[0] - half_width, center[1] - half_height, center[0] + half_width, center[1] + half_height


def _create_placement(
    view: SceneView,
    pixels: np.ndarray,
    center: Point,
    patch: Patch,
    replaced_instance: Instance | None,
    rng: np.random.Generator,
    at_edge: bool = False,
) -> Placement:
    object_size = np.array(get_box_size(patch.instance.box)) / patch.zoom
    size = np.minimum(np.maximum(MIN_IMAGE_PX, 2 * object_size), view.transform.size).astype(int)
    corner = center - size / 2 + rng.uniform(-0.15, 0.15, 2) * size
    if at_edge:  # the image's top or bottom edge crosses the object or lies just outside it
        margin = rng.uniform(0, 0.6) * object_size[1]
        corner[1] = center[1] - rng.choice([margin, size[1] - margin - 1])
    (x0, y0), (width, height) = corner.clip(0, view.transform.size - size).astype(int).tolist(), size.tolist()
    image = pixels[y0 : y0 + height, x0 : x0 + width]
    remaining = [instance for instance in view.instances if instance is not replaced_instance]
    neighbors = crop_instances(Affine(shift_x=-x0, shift_y=-y0), (width, height), remaining)
    patch_size = get_image_size(patch.pixels)
    to_patch = Affine.from_center((center[0] - x0, center[1] - y0), patch_size, patch.zoom, patch.zoom)
    background_patch = replace(patch, pixels=to_patch.warp_image(image, patch_size))
    span = view.get_range_span(x0, x0 + width)
    return Placement(
        view.scene, image, neighbors, background_patch, patch, to_patch.invert(), replaced_instance is not None, span
    )
