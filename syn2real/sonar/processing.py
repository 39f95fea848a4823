"""Bottom tracking and gain normalization of raw echoes, and recognition of two-sided waterfall images."""

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter, uniform_filter

RETURN_STEP_COLUMNS = 5  # width of the step detector for the first return
MIN_RETURN_STEP_RATIO = 2.0  # seabed amplitude over that of the water column before it

SEABED_GRAY_LEVEL = 64  # leaves headroom for highlights four times as strong
DRIFT_WINDOW_PX = 101  # much larger than an object

PROFILE_BINS = 128  # across the whole image
NADIR_BINS = 6  # per side; the center bins may hold the bright transmit pulse


def find_first_return(echo: np.ndarray) -> np.ndarray:
    """Return the column of each ping's first seabed return, or NaN where there is no distinct step.

    Args:
        echo: Amplitudes of shape (pings, columns), ordered outward from the nadir. NaN counts as 0.
    """
    if echo.shape[1] <= 4 * RETURN_STEP_COLUMNS:
        return np.full(len(echo), np.nan)
    finite_echo = np.nan_to_num(echo)
    smoothed = uniform_filter(finite_echo, (9, RETURN_STEP_COLUMNS)).clip(min=0) + 0.01 * finite_echo.mean() + 1e-30
    ratios = smoothed[:, RETURN_STEP_COLUMNS:] / smoothed[:, :-RETURN_STEP_COLUMNS]
    # Take the first step that is comparable to the largest, since the end of a shadow is also a step.
    is_step = ratios >= np.maximum(MIN_RETURN_STEP_RATIO, np.sqrt(ratios.max(1, keepdims=True)))
    candidates = is_step.argmax(1)[:, None] + np.arange(2 * RETURN_STEP_COLUMNS)
    candidates = candidates.clip(max=ratios.shape[1] - 1)
    peaks = np.take_along_axis(candidates, np.take_along_axis(ratios, candidates, 1).argmax(1)[:, None], 1)[:, 0]
    columns = median_filter(np.where(is_step.any(1), peaks + RETURN_STEP_COLUMNS / 2, np.inf), 31, mode="nearest")
    return np.where(np.isfinite(columns), columns, np.nan)


def normalize_gain(echo: np.ndarray, first_return_columns: np.ndarray) -> np.ndarray:
    """Return a uint8 image in which the seabed has the same brightness everywhere.

    Args:
        echo: Amplitudes of shape (pings, columns), ordered outward from the nadir. Missing samples (NaN) are
            rendered as featureless seabed.
        first_return_columns: Column at which the seabed starts in each ping. NaN counts as 0.
    """
    columns = np.arange(echo.shape[1])
    is_seabed = (columns >= np.nan_to_num(first_return_columns)[:, None] + 1) & (echo > 0)
    sample_counts = is_seabed.sum(0)
    if not (has_level := sample_counts >= max(1, len(echo) // 10)).any():
        return np.zeros(echo.shape, np.uint8)
    # The 2/3 quantile, since a large shadow such as a wreck's would lower the median.
    levels = np.sort(np.where(is_seabed, echo, np.inf), axis=0)[sample_counts * 2 // 3, columns]
    # The water column takes the gain of the nearest seabed, so it stays dark.
    gain = gaussian_filter1d(np.interp(columns, columns[has_level], levels[has_level]), 2, mode="nearest")
    relative = np.nan_to_num(echo / gain, nan=1).astype(np.float32)
    # Brightness also drifts with altitude, which would saturate whole regions.
    weights = (is_seabed & (relative > 0.3)).astype(np.float32)  # excludes shadows
    mean_value, mean_weight = (
        cv2.blur(values, (DRIFT_WINDOW_PX, DRIFT_WINDOW_PX)) for values in (relative * weights, weights)
    )
    normalized = SEABED_GRAY_LEVEL * relative * (mean_weight + 0.01) / (mean_value + 0.01)
    return np.rint(normalized).clip(0, 255).astype(np.uint8)


def detect_waterfall(image: np.ndarray) -> bool:
    """Return whether a dark water column runs down the image's whole center, with brighter seabed on both sides.

    Args:
        image: Grayscale image. One narrower than `PROFILE_BINS` pixels is never a waterfall.
    """
    if image.shape[1] < PROFILE_BINS:
        return False
    downsampled = cv2.resize(image, (PROFILE_BINS, 32), interpolation=cv2.INTER_AREA)
    # A high percentile, so that one object's shadow at the center of a chip is not classified as water.
    profile = np.percentile(downsampled, 80, axis=0)
    sides = profile[PROFILE_BINS // 2 - 1 :: -1], profile[PROFILE_BINS // 2 :]
    has_nadir = all(side[:NADIR_BINS].min() < 0.5 * np.percentile(side[NADIR_BINS:], 75) for side in sides)
    # Adjacent passes in one image may also have a central nadir, but have further nadirs on both sides.
    return has_nadir and not all(map(_has_outer_gap, sides))


def _has_outer_gap(side_profile: np.ndarray) -> bool:
    seabed_level = np.percentile(side_profile[NADIR_BINS:], 75)
    seabed_bins = NADIR_BINS + np.flatnonzero(side_profile[NADIR_BINS:] >= 0.8 * seabed_level)
    return bool(side_profile[seabed_bins[0] : seabed_bins[-1] + 1].min() < 0.2 * seabed_level)
