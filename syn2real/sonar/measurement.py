"""Segmentation of an object's highlight and shadow, and measurement of its position and size on a flat seabed."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from syn2real.sonar.geometry import compute_ground_range

MIN_CONTRAST = 0.1  # in square-root intensity, relative to the seabed
MIN_HIGHLIGHT_RATIO, MAX_SHADOW_RATIO = 1.4, 0.65  # amplitude relative to the seabed

PixelWindow = tuple[int, int, int, int]  # x_min, y_min, x_max, y_max


@dataclass(frozen=True)
class ObjectMeasurement:
    """Position and size of an object. A dimension that cannot be measured is None.

    Attributes:
        row: Along-track position of its center, in pixels.
        across_m: Ground distance of its center from the image's left edge.
        length_m: Longer side of its minimum-area bounding rectangle.
        width_m: Shorter side of that rectangle.
        height_m: Height above the seabed, from the shadow length.
    """

    row: float
    across_m: float
    length_m: float | None = None
    width_m: float | None = None
    height_m: float | None = None


def split_mask(patch: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the highlight mask and the shadow mask of an object.

    Args:
        patch: Grayscale image of the object and the seabed around it.
        mask: Boolean mask of the whole object, with the shape of `patch`.
    """
    contrast = _compute_contrast(patch, mask)
    return mask & (contrast > 2 * MIN_CONTRAST), mask & (contrast < -2 * MIN_CONTRAST)


def derive_mask(patch: np.ndarray, box_mask: np.ndarray) -> np.ndarray:
    """Return the convex hull of the strongest highlight and shadow in a box, or `box_mask` if neither is visible.

    Args:
        patch: Grayscale image of the object and the seabed around it.
        box_mask: Boolean mask of the object's box, with the shape of `patch`.
    """
    contrast = _compute_contrast(patch, box_mask) * box_mask
    object_mask = _find_main_region(contrast) | _find_main_region(-contrast)
    if object_mask.sum() < max(4, 0.05 * box_mask.sum()):
        return box_mask
    hull = cv2.convexHull(np.argwhere(object_mask)[:, ::-1].astype(np.int32))
    return cv2.fillConvexPoly(np.zeros(box_mask.shape, np.uint8), hull, [1]).astype(bool)


