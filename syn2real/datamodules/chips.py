"""The detector's training examples: chips around objects, and around the clutter that most resembles them."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from syn2real.datamodules.base import InputSpec
from syn2real.structures.boxes import (
    Affine,
    Size,
    clip_box,
    create_range_channel,
    get_box_area,
    get_box_center,
    get_box_size,
    get_image_size,
)
from syn2real.transforms.augmentation import apply_photometric_augmentation
from syn2real.transforms.crops import MIN_VISIBLE_FRACTION
from syn2real.transforms.preprocessing import SceneSampler, SceneView, get_box_size_percentile

OBJECT_FRACTION = 0.55
CLUTTER_FRACTION = 0.35  # flat sand is an easy negative, so only the remaining chips are sampled uniformly
SITE_FRACTION = 0.6  # of the chips with no object, when there is a site
RANGE_JITTER = 0.15  # surveys differ in the ratio of altitude to range
RANGE_DROPOUT = 0.1  # of the chips, so that the detector also works on images with no known range

Target = dict[str, torch.Tensor]


def fit_chip_px(sampler: SceneSampler) -> int:
    """Return a chip size that holds 95% of the objects with a margin of seabed.

    Args:
        sampler: The training scenes at working scale.
    """
    return int(np.clip(16 * round(1.25 * max(get_box_size_percentile(sampler.instances, 95)) / 16), 80, 256))


@dataclass
class ChipSampler:
    """Creates augmented (chip, target) pairs, in the format of torchvision's detection models.

    Attributes:
        real: The real scenes.
        classes: Class names. Their labels start at 1, since 0 is the background.
        chip_px: Side of a chip.
        has_fixed_shadow_direction: If true, chips are never mirrored horizontally.
        synthetic: Datasets of synthetic objects.
        synthetic_fraction: Fraction of the object chips that come from `synthetic`.
        sites: Datasets of a site's backgrounds.
        with_range: Whether a chip has a second channel, of range from the nadir.
    """

    real: SceneSampler
    classes: list[str]
    chip_px: int
    has_fixed_shadow_direction: bool
    synthetic: tuple[SceneSampler, ...] = ()
    synthetic_fraction: float = 0.0
    sites: tuple[SceneSampler, ...] = ()
    with_range: bool = False

    @classmethod
    def from_input_spec(cls, real: SceneSampler, input_spec: InputSpec) -> ChipSampler:
        """Return a sampler of real chips alone.

        Args:
            real: The real scenes.
            input_spec: The detector's classes, chip size and channels.
        """
        is_fixed = real.preprocessing.has_fixed_shadow_direction
        return cls(
            real, list(input_spec.classes), input_spec.size[0], is_fixed, with_range=input_spec.channel_count == 2
        )

    def __call__(self, rng: np.random.Generator) -> tuple[torch.Tensor, Target]:
        sampler, choice = self.real, rng.random()
        if choice >= OBJECT_FRACTION and self.sites and rng.random() < SITE_FRACTION:
            sampler = self.sites[rng.integers(len(self.sites))]
        if choice < OBJECT_FRACTION:
            if self.synthetic and rng.random() < self.synthetic_fraction:
                sampler = self.synthetic[rng.integers(len(self.synthetic))]
            view, instance = sampler.sample_object(rng)
            center = get_box_center(instance.box)
            jitter_px = np.maximum(self.chip_px - np.array(get_box_size(instance.box)), 16)
        elif choice < OBJECT_FRACTION + CLUTTER_FRACTION:
            (view, center), jitter_px = sampler.sample_clutter(rng), np.full(2, 0.6 * self.chip_px)
        else:
            view = sampler.sample_view(rng)
            center, jitter_px = get_box_center((0, 0, *view.transform.size)), np.array(view.transform.size)
        affine = self._sample_affine(view, center + rng.uniform(-0.5, 0.5, 2) * jitter_px, rng)
        chip = affine.warp_image(sampler.read_pixels(view), (self.chip_px, self.chip_px))
        boxes = [affine.transform_box(instance.box) for instance in view.instances]
        image = apply_photometric_augmentation(chip, boxes, rng)
        channels = [image, self._sample_range_channel(view, affine, rng) / 255] if self.with_range else [image]
        target = _create_target(view, affine, get_image_size(chip), self.classes)
        return torch.from_numpy(np.stack(channels, dtype=np.float32)), target

    def _sample_range_channel(self, view: SceneView, affine: Affine, rng: np.random.Generator) -> np.ndarray:
        (left, _), (right, _) = (affine.invert().transform_point((x, 0)) for x in (0, self.chip_px))
        span, scale = view.get_range_span(left, right), math.exp(rng.uniform(-RANGE_JITTER, RANGE_JITTER))
        jittered_span = (span[0] * scale, span[1] * scale) if span and rng.random() >= RANGE_DROPOUT else None
        return create_range_channel(jittered_span, (self.chip_px, self.chip_px))

    def _sample_affine(self, view: SceneView, center: np.ndarray, rng: np.random.Generator) -> Affine:
        scales = np.exp(rng.uniform(math.log(0.8), math.log(1.3)) + rng.uniform(-0.15, 0.15, 2))
        size = np.array(view.transform.size)
        half_extent = np.minimum(self.chip_px / scales, size) / 2
        x, y = np.clip(center, half_extent, size - half_extent)
        flip_x = -1 if not self.has_fixed_shadow_direction and rng.random() < 0.5 else 1
        flip_y = -1 if rng.random() < 0.5 else 1
        return Affine.from_center((x, y), (self.chip_px, self.chip_px), flip_x * scales[0], flip_y * scales[1])


def load_whole_image(
    sampler: SceneSampler, view: SceneView, classes: list[str], _rng: np.random.Generator
) -> tuple[torch.Tensor, Target]:
    """Return an unaugmented (image, target) pair.

    Args:
        sampler: The dataset that `view` belongs to.
        view: The image.
        classes: Class names. Their labels start at 1.
        _rng: Unused; required of a SampleFactory.
    """
    image = torch.tensor(sampler.read_pixels(view))[None] / 255
    return image, _create_target(view, Affine(), view.transform.size, classes)


def _create_target(view: SceneView, affine: Affine, size: Size, classes: list[str]) -> Target:
    boxes, labels, masks = [], [], []
    for instance in view.instances:
        full_box = affine.transform_box(instance.box)
        box = clip_box(full_box, size)
        min_area = MIN_VISIBLE_FRACTION * min(get_box_area(full_box), math.prod(size) / 4)
        if instance.mask and min(get_box_size(box)) >= 1 and get_box_area(box) >= min_area:
            boxes.append(box)
            labels.append(classes.index(instance.label) + 1)
            masks.append(instance.mask.apply_affine(affine).to_array((0, 0, *size)))
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        "labels": torch.tensor(labels, dtype=torch.int64),
        "masks": torch.from_numpy(np.array(masks, np.uint8).reshape(-1, size[1], size[0])),
    }
