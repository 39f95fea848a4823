"""Prediction on an image of any size: views, tiles, test-time augmentation, and merging of the detections."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Protocol

import numpy as np

from syn2real.metrics.detection import MIN_EVALUATED_SCORE
from syn2real.structures.boxes import (
    Affine,
    Box,
    compute_iou,
    contains_point,
    create_range_channel,
    expand_box,
    get_box_area,
    get_box_center,
    get_image_size,
    intersect_boxes,
)
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance
from syn2real.transforms.preprocessing import PreprocessingConfig

TILE_PX = 640
SEAM_TOLERANCE_PX = 8  # two tiles may each place an object's centre on the other's side of their seam
MERGE_IOU = 0.3
MERGE_CONTAINMENT = 0.8  # of the smaller box's area
TTA_ZOOM = 1.3


class Predictor(Protocol):
    """A detector, in torch or in ONNX Runtime. `syn2real.models.Detector` documents the members."""

    classes: list[str]
    preprocessing: PreprocessingConfig
    chip_px: int
    uses_range: bool
    single_pass: bool

    def predict_tile(self, tile: np.ndarray, min_score: float, with_masks: bool) -> list[Instance]: ...


def predict_image(
    detector: Predictor,
    image: np.ndarray,
    is_waterfall: bool,
    min_score: float,
    with_masks: bool = True,
    scale: float | None = None,
) -> list[Instance]:
    """Return the detections in a whole image, in its own pixels, best score first.

    Unless the detector is `single_pass`, a second pass is zoomed and flipped along the track, and the two scores are
    averaged. Objects are detected in both passes more often than clutter is.

    Args:
        detector: The detector.
        image: uint8, of shape (H, W).
        is_waterfall: Whether the nadir runs down the middle of the image.
        min_score: The lowest score returned.
        with_masks: Whether to compute masks.
        scale: Resize factor to use instead of the detector's own.
    """
    # Each pass keeps low scores too, so that the averaged score does not depend on `min_score`.
    predict_tile = partial(detector.predict_tile, min_score=min(min_score, MIN_EVALUATED_SCORE), with_masks=with_masks)

    def run_pass(pixels: np.ndarray, zoom: float, candidates: list[Instance] | None = None) -> list[Instance]:
        detections = []
        for transform in detector.preprocessing.get_inference_views(get_image_size(pixels), is_waterfall, scale, zoom):
            view = transform.apply(pixels)
            if detector.uses_range:
                view = np.dstack([view, create_range_channel(transform.range_span, view.shape)])
            regions = None if candidates is None else [transform.affine.transform_box(c.box) for c in candidates]
            for detection in predict_in_tiles(view, predict_tile, round(detector.chip_px * zoom), regions):
                if transform.may_contain_box(detection.box):
                    detections.append(detection.apply_affine(transform.affine.invert()))
        return [best for best, *_ in group_overlapping_detections(detections)]

    first_pass, flip = run_pass(image, 1), Affine(scale_y=-1, shift_y=image.shape[0])
    if detector.single_pass:
        return [detection for detection in first_pass if detection.score >= min_score]
    # A first-pass score below this cannot average to `min_score`, so tiles with no better detection are skipped.
    min_first_score = 2 * min_score - 1
    candidates = [detection.apply_affine(flip) for detection in first_pass if detection.score >= min_first_score]
    second_pass = run_pass(image[::-1], TTA_ZOOM, candidates if min_first_score > 0 else None)
    groups = group_overlapping_detections(first_pass + [detection.apply_affine(flip) for detection in second_pass])
    averaged = (_average_passes(*group[:2]) for group in groups)
    return sorted((d for d in averaged if d.score >= min_score), key=lambda detection: -detection.score)


def predict_mosaic(detector: Predictor, image: np.ndarray, min_score: float, with_masks: bool) -> list[Instance]:
    """Return the detections in a mosaic and in its transpose, since shadows on a mosaic may also be vertical.

    Args:
        detector: The detector.
        image: uint8 at working scale, of shape (H, W).
        min_score: The lowest score returned.
        with_masks: Whether to compute masks.
    """
    predict = partial(predict_image, detector, is_waterfall=False, min_score=min_score, with_masks=with_masks, scale=1)
    detections = predict(image) + [_transpose(detection) for detection in predict(np.ascontiguousarray(image.T))]
    return [best for best, *_ in group_overlapping_detections(detections)]


def predict_in_tiles(
    image: np.ndarray,
    predict_tile: Callable[[np.ndarray], list[Instance]],
    margin_px: int,
    regions: list[Box] | None = None,
) -> list[Instance]:
    """Return the unmerged detections of all tiles. Each tile reports only the objects centred in its core.

    Args:
        image: Of shape (H, W) or (H, W, C).
        predict_tile: Returns the detections in one tile.
        margin_px: How far a tile extends beyond its core.
        regions: If given, tiles that intersect none of these boxes are skipped.
    """
    detections = []
    width, height = get_image_size(image)
    for (x0, x1, left, right), (y0, y1, top, bottom) in product(
        _compute_tile_spans(width, margin_px), _compute_tile_spans(height, margin_px)
    ):
        if regions is not None and not any(get_box_area(intersect_boxes(box, (x0, y0, x1, y1))) for box in regions):
            continue
        core = expand_box((left, top, right, bottom), SEAM_TOLERANCE_PX)
        shifted = (d.apply_affine(Affine(shift_x=x0, shift_y=y0)) for d in predict_tile(image[y0:y1, x0:x1]))
        detections += [detection for detection in shifted if contains_point(core, get_box_center(detection.box))]
    return detections


def group_overlapping_detections(detections: list[Instance]) -> list[list[Instance]]:
    """Return groups of one detection followed by its lower-scoring duplicates. A spatial grid keeps the time linear.

    Args:
        detections: Detections of any classes, in one image's pixels.
    """
    cell_px = max((math.sqrt(get_box_area(detection.box)) for detection in detections), default=0) + 1
    groups: list[list[Instance]] = []
    grid: dict[tuple[int, int], list[int]] = defaultdict(list)
    for detection in sorted(detections, key=lambda detection: -detection.score):
        x0, y0, x1, y1 = (int(value // cell_px) for value in detection.box)
        cells = list(product(range(x0, x1 + 1), range(y0, y1 + 1)))
        matches = [
            index for cell in cells for index in grid[cell] if _is_duplicate(detection.box, groups[index][0].box)
        ]
        if matches:
            groups[min(matches)].append(detection)
        else:
            for cell in cells:
                grid[cell].append(len(groups))
            groups.append([detection])
    return groups


def to_instances(detections: dict[str, np.ndarray], classes: list[str]) -> list[Instance]:
    """Convert a network's output for one tile.

    Args:
        detections: `boxes`, `labels` from 1, `scores`, and optionally `masks`: either (K, h, w), each stretched over
            its box, or (K, 1, H, W) over the whole tile, as torchvision returns them.
        classes: Class names.
    """
    boxes, labels, scores = (detections[key].tolist() for key in ("boxes", "labels", "scores"))
    masks: list[Mask | None] = [None] * len(boxes)
    for index, values in enumerate(detections.get("masks", ())):
        box = tuple(boxes[index])
        # An empty mask is kept as one, since scoring needs a mask for every detection.
        masks[index] = (
            Mask(box, values) if values.ndim == 2 else Mask.from_pixels(values[0] >= 0.5) or Mask(box, np.zeros((1, 1)))
        )
    return [
        Instance(tuple(box), classes[label - 1], mask, score)
        for box, label, mask, score in zip(boxes, labels, masks, scores, strict=True)
    ]


def _average_passes(best: Instance, other: Instance | None = None) -> Instance:
    """A pass that missed the object contributes a score of 0."""
    if other is None or compute_iou(best.box, other.box) <= MERGE_IOU:
        return replace(best, score=best.score / 2)
    x0, y0, x1, y1 = np.average([best.box, other.box], axis=0, weights=[best.score + 1e-9, other.score]).tolist()
    return replace(best, box=(x0, y0, x1, y1), score=(best.score + other.score) / 2)


def _transpose(detection: Instance) -> Instance:
    def swap_axes(box: Box) -> Box:
        return box[1], box[0], box[3], box[2]

    mask = detection.mask and Mask(swap_axes(detection.mask.extent), detection.mask.values.T)
    return replace(detection, box=swap_axes(detection.box), mask=mask)


def _is_duplicate(first: Box, second: Box) -> bool:
    if compute_iou(first, second) > MERGE_IOU:
        return True
    return get_box_area(intersect_boxes(first, second)) > MERGE_CONTAINMENT * min(
        get_box_area(first), get_box_area(second)
    )


def _compute_tile_spans(length: int, margin_px: int) -> list[tuple[int, int, int, int]]:
    """Return the start and end of each tile, followed by the start and end of its core."""
    count = 1 if length <= TILE_PX + margin_px else math.ceil(length / TILE_PX)
    seams = [round(length * index / count) for index in range(count + 1)]
    return [(max(0, start - margin_px), min(length, end + margin_px), start, end) for start, end in pairwise(seams)]
