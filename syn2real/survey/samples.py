"""Inference of a recording's sample order and signedness, where the data contradicts the XTF specification.

The specification's reading is the default. Seabed texture is random, so only the acoustics count as evidence against
it: the water column, and the decay with range.
"""

import numpy as np
from scipy.ndimage import median_filter, uniform_filter1d

PROFILE_BINS = 256  # per ping
STEP_BINS = 13  # a real first return rises over about 5% of the range
MAX_ALTITUDE_FRACTION = 0.8  # of the range; a later step is the transmit pulse of a mirrored ping
MIN_STEP_RATIO = 1.5
MIN_PROFILE_CORRELATION = 0.8
MIN_WATER_CONTRAST, MIN_DECAY_RATIO = 2.0, 3.0  # of amplitudes; seabed types can differ by a factor of 2


def detect_signed_samples(samples: np.ndarray, is_declared_unipolar: bool) -> bool:
    """Return whether integer samples are two's complement. Many writers of unsigned samples leave UniPolar at 0.

    Args:
        samples: Consecutive samples, read as an unsigned type.
        is_declared_unipolar: The channel's UniPolar field, which takes stronger evidence to override.
    """
    maximum = np.iinfo(samples.dtype).max
    # Small negative values wrap to the top of the range. Unsigned amplitudes have no such peak below saturation.
    top_count = np.count_nonzero((samples > maximum // 4 * 3) & (samples < maximum))
    if top_count <= 2 * np.count_nonzero((samples > maximum // 2) & (samples <= maximum // 4 * 3)):
        return False
    signed = samples.view(f"i{samples.itemsize}").astype(float)
    if np.median(-signed[signed < 0]) > 2 * np.percentile(signed.clip(min=0), 90):  # a transmit pulse in dark data
        return False
    unsigned_roughness, signed_roughness = (
        np.abs(np.diff(values)).mean() for values in (samples.astype(float), signed)
    )
    return bool(signed_roughness < (0.5 if is_declared_unipolar else 0.8) * unsigned_roughness)


def detect_mirrored_sides(echoes: np.ndarray, altitude_fractions: np.ndarray, is_ground_range: bool) -> list[bool]:
    """Return whether port's and starboard's samples are in the opposite order to the specification's.

    Args:
        echoes: Amplitudes of shape (2, pings, `PROFILE_BINS`), outward from the nadir if the file conforms. A missing
            side is all 0.
        altitude_fractions: Each ping's recorded altitude over its range, or 0 if unknown.
        is_ground_range: Whether the water column was removed.
    """
    port, starboard = (None if is_ground_range else _compare_first_returns(echo, altitude_fractions) for echo in echoes)
    # Without an altitude, starboard is the reference: no writer is known to mirror it.
    starboard = bool(starboard and _has_altitude(altitude_fractions))
    if echoes[0].any() and echoes[1].any() and (port is None or not _has_altitude(altitude_fractions)):
        reference = echoes[1, :, :: -1 if starboard else 1]
        port = _is_mirror_image(echoes[0], reference, MIN_DECAY_RATIO if is_ground_range else MIN_WATER_CONTRAST, port)
    elif echoes[0].any() and is_ground_range:
        profile = _compute_profile(echoes[0])
        near, _, far = np.array_split(profile[profile > 0.01 * profile.max()], 3)  # without any padding
        port = bool(far.size and np.median(far) > MIN_DECAY_RATIO * np.median(near))
    return [bool(port), starboard]


def _has_altitude(altitude_fractions: np.ndarray) -> bool:
    return bool(np.mean((altitude_fractions > 0) & (altitude_fractions < 1)) > 0.5)


def _compare_first_returns(echo: np.ndarray, altitude_fractions: np.ndarray) -> bool | None:
    """Return whether only the mirrored order rises abruptly from a water column, or None if neither or both do."""
    if not (has_echo := echo.any(1)).any():
        return None
    echo, altitude_fractions = echo[has_echo], altitude_fractions[has_echo, None]
    fractions = np.arange(PROFILE_BINS) / PROFILE_BINS
    is_candidate = (fractions < MAX_ALTITUDE_FRACTION) & np.ones(echo.shape, bool)
    if _has_altitude(altitude_fractions):  # a beam that points sideways meets the seabed beyond the altitude
        is_candidate &= (fractions > 0.8 * altitude_fractions - 0.02) & (fractions < 1.5 * altitude_fractions + 0.02)
    # The median removes the transmit pulse. The offset keeps ratios of faint echoes at far range small.
    smoothed = median_filter(echo, (1, STEP_BINS)) + 0.25 * echo.mean(1, keepdims=True)
    conforming, mirrored = (
        np.median(np.where(is_candidate, _compute_steps(values), 1).max(1)) for values in (smoothed, smoothed[:, ::-1])
    )
    weaker, stronger = sorted((conforming, mirrored))
    # Padding at far range is also a step, so one order must have next to none.
    return bool(mirrored > conforming) if stronger > max(MIN_STEP_RATIO * weaker, weaker**2) else None


def _compute_steps(echo: np.ndarray) -> np.ndarray:
    """Return the ratio of the amplitude just after each bin to that just before it."""
    padded = np.pad(echo, ((0, 0), (STEP_BINS // 2, STEP_BINS // 2)), "edge")
    return padded[:, -PROFILE_BINS:] / padded[:, :PROFILE_BINS]


def _compute_profile(echo: np.ndarray) -> np.ndarray:
    return uniform_filter1d(np.median(echo[echo.any(1)], axis=0), 5).clip(min=0)


def _is_mirror_image(port: np.ndarray, starboard: np.ndarray, min_contrast: float, default: bool | None) -> bool | None:
    """Compare the sides' range profiles, and return `default` unless exactly one order matches."""
    profiles = [_compute_profile(echo) for echo in (port, starboard)]
    if any(profile.max() <= min_contrast * profile.min() for profile in profiles):
        return default
    conforming, mirrored = (np.corrcoef(np.sqrt([profiles[0][::step], profiles[1]]))[0, 1] for step in (1, -1))
    is_decisive = max(conforming, mirrored) > max(MIN_PROFILE_CORRELATION, min(conforming, mirrored) + 0.2)
    return bool(mirrored > conforming) if is_decisive else default
