"""Composited objects as images: for `generate`, and for measuring what a detector could miss on a site."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from syn2real.console import track_progress
from syn2real.datamodules.composites import REAL_SLOT_COUNT, CompositeSampler
from syn2real.errors import InputError
from syn2real.files import write_json
from syn2real.metrics.detection import matches_by_distance
from syn2real.models.detector import Detector
from syn2real.models.generation import SyntheticSample
from syn2real.structures.boxes import create_range_channel, get_box_center, to_pixel_window
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance
from syn2real.synthesis.compositing import MIN_SEABED_LEVEL, composite_batch
from syn2real.synthesis.rendering import RenderedSource
from syn2real.synthesis.sources import Sprite
from syn2real.visualization.figures import plot_detectability

IMAGE_PX = 160
MAX_PLACEMENT_ATTEMPTS = 500
DETECTABILITY_FILE, DETECTABILITY_FIGURE = "detectability.json", "detectability.png"
DETECTABILITY_FORMAT_VERSION = 1
HELD_OUT_SEED = 2**33  # beyond the seeds of training and validation
SIZE_FACTORS = (0.35, 1.4)  # of the targets' sizes, so that the curve reaches objects that are too small
RANGE_EDGES = (0, 1 / 3, 2 / 3, 1)
LENGTH_BIN_COUNT = 5
MIN_BIN_COUNT = 5


def generate_composites(
    sampler: CompositeSampler, count: int, seed: int, keeps_hidden: bool = False
) -> Iterator[tuple[SyntheticSample, Sprite]]:
    """Yield unaugmented seabed with one synthetic object each. Sample N depends only on the seed and N.

    Args:
        sampler: Supplies the seabed and the objects.
        count: Number of samples.
        seed: The seed.
        keeps_hidden: Whether to keep the objects that the seabed's texture hides.
    """
    size = max(IMAGE_PX, sampler.input_spec.size[0])
    sampler = replace(sampler, input_spec=replace(sampler.input_spec, size=(size, size)))
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        attempts = (_composite_one(sampler, rng, keeps_hidden) for _ in range(MAX_PLACEMENT_ATTEMPTS))
        if not (result := next(filter(None, attempts), None)):
            raise InputError("the images have no free seabed on which a synthetic object is visible")
        yield result


def measure_detectability(
    detector: Detector, sampler: CompositeSampler, threshold: float, count: int, directory: Path
) -> dict[str, Any]:
    """Write and return Pd by length and by range, for rendered objects that the detector was not trained on.

    Objects that the seabed hides count as misses.

    Args:
        detector: The detector.
        sampler: Its training sampler, which has a site and a rendered source.
        threshold: The lowest score that counts as a detection.
        count: Number of objects.
        directory: Receives the table and its figure.
    """
    (rendered,) = (source for source, _ in sampler.sources if isinstance(source, RenderedSource))
    sampler = replace(sampler, real=None, sources=((_ResizedSource(rendered), 1),))
    rows = []
    composites = generate_composites(sampler, count, HELD_OUT_SEED, keeps_hidden=True)
    for sample, sprite in track_progress(composites, "Measuring Pd on rendered objects", total=count, leave=False):
        pixels, box, span = sample.pixels, sample.instances[0].box, sample.range_span
        tile = np.dstack([pixels, create_range_channel(span, pixels.shape)]) if detector.uses_range else pixels
        detections = detector.predict_tile(tile, threshold, with_masks=False)
        range_fraction = np.interp(get_box_center(box)[0], (0, pixels.shape[1]), span) if span else math.nan
        is_detected = any(matches_by_distance(detection.box, box, pixels.shape) for detection in detections)
        rows.append((sprite.length_px * rendered.pixel_m, range_fraction, is_detected))
    lengths_m, ranges, hits = np.array(rows).T
    length_edges = np.geomspace(lengths_m.min(), lengths_m.max() * 1.001, LENGTH_BIN_COUNT + 1)
    table = {
        "format": DETECTABILITY_FORMAT_VERSION,
        "objects": "rendered",
        "count": count,
        "threshold": threshold,
        "pd": float(hits.mean()),
        "by_length_m": _bin_detections(lengths_m, hits, length_edges),
        "by_range": [
            {
                "low": low,
                "high": high,
                "by_length_m": _bin_detections(lengths_m[is_inside], hits[is_inside], length_edges),
            }
            for low, high in pairwise(RANGE_EDGES)
            if (is_inside := (low <= ranges) & (ranges < high)).any()
        ],
    }
    plot_detectability(table).savefig(directory / DETECTABILITY_FIGURE, dpi=110)
    write_json(directory / DETECTABILITY_FILE, table)
    return table


@dataclass(frozen=True)
class _ResizedSource:
    """Newly rendered objects, over a wider range of sizes than in training."""

    source: RenderedSource

    def sample(self, rng: np.random.Generator, range_fraction: float | None) -> Sprite:
        source, factor = self.source, math.exp(rng.uniform(*np.log(SIZE_FACTORS)))
        resized = RenderedSource(source.targets, source.pixel_m / factor, source.appearance, source.seed)
        return resized.render(rng, rng.random() if range_fraction is None else range_fraction)


def _composite_one(
    sampler: CompositeSampler, rng: np.random.Generator, keeps_hidden: bool
) -> tuple[SyntheticSample, Sprite] | None:
    example, scene, span, sprite = sampler.sample_unaugmented(rng)
    if sprite is None or example.ignored.any() or not example.labels[REAL_SLOT_COUNT]:
        return None
    x0, y0, x1, y1 = to_pixel_window(tuple(example.boxes[REAL_SLOT_COUNT]), sampler.input_spec.size)
    (image,), (labels,) = composite_batch(
        default_collate([example]), with_augmentation=False, keeps_hidden=keeps_hidden
    )
    if not labels[REAL_SLOT_COUNT] or example.seabed[y0:y1, x0:x1].mean(0).min() < MIN_SEABED_LEVEL:
        return None
    instances = []
    for slot in (REAL_SLOT_COUNT, *np.flatnonzero(example.labels[:REAL_SLOT_COUNT])):
        is_synthetic = bool(slot == REAL_SLOT_COUNT)
        label = sprite.label if is_synthetic else sampler.input_spec.classes[example.labels[slot] - 1]
        is_derived = sprite.mask_is_derived if is_synthetic else any(real.mask_is_derived for real in scene.instances)
        if mask := Mask.from_pixels(example.masks[slot]):
            instances.append(Instance(tuple(example.boxes[slot].tolist()), label, mask, 1.0, is_derived, is_synthetic))
    if not (instances and instances[0].is_synthetic):
        return None
    pixels = (255 * image).round().byte().numpy()
    return SyntheticSample(pixels, instances, scene.background or scene.digest, span), sprite


def _bin_detections(values: np.ndarray, hits: np.ndarray, edges: np.ndarray) -> list[dict[str, float]]:
    bins = [(low, high, (low <= values) & (values < high)) for low, high in pairwise(edges.tolist())]
    return [
        {"low": low, "high": high, "count": int(is_inside.sum()), "pd": float(hits[is_inside].mean())}
        for low, high, is_inside in bins
        if is_inside.sum() >= MIN_BIN_COUNT
    ]