def find_strongest_blobs(image: np.ndarray) -> np.ndarray:
    """Return the (x, y) of the highest-contrast highlights and shadows, about one per 128 x 128 pixels.

    Args:
        image: Grayscale image with one ping per row.
    """
    cell_px = 4
    size = [max(1, side // cell_px) for side in image.shape[::-1]]
    amplitude = np.sqrt(cv2.resize(image, size, interpolation=cv2.INTER_AREA).astype(np.float32))
    # The background is estimated along the track, which cancels range-dependent gain.
    seabed = ndimage.median_filter(amplitude, size=(11, 1))
    strength = cv2.blur(np.abs(amplitude - seabed) / (seabed + 1), (3, 1))
    # The irregular edge of the water column would otherwise have the highest contrast.
    strength[ndimage.minimum_filter1d(seabed, 5, axis=1) < 0.5 * np.median(seabed)] = 0
    rows, columns = np.nonzero((strength == ndimage.maximum_filter(strength, 9)) & (strength > 0))
    top_indices = np.argsort(-strength[rows, columns], kind="stable")[: 1 + image.size // 128**2]
    return (np.stack([columns[top_indices], rows[top_indices]], axis=1) + 0.5) * cell_px


def measure_abeam(
    side_pixels: np.ndarray, box: PixelWindow, pixel_m: float, altitude_m: float, is_slant_range: bool = True
) -> ObjectMeasurement:
    """Measure an object in a waterfall. Its footprint runs from the start of its highlight to the start of its shadow.

    Args:
        side_pixels: One side of the waterfall, with columns ordered outward from the nadir.
        box: The detection, in pixels of `side_pixels`.
        pixel_m: Side of a square pixel.
        altitude_m: Height of the sonar above the seabed, or 0 if unknown, in which case no height is measured.
        is_slant_range: False if the columns are already corrected to ground range.
    """
    highlight, shadow, left, top = _segment_highlight_and_shadow(side_pixels, box)
    # Rows with little shadow are dark speckle beside it.
    shadow_rows = np.flatnonzero(shadow.sum(1) > shadow.sum(1).max(initial=0) / 4)
    shadow_start = left + shadow[shadow_rows].argmax(1)
    shadow_end = left + shadow.shape[1] - shadow[shadow_rows, ::-1].argmax(1)
    height_m = None
    if shadow_rows.size and altitude_m and shadow_end.max() < left + shadow.shape[1]:  # the shadow is not truncated
        # Similar triangles along the ray that grazes the top. A shadow tapers, hence the 75th percentile.
        height_m = altitude_m * float(np.percentile((shadow_end - shadow_start) / shadow_end, 75))
    highlight_rows, highlight_columns = np.nonzero(highlight)
    casts_shadow = np.ones(len(highlight_rows), bool)
    if shadow_rows.size:  # bright pixels with no shadow behind them are speckle connected to the highlight
        casts_shadow = (
            (left + highlight_columns < shadow_end.max())
            & (shadow_rows[0] - 1 <= highlight_rows)
            & (highlight_rows <= shadow_rows[-1] + 1)
        )
    rows = top + np.r_[highlight_rows[casts_shadow], shadow_rows] + 0.5
    slant_m = (np.r_[left + highlight_columns[casts_shadow], shadow_start - 1] + 0.5) * pixel_m
    depth_m = (altitude_m - (height_m or 0) / 2) * is_slant_range
    if not rows.size:
        across_m = float(compute_ground_range((box[0] + box[2]) / 2 * pixel_m, depth_m))
        return ObjectMeasurement((box[1] + box[3]) / 2, across_m)
    return _fit_rectangle(compute_ground_range(slant_m, depth_m), rows, pixel_m, height_m, bool(casts_shadow.any()))


def measure_on_mosaic(pixels: np.ndarray, box: PixelWindow, pixel_m: float) -> ObjectMeasurement:
    """Measure an object from its highlight alone, since a mosaic does not record the sonar's position.

    Args:
        pixels: Grayscale frame of the mosaic.
        box: The detection, in pixels of the frame.
        pixel_m: Side of a square pixel.
    """
    highlight, _, left, top = _segment_highlight_and_shadow(pixels, box)
    rows, columns = np.nonzero(highlight)
    if not rows.size:
        return ObjectMeasurement((box[1] + box[3]) / 2, (box[0] + box[2]) / 2 * pixel_m)
    return _fit_rectangle((left + columns + 0.5) * pixel_m, top + rows + 0.5, pixel_m, None, True)


def _compute_contrast(patch: np.ndarray, object_mask: np.ndarray) -> np.ndarray:
    """Amplitude relative to the seabed outside `object_mask`, smoothed at the object's scale to suppress speckle."""
    amplitude = np.sqrt(patch.astype(np.float32))
    seabed = np.median(amplitude if object_mask.all() else amplitude[~object_mask])
    sigma_px = max(0.6, math.sqrt(object_mask.sum()) / 24)
    return (cv2.GaussianBlur(amplitude, (0, 0), sigma_px) - seabed) / max(seabed, 1)


def _find_main_region(strength: np.ndarray) -> np.ndarray:
    regions, region_count = ndimage.label(strength > max(MIN_CONTRAST, 0.35 * strength.max()))
    if not region_count:
        return np.zeros(strength.shape, bool)
    return regions == 1 + ndimage.sum_labels(strength, regions, range(1, region_count + 1)).argmax()


def _fit_rectangle(
    across_m: np.ndarray, rows: np.ndarray, pixel_m: float, height_m: float | None, has_highlight: bool
) -> ObjectMeasurement:
    (x, y), sides, _ = cv2.minAreaRect(np.stack([across_m, rows * pixel_m], 1).astype(np.float32))
    length_m, width_m = (max(sides) + pixel_m, min(sides) + pixel_m) if has_highlight else (None, None)
    return ObjectMeasurement(y / pixel_m, x, length_m, width_m, height_m)


def _segment_highlight_and_shadow(pixels: np.ndarray, box: PixelWindow) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return both masks and the left and top of their window, which extends past `box` because a shadow may."""
    x0, y0, x1, y1 = box
    left, top, right, bottom = max(0, x0 - 3), max(0, y0 - 2), x1 + max(10, x1 - x0), y1 + 2
    context_rows = max(12, 2 * (y1 - y0))
    seabed = np.median(pixels[max(0, y0 - context_rows) : y1 + context_rows, left:right], axis=0)
    seabed = np.maximum(ndimage.gaussian_filter1d(seabed, 2), max(1, np.median(seabed) / 2))
    ratio = ndimage.gaussian_filter(pixels[top:bottom, left:right] / seabed, (0.8, 0.5))
    box_mask = np.zeros(ratio.shape, bool)
    box_mask[y0 - top : y1 - top, x0 - left : x1 - left] = True
    shadow_ratio = np.percentile(ratio[box_mask], 5) if box_mask.any() else 1
    is_dark = (ratio < (1 + shadow_ratio) / 2) & (shadow_ratio < MAX_SHADOW_RATIO)
    shadow = _select_strongest_region(is_dark, (1 - ratio) * box_mask)
    # The threshold rises with the peak, so that speckle does not merge with a strong highlight.
    highlight_threshold = max(MIN_HIGHLIGHT_RATIO, 1 + (ratio[box_mask].max(initial=1) - 1) / 3)
    return _select_strongest_region(ratio > highlight_threshold, (ratio - 1) * box_mask), shadow, left, top


def _select_strongest_region(candidates: np.ndarray, strength: np.ndarray) -> np.ndarray:
    regions, region_count = ndimage.label(candidates)
    totals = np.r_[0, ndimage.sum_labels(strength, regions, range(1, region_count + 1))]
    return (regions == totals.argmax()) & (regions > 0)
