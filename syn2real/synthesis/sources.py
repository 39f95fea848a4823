"""Objects as sprites: layers that the compositor applies to any seabed. This module cuts them from images."""

import math
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from syn2real.structures.boxes import Box, expand_box, get_box_center, to_pixel_window
from syn2real.structures.scenes import Instance
from syn2real.transforms.preprocessing import SceneSampler, SceneView

CUTOUT_MARGIN_PX = 6
RANGE_CANDIDATE_COUNT = 5


@dataclass(frozen=True)
class Sprite:
    """An object at working scale. A pixel under it becomes `seabed * (1 - attenuation) + seabed_level * echo`.

    Attributes:
        layers: Attenuation from 0 to 1, echo in multiples of the seabed's level, and mask. float32, (H, W, 3).
        box: Its label's box, in the layers' pixels.
        label: Its class, or its target's name.
        has_speckle: Whether the echo already has speckle, as one cut from an image does.
        mask_is_derived: Whether its mask is model-labelled.
        length_px: The longest horizontal extent of a rendered body.
    """

    layers: np.ndarray
    box: Box
    label: str
    has_speckle: bool
    mask_is_derived: bool = False
    length_px: float = math.nan


class ObjectSource(Protocol):
    """Where synthetic objects come from: rendering, real images, or a generator's images."""

    def sample(self, rng: np.random.Generator, range_fraction: float | None) -> Sprite:
        """Return a random object.

        Args:
            rng: The random generator.
            range_fraction: Where it will lie, from 0 at the nadir to 1 at the edge, which decides its shadow's length.
        """


class CutoutSource:
    """Objects cut from labelled images: real ones for copy-paste, or those of a synthetic dataset.

    Args:
        sampler: The images at working scale. It must contain objects.
    """

    def __init__(self, sampler: SceneSampler) -> None:
        self.sampler = sampler
        self._sprites: dict[int, Sprite] = {}
        spans = (view.get_range_span(get_box_center(instance.box)[0], 0) for view, instance in sampler.objects)
        self._ranges = np.array([max(span[0], 0.05) if span else math.nan for span in spans])

    def __len__(self) -> int:
        return len(self._ranges)

    def __getitem__(self, index: int) -> Sprite:
        if index not in self._sprites:
            view, instance = self.sampler.objects[index]
            self._sprites[index] = cut_sprite(self.sampler.read_pixels(view), view, instance)
        return self._sprites[index]

    def sample(self, rng: np.random.Generator, range_fraction: float | None) -> Sprite:
        """Return the one of a few random objects that was imaged nearest to a range.

        Args:
            rng: The random generator.
            range_fraction: From 0 at the nadir to 1 at the edge, if known.
        """
        candidates = rng.integers(len(self), size=min(RANGE_CANDIDATE_COUNT, 1 + len(self) // 8))
        distances = np.abs(np.log(self._ranges[candidates] / (range_fraction or math.nan)))
        return self[int(candidates[np.nan_to_num(distances).argmin()])]


def cut_sprite(pixels: np.ndarray, view: SceneView, instance: Instance) -> Sprite:
    """Express an object's pixels relative to the seabed around it.

    Args:
        pixels: The view's uint8 image.
        view: The view.
        instance: The object, with its mask, in the view's pixels.
    """
    assert instance.mask, "prepared objects always have masks"
    x0, y0, x1, y1 = window = to_pixel_window(expand_box(instance.box, CUTOUT_MARGIN_PX), view.transform.size)
    patch, mask = pixels[y0:y1, x0:x1].astype(np.float32), instance.mask.to_array(window).astype(np.float32)
    dilated = cv2.dilate(mask, np.ones((3, 3)))
    is_seabed = 1.001 - dilated
    # The level is per column, since gain changes with range, but never as low as the water column's.
    level = cv2.GaussianBlur((patch * is_seabed).sum(0, keepdims=True) / is_seabed.sum(0), (0, 0), 2)
    ratio = patch / np.maximum(level, max(1, 0.4 * level.max()))
    alpha = np.maximum(cv2.GaussianBlur(dilated, (0, 0), 0.8), mask)
    # The new seabed supplies the shadow's speckle.
    attenuation = alpha * (1 - cv2.GaussianBlur(np.minimum(ratio, 1), (0, 0), 0.5))
    left, top, right, bottom = instance.box
    layers = np.dstack([attenuation, alpha * np.maximum(ratio - 1, 0), mask]).astype(np.float32)
    return Sprite(
        layers, (left - x0, top - y0, right - x0, bottom - y0), instance.label, True, instance.mask_is_derived
    )
