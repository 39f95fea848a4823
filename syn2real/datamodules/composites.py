"""The dense detector's examples: a warped chip of real seabed, its real objects, and sprites placed on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import cv2
import numpy as np

from syn2real.config import AugmentationSettings, SamplingSettings
from syn2real.datamodules.base import InputSpec
from syn2real.structures.boxes import (
    Box,
    RangeSpan,
    clip_box,
    create_range_channel,
    expand_box,
    get_box_area,
    get_box_center,
    get_box_size,
    intersect_boxes,
    to_pixel_window,
)
from syn2real.structures.scenes import Scene
from syn2real.synthesis.compositing import DEVICE_AUGMENTATIONS, ChipBatch
from syn2real.synthesis.sources import ObjectSource, Sprite
from syn2real.transforms.augmentation import sample_dark_patch, sample_surface_return
from syn2real.transforms.preprocessing import SceneSampler, SceneView
from syn2real.transforms.warping import shift_origin, warp_box, warp_to_chip

REAL_SLOT_COUNT, SPRITE_SLOT_COUNT = 6, 2
UNKNOWN_CLASS = -1
REAL_ONLY_OBJECT_FRACTION = 0.4
# Real objects displace sprites as labels grow. Each pair is for no labels and for very many.
OBJECT_FRACTIONS, SPRITE_PROBABILITIES = (0.22, 0.45), (0.65, 0.2)
MIDPOINT_LABEL_COUNT = 150
MIN_VISIBLE_FRACTION = 0.6
MIN_SPRITE_RANGE = 0.08

_ChipArrays: Any = ChipBatch  # one example holds NumPy arrays, which collation stacks into tensors


@dataclass
class CompositeSampler:
    """Creates one example of a ChipBatch, without the batch dimension.

    Attributes:
        input_spec: The detector's classes, chip size and preprocessing.
        real: The labelled scenes, if there are any.
        sites: Unlabelled seabed.
        sources: Sources of sprites, each with its relative frequency.
        sampling: What the chips contain.
        augmentation: Their augmentation.
    """

    input_spec: InputSpec
    real: SceneSampler | None
    sites: tuple[SceneSampler, ...] = ()
    sources: tuple[tuple[ObjectSource, float], ...] = ()
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    augmentation: AugmentationSettings = field(default_factory=AugmentationSettings)
    _medians: dict[SceneView, float] = field(default_factory=dict)

    @cached_property
    def object_fraction(self) -> float:
        """The fraction of the chips that are cut around a real object."""
        if self.sampling.object_fraction is not None:
            return self.sampling.object_fraction
        return self._interpolate_by_label_count(*OBJECT_FRACTIONS) if self.sources else REAL_ONLY_OBJECT_FRACTION

    @cached_property
    def sprite_probability(self) -> float:
        """The probability that each slot for a sprite is filled."""
        probability = self.sampling.sprite_probability
        return self._interpolate_by_label_count(*SPRITE_PROBABILITIES) if probability is None else probability

    def __call__(self, rng: np.random.Generator) -> ChipBatch:
        sampler, view, center = self._sample_location(rng)
        matrix = self._sample_warp(view, center, rng)
        example, span, occupied = self._cut_chip(sampler, view, matrix, rng)
        for index in range(len(example.sprites)):
            center = rng.uniform((0.12, 0.02), (0.88, 0.98)) * self.input_spec.size
            if rng.random() < self.sprite_probability and (sprite := self._sample_sprite(center, span, rng)):
                decoy = self._sample_decoy(rng)
                sprite_matrix = self._sample_sprite_warp(sprite, center, np.diag(matrix), decoy == "mirrored", rng)
                self._add_sprite(
                    example,
                    index,
                    occupied,
                    sprite,
                    sprite_matrix,
                    partial(_vary_layers, decoy=decoy, rng=rng),
                    not decoy,
                )
        seabed = example.seabed
        if rng.random() < self.augmentation.dark_patch_probability:
            seabed *= sample_dark_patch(seabed.shape, occupied, rng)
        if rng.random() < self.augmentation.surface_return_probability:
            seabed += seabed.mean() * sample_surface_return(seabed.shape, rng)
        return example

    def sample_unaugmented(self, rng: np.random.Generator) -> tuple[Any, Scene, RangeSpan | None, Sprite | None]:
        """Return a chip of unaltered seabed with at most one sprite, its scene, its ranges, and that sprite.

        Args:
            rng: The random generator.
        """
        size, sampler = np.array(self.input_spec.size), self._sample_dataset(rng)
        view = sampler.sample_view(rng)
        # The object's location is uniform, and the chip is as nearly centred on it as the view allows.
        location = rng.random(2) * view.transform.size
        corner = np.clip(
            location - size * rng.uniform(0.35, 0.65, 2), 0, np.maximum(view.transform.size - size, 0)
        ).round()
        example, span, occupied = self._cut_chip(sampler, view, np.column_stack([np.eye(2), -corner]), rng)
        if sprite := self._sample_sprite(location - corner, span, rng):
            matrix = np.column_stack([np.eye(2), (location - corner - get_box_center(sprite.box)).round()])
            self._add_sprite(
                example,
                0,
                occupied,
                sprite,
                matrix,
                lambda attenuation, echo, mask: (attenuation, echo, 0 * mask),
                True,
            )
        return example, view.scene, span, sprite

    def _interpolate_by_label_count(self, few: float, many: float) -> float:
        label_count = len(self.real.objects) if self.real else 0
        return few + label_count / (label_count + MIDPOINT_LABEL_COUNT) * (many - few)

    def _cut_chip(
        self, sampler: SceneSampler, view: SceneView, matrix: np.ndarray, rng: np.random.Generator
    ) -> tuple[Any, RangeSpan | None, list[Box]]:
        """Return an example with no sprites yet, the ranges at its edges, and the boxes of its real objects."""
        size, median, sprite_count = (
            self.input_spec.size[0],
            self._get_median(sampler, view),
            SPRITE_SLOT_COUNT * bool(self.sources),
        )
        border = cv2.BORDER_CONSTANT if view.instances else cv2.BORDER_REFLECT  # a reflected object would have no label
        left, right = cv2.invertAffineTransform(matrix)[0] @ [[0, size], [size / 2, size / 2], [1, 1]]
        span = view.get_range_span(left, right)
        example = _ChipArrays(
            seabed=warp_to_chip(sampler.read_pixels(view), matrix, size, border, median) / np.float32(median),
            median=np.float32(median / 255),
            texture=self._sample_texture(rng),
            ranges=self._sample_range_row(span, rng),
            sprites=np.zeros((sprite_count, 3, size, size), np.float32),
            speckle=np.zeros(sprite_count, np.float32),
            boxes=np.zeros((REAL_SLOT_COUNT + sprite_count, 4), np.float32),
            labels=np.zeros(REAL_SLOT_COUNT + sprite_count, np.int64),
            masks=np.zeros((REAL_SLOT_COUNT + sprite_count, size, size), np.uint8),
            ignored=np.zeros((size, size), bool),
            augmentation=np.array([getattr(self.augmentation, name) for name in DEVICE_AUGMENTATIONS], np.float32),
            max_background_score=np.float32(1 if sampler is self.real else self.sampling.max_site_background_score),
        )
        return example, span, self._add_real_objects(example, view, matrix)

    @property
    def _has_fixed_shadow_direction(self) -> bool:
        return bool(self.input_spec.preprocessing and self.input_spec.preprocessing.has_fixed_shadow_direction)

    def _sample_location(self, rng: np.random.Generator) -> tuple[SceneSampler, SceneView, np.ndarray]:
        size = self.input_spec.size[0]
        if self.real and self.real.objects and rng.random() < self.object_fraction:
            view, instance = self.real.sample_object(rng)
            jitter_px = np.maximum(size - np.array(get_box_size(instance.box)), 16)
            return self.real, view, get_box_center(instance.box) + rng.uniform(-0.5, 0.5, 2) * jitter_px
        sampler = self._sample_dataset(rng)
        # A site's blobs include its real objects.
        if sampler is self.real and rng.random() < self.sampling.clutter_fraction:
            view, center = sampler.sample_clutter(rng)
            return sampler, view, center + rng.uniform(-0.35, 0.35, 2) * size
        view = sampler.sample_view(rng)
        return sampler, view, rng.random(2) * view.transform.size

    def _sample_dataset(self, rng: np.random.Generator) -> SceneSampler:
        if self.real and not (self.sites and rng.random() < self.sampling.site_fraction):
            return self.real
        return self.sites[rng.integers(len(self.sites))]

    def _sample_warp(self, view: SceneView, center: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the 2 x 3 map from the view to the chip. Shear turns objects and keeps shadows horizontal."""
        size, view_size = self.input_spec.size[0], np.array(view.transform.size)
        scales = np.exp(rng.uniform(-1, 1) * math.log(self.augmentation.max_zoom) + rng.uniform(-0.18, 0.18, 2))
        half_extent = np.minimum(size / scales, view_size) / 2
        center = np.clip(center, half_extent, view_size - half_extent)
        scales *= np.array([1 if self._has_fixed_shadow_direction else rng.choice([-1, 1]), rng.choice([-1, 1])])
        shear = (
            rng.uniform(-self.augmentation.max_shear, self.augmentation.max_shear)
            * (rng.random() < 0.6)
            * self._has_fixed_shadow_direction
        )
        linear = np.array([[scales[0], shear * scales[0]], [0, scales[1]]])
        return np.column_stack([linear, size / 2 - linear @ center])

    def _get_median(self, sampler: SceneSampler, view: SceneView) -> float:
        if view not in self._medians:
            pixels = sampler.read_pixels(view)[::4, ::4]
            self._medians[view] = max(4.0, float(np.median(pixels[pixels > 2]))) if (pixels > 2).any() else 4.0
        return self._medians[view]

    def _sample_texture(self, rng: np.random.Generator) -> np.ndarray:
        """Return seabed from the outer half of a view, where there is no water column, and with no labelled object."""
        size, sampler = self.input_spec.size[0], self._sample_dataset(rng)
        view = sampler.sample_view(rng)
        free_px = np.array(view.transform.size) - size
        x, y = (free_px * (rng.uniform(0.45, 1), rng.random())).astype(int)
        has_object = any(
            get_box_area(intersect_boxes(instance.box, (x, y, x + size, y + size))) for instance in view.instances
        )
        if has_object or free_px.min() < 0 or not self._has_fixed_shadow_direction:
            return np.ones((size, size), np.float32)
        return sampler.read_pixels(view)[y : y + size, x : x + size] / np.float32(self._get_median(sampler, view))

    def _sample_range_row(self, span: RangeSpan | None, rng: np.random.Generator) -> np.ndarray:
        scale = math.exp(rng.uniform(-self.augmentation.range_jitter, self.augmentation.range_jitter))
        span = (span[0] * scale, span[1] * scale) if span and rng.random() >= self.augmentation.range_dropout else None
        return create_range_channel(span, (1, self.input_spec.size[0]))[0] / np.float32(255)

    def _add_real_objects(self, example: Any, view: SceneView, matrix: np.ndarray) -> list[Box]:
        occupied, size, slot = [], self.input_spec.size[0], 0
        for instance in view.instances:
            box = warp_box(instance.box, matrix)
            if get_box_area(clip_box(box, (size, size))) and instance.mask:
                occupied.append(box)
                window = to_pixel_window(instance.mask.extent, view.transform.size)
                mask = (
                    warp_to_chip(
                        instance.mask.to_array(window).astype(np.float32), shift_origin(matrix, window[:2]), size
                    )
                    if get_box_area(window)
                    else 0
                )
                slot += self._set_target(example, slot if slot < REAL_SLOT_COUNT else None, box, instance.label, mask)
        return occupied

    def _sample_sprite(self, center: np.ndarray, span: RangeSpan | None, rng: np.random.Generator) -> Sprite | None:
        range_fraction = float(np.interp(center[0], (0, self.input_spec.size[0]), span)) if span else None
        if range_fraction is not None and range_fraction < MIN_SPRITE_RANGE:
            return None
        weights = np.array([weight for _, weight in self.sources])
        return self.sources[rng.choice(len(weights), p=weights / weights.sum())][0].sample(rng, range_fraction)

    def _sample_decoy(self, rng: np.random.Generator) -> str | None:
        """A mirrored object is a decoy only where real shadows always fall one way."""
        kinds = ["mirrored" if self._has_fixed_shadow_direction else "smooth", "shadow", "smooth"]
        return rng.choice(kinds, p=[0.2, 0.6, 0.2]) if rng.random() < self.sampling.decoy_fraction else None

    def _sample_sprite_warp(
        self, sprite: Sprite, center: np.ndarray, chip_scales: np.ndarray, is_mirrored: bool, rng: np.random.Generator
    ) -> np.ndarray:
        scales = chip_scales * rng.uniform(0.8, 1.2, 2) * (-1 if is_mirrored else 1, 1)
        scales[1] *= rng.choice([-1, 1]) if self._has_fixed_shadow_direction else 1
        # Rendered objects already have every pose.
        shear = (
            rng.uniform(-self.augmentation.max_shear, self.augmentation.max_shear)
            * sprite.has_speckle
            * self._has_fixed_shadow_direction
        )
        linear = np.array([[scales[0], shear * scales[0]], [0, scales[1]]])
        return np.column_stack([linear, center - linear @ get_box_center(sprite.box)])

    def _add_sprite(
        self,
        example: Any,
        index: int,
        occupied: list[Box],
        sprite: Sprite,
        matrix: np.ndarray,
        create_layers: Callable[..., Any],
        is_object: bool,
    ) -> None:
        """Fill a sprite slot, unless the sprite would touch another object."""
        box = warp_box(sprite.box, matrix)
        if any(get_box_area(intersect_boxes(expand_box(box, 2), other)) for other in occupied):
            return
        occupied.append(box)
        attenuation, echo, mask = np.moveaxis(warp_to_chip(sprite.layers, matrix, self.input_spec.size[0]), 2, 0)
        example.sprites[index] = create_layers(attenuation, echo, mask)
        example.speckle[index] = 0.3 if sprite.has_speckle else 0.8
        if is_object:
            self._set_target(example, REAL_SLOT_COUNT + index, box, sprite.label, mask)

    def _set_target(self, example: Any, slot: int | None, box: Box, label: str | None, mask: np.ndarray | int) -> bool:
        """Fill a slot and return True, or else mark the box as ignored."""
        size, classes = self.input_spec.size, self.input_spec.classes
        visible = clip_box(box, size)
        if slot is None or get_box_area(visible) < min(MIN_VISIBLE_FRACTION * get_box_area(box), math.prod(size) / 4):
            x0, y0, x1, y1 = to_pixel_window(expand_box(box, 3), size)
            example.ignored[y0:y1, x0:x1] = True
            return False
        example.boxes[slot], example.masks[slot] = visible, np.asarray(mask) >= 0.5
        example.labels[slot] = classes.index(label) + 1 if label in classes else UNKNOWN_CLASS
        return True


def _vary_layers(
    attenuation: np.ndarray, echo: np.ndarray, mask: np.ndarray, decoy: str | None, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    if decoy == "smooth":
        return attenuation * rng.uniform(0, 0.6), 0 * echo, mask * rng.uniform(0.3, 1)
    smoothing = attenuation * rng.uniform(0, 0.5)
    if decoy == "shadow":
        return np.maximum(attenuation, mask * rng.uniform(0, 0.6)), 0 * echo, smoothing
    opacity = min(1, rng.uniform(0.75, 1.2))
    return opacity * attenuation, opacity * echo * rng.uniform(0.9, 1.4), smoothing
