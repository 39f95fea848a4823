"""Inputs of the inpainting generator: a seabed patch, the region to inpaint, and the object's shape."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from syn2real.sonar.measurement import split_mask
from syn2real.structures.boxes import (
    Affine,
    Size,
    expand_box,
    get_box_center,
    get_box_size,
    get_image_size,
    to_pixel_window,
)
from syn2real.structures.scenes import Instance
from syn2real.transforms.preprocessing import SceneSampler, SceneView, get_box_size_percentile

INPAINTING_MARGIN_PX = 2
CONTEXT_PX = 8  # minimum context around an object, summed over both sides of an axis
ENCODING_GAIN = 2.5  # brings the standard deviation of real patches near that of the diffusion noise


def fit_patch_size(sampler: SceneSampler) -> Size:
    """Return a patch width and height that fit 85% of the objects: multiples of 16, from 32 to 64.

    Args:
        sampler: The training scenes at working scale.
    """
    width, height = (
        int(np.clip(16 * np.ceil(side / 16), 32, 64)) for side in get_box_size_percentile(sampler.instances, 85)
    )
    return width, height


@dataclass(frozen=True)
class Patch:
    """An object centered in a patch of seabed. The context is the part outside `inpainting_mask`.

    Attributes:
        pixels: uint8 array of shape (height, width).
        instance: The object, in the patch's pixels.
        highlight: Boolean mask of its highlight.
        shadow: Boolean mask of its shadow.
        zoom: Patch pixels per working pixel: below 1 if the object was shrunk to fit.
    """

    pixels: np.ndarray
    instance: Instance
    highlight: np.ndarray
    shadow: np.ndarray
    zoom: float

    @classmethod
    def from_instance(
        cls, sampler: SceneSampler, view: SceneView, instance: Instance, size: Size, stretch: np.ndarray
    ) -> Patch:
        """Crop the patch around a real object.

        Args:
            sampler: Reads the view's pixels.
            view: The view that contains the object.
            instance: The object, with a mask, in the view's pixels.
            size: Width and height of the patch.
            stretch: Scale factors along x and y. A negative factor mirrors.
        """
        zoom = min(1.0, float(((np.array(size) - CONTEXT_PX) / (np.abs(stretch) * get_box_size(instance.box))).min()))
        affine = Affine.from_center(get_box_center(instance.box), size, *(zoom * stretch))
        pixels, transformed = affine.warp_image(sampler.read_pixels(view), size), instance.apply_affine(affine)
        assert transformed.mask, "prepared objects always have masks"
        return cls(pixels, transformed, *split_mask(pixels, transformed.mask.to_array((0, 0, *size))), zoom)

    @property
    def inpainting_mask(self) -> np.ndarray:
        """Boolean mask of the object's box, expanded by `INPAINTING_MARGIN_PX`."""
        x0, y0, x1, y1 = to_pixel_window(
            expand_box(self.instance.box, INPAINTING_MARGIN_PX), get_image_size(self.pixels)
        )
        mask = np.zeros(self.pixels.shape, bool)
        mask[y0:y1, x0:x1] = True
        return mask

    def encode(self) -> np.ndarray:
        """Return square-root intensity relative to the context, so that one model serves bright and dark seabed."""
        return (ENCODING_GAIN * (np.sqrt(self.pixels.astype(np.float32)) / self._compute_context_amplitude() - 1)).clip(
            max=2 * ENCODING_GAIN
        )

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Invert `encode`, and return uint8 pixels.

        Args:
            values: Encoded intensities of shape (height, width).
        """
        return np.rint(
            (((values / ENCODING_GAIN + 1).clip(min=0) * self._compute_context_amplitude()) ** 2).clip(max=255)
        ).astype(np.uint8)

    def fill_mask(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `pixels` with the inpainting region replaced.

        Args:
            values: Generator output of shape (height, width), on the scale of `encode`.
        """
        return np.where(self.inpainting_mask, self.decode(values), self.pixels)

    def compute_context_profile(self) -> np.ndarray:
        """Return the context's amplitude per column. A single mean is inaccurate next to the water column."""
        is_context = ~self.inpainting_mask
        profile = (np.sqrt(self.pixels.astype(np.float32)) * is_context).sum(0) / is_context.sum(0).clip(min=1)
        return gaussian_filter1d(profile, 1.5) + 1

    def get_conditioning(self) -> np.ndarray:
        """Return a (4, height, width) float32 array: encoded context, inpainting mask, highlight and shadow."""
        mask = self.inpainting_mask
        return np.stack([self.encode() * ~mask, mask, self.highlight, self.shadow], dtype=np.float32)

    def _compute_context_amplitude(self) -> float:
        return max(1.0, float(np.sqrt(self.pixels[~self.inpainting_mask].astype(np.float32)).mean()))


@dataclass
class PatchSampler:
    """Samples stretched and flipped real objects: the generator's training examples and conditioning shapes.

    Attributes:
        scene_sampler: Source of the objects.
        size: Width and height of each patch.
        has_fixed_shadow_direction: If true, patches are never mirrored across the track.
    """

    scene_sampler: SceneSampler
    size: Size
    has_fixed_shadow_direction: bool

    def __call__(self, rng: np.random.Generator) -> Patch:
        """Return an augmented patch of a random object.

        Args:
            rng: Draws the object, stretch and flips.
        """
        return self.crop_augmented(*self.scene_sampler.sample_object(rng), rng)

    def crop_augmented(self, view: SceneView, instance: Instance, rng: np.random.Generator, scale: float = 1) -> Patch:
        """Return a randomly stretched and flipped patch of a given object.

        Args:
            view: The view that contains the object.
            instance: The object, with a mask, in the view's pixels.
            rng: Draws the stretch and flips.
            scale: Additional scale factor on both axes.
        """
        stretch = scale * np.exp(rng.uniform(-0.2, 0.15) + rng.uniform(-0.12, 0.12, 2))
        flips = np.array([1 if self.has_fixed_shadow_direction else rng.choice([-1, 1]), rng.choice([-1, 1])])
        return Patch.from_instance(self.scene_sampler, view, instance, self.size, stretch * flips)
