"""Side-scan geometry. Arrays have shape (pings, columns), with columns ordered outward from the nadir."""

import cv2
import numpy as np

PIXEL_M = 0.1  # grid spacing of the simulator, along and across the track

Meters = float | np.ndarray


def compute_slant_range(ground_m: Meters, depth_m: Meters) -> np.ndarray:
    """Return the distance in meters from the sonar to a point.

    Args:
        ground_m: Horizontal distance of the point from the nadir.
        depth_m: Vertical distance of the point below the sonar.
    """
    return np.hypot(ground_m, depth_m)


def compute_ground_range(slant_m: Meters, altitude_m: Meters) -> np.ndarray:
    """Return the horizontal distance in meters of an echo on a flat seabed. The water column maps to 0.

    Args:
        slant_m: Slant range of the echo.
        altitude_m: Height of the sonar above the seabed.
    """
    return np.sqrt(np.maximum(np.square(slant_m) - np.square(altitude_m), 0.0))


def compute_column_ranges_m(column_count: int) -> np.ndarray:
    """Return the range in meters of each column's center.

    Args:
        column_count: Number of columns on one side, each `PIXEL_M` wide.
    """
    return (np.arange(column_count) + 0.5) * PIXEL_M


def compute_insonified_mask(depth_m: np.ndarray) -> np.ndarray:
    """Return a boolean array that is true where a ray from the sonar reaches the sample.

    Args:
        depth_m: Depth of each ground-range sample below the sonar.
    """
    slopes = _compute_ray_slopes(depth_m)
    return slopes >= np.maximum.accumulate(slopes, axis=-1)


def compute_echo_intensity(height_m: np.ndarray, reflectivity: np.ndarray, altitude_m: np.ndarray) -> np.ndarray:
    """Return noise-free echo intensity in slant-range bins, scaled so that a flat seabed returns its reflectivity.

    Args:
        height_m: Seabed height at each ground-range sample, shape (pings, columns).
        reflectivity: Relative backscatter strength, broadcastable to that shape.
        altitude_m: Height of the sonar at each ping, shape (pings,).
    """
    altitude_m = altitude_m[:, None]
    ground_m = compute_column_ranges_m(height_m.shape[1])
    depth_m = altitude_m - height_m
    slant_m = compute_slant_range(ground_m, depth_m)
    flat_slant_m = compute_slant_range(ground_m, altitude_m)

    # A facet joins each sample to the previous one. Only its part above the horizon is insonified.
    across_gradient = np.diff(height_m, axis=1, prepend=height_m[:, :1]) / PIXEL_M
    along_gradient = cv2.Sobel(height_m, cv2.CV_64F, 0, 1, ksize=1) / (2 * PIXEL_M)
    slopes = _compute_ray_slopes(depth_m)
    horizon = np.maximum.accumulate(slopes, axis=1)
    slope_step = np.diff(slopes, axis=1, prepend=0.0)
    insonified_fraction = np.diff(horizon, axis=1, prepend=0.0) / np.maximum(slope_step, 1e-9)

    # Monostatic Lambert's law: area times the squared cosine of incidence.
    area = np.sqrt(1 + across_gradient**2 + along_gradient**2)
    cos_incidence = np.maximum(across_gradient * ground_m + depth_m, 0.0) / (area * slant_m)
    backscatter = reflectivity * insonified_fraction * area * cos_incidence**2
    # Time-varying gain cancels the effects of range and grazing angle on a flat seabed.
    gain = (flat_slant_m / altitude_m) ** 2 * np.diff(flat_slant_m, axis=1, prepend=altitude_m) / PIXEL_M

    previous_slant_m = np.concatenate([depth_m[:, :1], slant_m[:, :-1]], axis=1)
    insonified_start_m = slant_m + insonified_fraction * (previous_slant_m - slant_m)
    return _distribute_energy(backscatter * gain, insonified_start_m / PIXEL_M, slant_m / PIXEL_M)


