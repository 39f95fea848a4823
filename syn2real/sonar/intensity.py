"""Conversion of samples in any unit to 8-bit amplitudes, and detection of an image's unsurveyed regions."""

from dataclasses import dataclass

import cv2
import numpy as np

from syn2real.sonar.processing import SEABED_GRAY_LEVEL

MAX_SAMPLE_COUNT = 1 << 18  # pixels that a scale is fitted to
MAX_MAGNITUDE = 1e30  # larger values are the nodata markers of floating-point files
# The usual factors by which an 8-bit image is saved in a deeper type.
GRAY_LEVEL_STEPS = (1, 257, 256, 16383 / 255, 4095 / 255, 1023 / 255, 1 / 255)

# In pixels at working scale, where an object is about 20 px long.
MIN_BLANK_PX = 65  # side of a constant square that cannot be a shadow or highlight
MAX_HOLE_WIDTH_PX, MAX_HOLE_LENGTH_PX = 33, 160  # of missing data that may be a shadow or highlight


@dataclass(frozen=True)
class IntensityScale:
    """Maps a file's values to gray levels, independently of their unit, of outliers and of nodata values.

    Attributes:
        step: The amplitude of one gray level.
        is_decibels: Whether values are 20 log10 of the amplitude.
    """

    step: float = 1
    is_decibels: bool = False

    @classmethod
    def fit(cls, values: np.ndarray, is_decibels: bool = False) -> IntensityScale:
        """Recover the gray levels of what was an 8-bit image, or else map the seabed to `SEABED_GRAY_LEVEL`.

        Args:
            values: An image's values, in any shape and numeric type.
            is_decibels: Whether the file declares decibels. Otherwise this is inferred.

        Raises:
            ValueError: Many values are negative, and they are not decibels.
        """
        samples = _select_samples(values)
        if not samples.size:
            return cls()
        if is_decibels := is_decibels or _detect_decibels(samples):
            samples = 10 ** (samples.clip(-300, 300) / 20)
        elif np.mean(samples < 0) > 0.1:
            low, high = np.percentile(samples, [1, 99])
            raise ValueError(
                f"its values, from {low:.3g} to {high:.3g}, are neither amplitudes nor decibels; save it as either"
            )
        if not (samples := samples[samples > 0]).size:
            return cls()
        seabed = np.median(samples[samples >= np.percentile(samples, 90) / 8])  # excludes the water column and shadows
        return cls(_find_gray_level_step(samples) or float(seabed) / SEABED_GRAY_LEVEL, is_decibels)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return uint8 gray levels. NaN, infinities and values over `MAX_MAGNITUDE` become 0.

        Args:
            values: Of any shape and numeric type.
        """
        with np.errstate(all="ignore"):
            levels = values.astype(np.float32)
            levels[~(np.abs(levels) < MAX_MAGNITUDE)] = -np.inf
            levels = 10 ** (levels / 20) if self.is_decibels else levels
            levels /= self.step
        return np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)


def find_surveyed_pixels(image: np.ndarray, has_data: np.ndarray | None = None) -> np.ndarray:
    """Return a boolean mask that excludes missing data and constant regions, since real seabed has speckle.

    Small holes are included: a shadow or a saturated highlight often equals the nodata value.

    Args:
        image: uint8, of shape (H, W).
        has_data: The file's own mask, if it has one.
    """
    kernel = np.ones((3, 3), np.uint8)
    is_flat = (cv2.morphologyEx(image, cv2.MORPH_GRADIENT, kernel) == 0).astype(np.uint8)
    region_count, regions = cv2.connectedComponents(is_flat, connectivity=4)
    border = np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])
    is_blank = np.bincount(border, minlength=region_count) >= MAX_HOLE_WIDTH_PX
    is_block_center = cv2.erode(is_flat, np.ones((MIN_BLANK_PX - 2,) * 2, np.uint8)) > 0
    is_blank[np.extract(is_block_center, regions).astype(int)] = True
    is_blank[0] = False
    is_surveyed = cv2.dilate(is_blank[regions.astype(int)].astype(np.uint8), kernel) == 0
    if has_data is not None:
        is_surveyed &= has_data
    # Without the padding, closing would also fill a thin margin at the image's edge.
    padding = MAX_HOLE_WIDTH_PX
    closed = cv2.morphologyEx(
        np.pad(is_surveyed.astype(np.uint8), padding), cv2.MORPH_CLOSE, np.ones((MAX_HOLE_WIDTH_PX,) * 2, np.uint8)
    )[padding:-padding, padding:-padding]
    _, holes, statistics, _ = cv2.connectedComponentsWithStats(closed & ~is_surveyed)
    is_small = statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1) <= MAX_HOLE_LENGTH_PX
    return is_surveyed | (is_small[holes.astype(int)] & (holes > 0))


def _select_samples(values: np.ndarray) -> np.ndarray:
    """Return a float64 sample without likely nodata values: the two extremes, and a dominant constant."""
    samples = values.ravel()
    if samples.size > MAX_SAMPLE_COUNT:  # not a stride, which could select a single column
        samples = samples[np.random.default_rng(0).integers(samples.size, size=MAX_SAMPLE_COUNT)]
    samples = samples.astype(np.float64)
    distinct, counts = np.unique(samples[np.abs(samples) < MAX_MAGNITUDE], return_counts=True)
    if len(distinct) > 2:
        distinct, counts = distinct[1:-1], counts[1:-1]
    if len(distinct) > 16 and counts.max() > 0.1 * counts.sum():
        counts[counts.argmax()] = 0
    return np.repeat(distinct, counts)


def _detect_decibels(samples: np.ndarray) -> bool:
    low, median, high = np.percentile(samples, [1, 50, 99])
    if not (low > -200 and high < 200 and high - low < 100):
        return False
    if low < -3:  # lower than in an image that was normalized to [-1, 1] or to unit variance
        return True
    # With a low reference level, decibels are positive. Speckle is skewed to the right as amplitudes, and to the left
    # as decibels, where it spans a few tens.
    if not (high - low > 6 and high - median < 25) or _find_gray_level_step(samples):
        return False
    clipped = samples.clip(*np.percentile(samples, [0.1, 99.9]))
    return bool(median > 0.6 * high and np.mean((clipped - clipped.mean()) ** 3) < 0)


def _find_gray_level_step(samples: np.ndarray) -> float | None:
    """Return the factor that makes 99% of the samples integers from 1 to 255, if there is one."""
    distinct, counts = np.unique(samples, return_counts=True)
    steps = list(GRAY_LEVEL_STEPS)
    if len(distinct) > 16 and (gap := np.median(np.diff(distinct))) < (median := np.median(samples)):
        steps.append(median / round(median / gap))
    is_integer = np.average(distinct == np.rint(distinct), weights=counts) > 0.99
    for step in steps:
        levels = np.rint(distinct / step).clip(1, 255)
        tolerance = 0.5 if is_integer and step > 2 else 0.01 * step  # the product was rounded
        if np.average(np.abs(levels * step - distinct) <= tolerance, weights=counts) >= 0.99:
            return float(step)
    return None