def compute_object_extent_m(depth_m: np.ndarray, body_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slant ranges, per ping, at which an object's highlight starts and its shadow ends.

    The end is infinite where the shadow extends beyond the swath.

    Args:
        depth_m: Depth of each ground-range sample below the sonar, with the object in place.
        body_mask: True at the object's samples. Every ping must have at least one.
    """
    ground_m = compute_column_ranges_m(depth_m.shape[1])
    slant_m = compute_slant_range(ground_m, depth_m)
    slopes = _compute_ray_slopes(depth_m)
    # The top can be nearer than the base (layover), and the face starts at the seabed sample before the body.
    is_face = (body_mask & compute_insonified_mask(depth_m)) | (np.roll(body_mask, -1, axis=1) & ~body_mask)
    start_m = np.where(is_face, slant_m, np.inf).min(axis=1)

    grazing_slope = np.where(body_mask, slopes, 0.0).max(axis=1, keepdims=True)
    is_behind_body = np.maximum.accumulate(body_mask, axis=1) & ~body_mask
    is_past_shadow = is_behind_body & (slopes > grazing_slope)
    pings, end_columns = np.arange(len(depth_m)), is_past_shadow.argmax(axis=1)
    slope_step = slopes[pings, end_columns] - slopes[pings, end_columns - 1]
    insonified_fraction = (slopes[pings, end_columns] - grazing_slope[:, 0]) / np.maximum(slope_step, 1e-9)
    end_slant_m = slant_m[pings, end_columns]
    end_m = end_slant_m + insonified_fraction * (slant_m[pings, end_columns - 1] - end_slant_m)
    return start_m, np.where(is_past_shadow.any(axis=1), end_m, np.inf)


def create_slant_range_mask(start_m: np.ndarray, end_m: np.ndarray, column_count: int) -> np.ndarray:
    """Return a (pings, column_count) mask of the bins whose centers lie between two slant ranges.

    Args:
        start_m: Inclusive lower bound for each ping.
        end_m: Inclusive upper bound for each ping.
        column_count: Number of slant-range bins.
    """
    slant_m = compute_column_ranges_m(column_count)
    return (slant_m >= start_m[:, None]) & (slant_m <= end_m[:, None])


def join_sides(port: np.ndarray, starboard: np.ndarray) -> np.ndarray:
    """Return a two-sided waterfall with the nadir at its center.

    Args:
        port: Becomes the left half, mirrored.
        starboard: Becomes the right half.
    """
    return np.concatenate([port[:, ::-1], starboard], axis=1)


def _compute_ray_slopes(depth_m: np.ndarray) -> np.ndarray:
    """Tangent of each sample's angle from the vertical. A sample occludes farther samples with a smaller slope."""
    return compute_column_ranges_m(depth_m.shape[-1]) / depth_m


def _distribute_energy(energy: np.ndarray, from_bin: np.ndarray, to_bin: np.ndarray) -> np.ndarray:
    """Distribute each facet's energy uniformly over the bins it spans, as the cumulative sum of a difference array.

    Nearest-bin assignment would produce moire stripes along the track.
    """
    ping_count, bin_count = energy.shape
    near = np.minimum(from_bin, to_bin)
    far = np.maximum(np.maximum(from_bin, to_bin), near + 1e-3)
    density = energy / (far - near)
    row_start = np.arange(ping_count)[:, None] * (bin_count + 2)
    differences = np.zeros(ping_count * (bin_count + 2))
    for edge, step in ((np.minimum(near, bin_count), density), (np.minimum(far, bin_count), -density)):
        edge_bin = edge.astype(np.int64)
        index, next_bin_step = (row_start + edge_bin).ravel(), step * (edge - edge_bin)
        differences += np.bincount(index, (step - next_bin_step).ravel(), differences.size)
        differences += np.bincount(index + 1, next_bin_step.ravel(), differences.size)
    return np.maximum(differences.reshape(ping_count, bin_count + 2).cumsum(axis=1)[:, :bin_count], 0.0)
