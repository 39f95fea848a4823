"""Height maps in meters, one ping per row: solid bodies (zero outside the body) and sand textures."""

import cv2
import numpy as np

from syn2real.sonar.geometry import PIXEL_M


def create_truncated_cone(
    base_radius_m: float, top_radius_m: float, height_m: float, yaw_rad: float, tilt: float
) -> np.ndarray:
    """Return the height map of a truncated cone that stands on its base.

    Args:
        base_radius_m: Radius at the seabed.
        top_radius_m: Radius of the flat top, less than `base_radius_m`.
        height_m: Height at the center.
        yaw_rad: Direction of the tilt. 0 points across the track.
        tilt: Slope of the top, in meters per meter.
    """
    forward_m, sideways_m = _create_body_coordinates(base_radius_m, yaw_rad)
    flank = (base_radius_m - np.hypot(forward_m, sideways_m)) / (base_radius_m - top_radius_m)
    return _crop_to_body(np.clip(flank, 0, 1) * (height_m + tilt * forward_m))


def create_cylinder(length_m: float, radius_m: float, height_m: float, yaw_rad: float, tilt: float) -> np.ndarray:
    """Return the height map of a partly buried cylinder that lies on its side.

    Args:
        length_m: Length along its axis.
        radius_m: Radius of its cross-section.
        height_m: Height exposed above the seabed at its center.
        yaw_rad: Direction of its axis. 0 points across the track.
        tilt: Slope of its axis, in meters per meter.
    """
    forward_m, sideways_m = _create_body_coordinates(length_m / 2 + radius_m, yaw_rad)
    inside = (np.abs(forward_m) <= length_m / 2) & (np.abs(sideways_m) < radius_m)
    axis_height_m = height_m - radius_m + tilt * forward_m
    return _crop_to_body(inside * (axis_height_m + np.sqrt(np.maximum(radius_m**2 - sideways_m**2, 0))))


def create_wedge(length_m: float, width_m: float, height_m: float, yaw_rad: float, slope: float) -> np.ndarray:
    """Return the height map of a box with a sloping top.

    Args:
        length_m: Extent along its axis.
        width_m: Extent across its axis.
        height_m: Height at its higher end.
        yaw_rad: Direction of the axis; 0 is across the track.
        slope: Fraction of the height that it loses along its length; 0 is a box.
    """
    forward_m, sideways_m = _create_body_coordinates(np.hypot(length_m, width_m) / 2, yaw_rad)
    inside = (np.abs(forward_m) <= length_m / 2) & (np.abs(sideways_m) <= width_m / 2)
    return _crop_to_body(inside * height_m * (1 - slope * (0.5 + forward_m / length_m)))


def create_torus(outer_radius_m: float, tube_radius_m: float, height_m: float) -> np.ndarray:
    """Return the height map of a ring that lies flat. With equal radii it is a sphere.

    Args:
        outer_radius_m: Radius of its outline.
        tube_radius_m: Radius of its cross-section.
        height_m: Height of its top.
    """
    offset_m = np.hypot(*_create_body_coordinates(outer_radius_m, 0)) - (outer_radius_m - tube_radius_m)
    dome_m = np.sqrt(np.maximum(tube_radius_m**2 - offset_m**2, 0))
    return _crop_to_body((dome_m > 0) * (height_m - tube_radius_m + dome_m))


def rasterize_points(points_m: np.ndarray, yaw_rad: float) -> np.ndarray:
    """Return the height map of a body from points on its surface.

    Args:
        points_m: x, y and z, of shape (N, 3), with z up from the seabed. They must be denser than the pixels.
        yaw_rad: Rotation about the vertical.
    """
    rotated = (points_m[:, 0] + 1j * points_m[:, 1]) * np.exp(1j * yaw_rad)
    columns, rows = (((axis - axis.min()) / PIXEL_M).astype(int) for axis in (rotated.real, rotated.imag))
    height_m = np.zeros((rows.max() + 1, columns.max() + 1))
    np.maximum.at(height_m, (rows, columns), points_m[:, 2])
    return _crop_to_body(height_m)


def sample_cone(rng: np.random.Generator) -> np.ndarray:
    """Return the height map of a mine-sized truncated cone.

    Args:
        rng: Draws its dimensions, yaw and tilt.
    """
    base_radius_m = rng.uniform(0.58, 0.78)
    return create_truncated_cone(
        base_radius_m,
        top_radius_m=base_radius_m * rng.uniform(0.35, 0.5),
        height_m=rng.uniform(0.42, 0.58),
        yaw_rad=rng.uniform(0, 2 * np.pi),
        tilt=rng.uniform(0, 0.15),
    )


def sample_cylinder(rng: np.random.Generator) -> np.ndarray:
    """Return the height map of a mine-sized cylinder.

    Args:
        rng: Draws its dimensions, burial depth, yaw and tilt.
    """
    radius_m = rng.uniform(0.31, 0.36)
    return create_cylinder(
        length_m=rng.uniform(1.9, 2.5),
        radius_m=radius_m,
        height_m=2 * radius_m * rng.uniform(0.62, 0.8),
        yaw_rad=rng.uniform(0, 2 * np.pi),
        tilt=rng.uniform(0, 0.04),
    )


def sample_rock(rng: np.random.Generator, radius_m: float) -> np.ndarray:
    """Return the height map of a rough dome with a lobed outline.

    Args:
        rng: Draws its outline, height and roughness.
        radius_m: Mean radius of the outline.
    """
    forward_m, sideways_m = _create_body_coordinates(1.5 * radius_m, rng.uniform(0, np.pi))
    bearing_rad = np.arctan2(sideways_m, forward_m)
    lobes = np.arange(2, 6)[:, None, None]
    waves = rng.uniform(0, 0.38, lobes.shape) / lobes * np.cos(lobes * bearing_rad + rng.uniform(0, 7, lobes.shape))
    outline_m = radius_m * (1 + waves.sum(axis=0))
    dome = np.sqrt(np.maximum(1 - (forward_m**2 + sideways_m**2) / outline_m**2, 0))
    return _crop_to_body(dome * radius_m * rng.uniform(0.35, 0.75) * rng.uniform(0.65, 1.2, dome.shape))


def sample_ripples(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Return the height map of sand ripples.

    They are narrow-band noise around one wavelength and heading, so crests curve, bifurcate and vary in height.

    Args:
        rng: Draws the wavelength, heading, amplitude and noise.
        shape: (pings, columns) of the result.
    """
    wavelength_m, heading_rad = rng.uniform(0.5, 1.2), rng.uniform(-1.3, 1.3)
    along_m, across_m = np.arange(shape[0])[:, None] * PIXEL_M, np.arange(shape[1]) * PIXEL_M
    waves = (across_m * np.cos(heading_rad) + along_m * np.sin(heading_rad)) / wavelength_m
    phase_rad = (2 * np.pi * (waves + 0.6 * sample_smooth_noise(rng, shape, 7.0))).astype(np.float32)
    in_phase, quadrature = (sample_smooth_noise(rng, shape, 1.8 * wavelength_m) for _ in range(2))
    amplitude_m = wavelength_m * rng.uniform(0.012, 0.03)
    return amplitude_m * ((0.7 + 0.6 * in_phase) * np.cos(phase_rad) + 0.6 * quadrature * np.sin(phase_rad))


def add_rigid_body(ground_m: np.ndarray, body_m: np.ndarray) -> np.ndarray:
    """Return the heights of a seabed patch with a body on it. The body does not conform to ripples beneath it.

    Args:
        ground_m: Height map of the patch.
        body_m: Height map of the body, with the same shape.
    """
    return np.where(body_m > 0, np.maximum(ground_m, ground_m.mean() + body_m), ground_m)


def sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, int], cell_m: float) -> np.ndarray:
    """Return a float32 random field with approximately unit variance.

    Args:
        rng: Source of randomness.
        shape: (pings, columns) of the result.
        cell_m: Approximate size of the field's features.
    """
    cell_px = max(round(cell_m / PIXEL_M), 1)
    coarse = rng.standard_normal((shape[0] // cell_px + 3, shape[1] // cell_px + 3), dtype=np.float32)
    field = cv2.resize(coarse, None, fx=cell_px, fy=cell_px, interpolation=cv2.INTER_CUBIC)
    top, left = rng.integers(0, cell_px, 2)
    return field[top : top + shape[0], left : left + shape[1]]


def _create_body_coordinates(radius_m: float, yaw_rad: float) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates along and across a body's axis, on a square grid that extends `radius_m` from its center."""
    radius_px = int(np.ceil(radius_m / PIXEL_M))
    across_m = np.arange(-radius_px, radius_px + 1) * PIXEL_M
    along_m = across_m[:, None]
    cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
    return across_m * cos + along_m * sin, along_m * cos - across_m * sin


def _crop_to_body(height_m: np.ndarray) -> np.ndarray:
    """Drop empty rows and columns. A rim under 1 cm high is invisible in the image, so it is excluded."""
    body_mask = height_m > 0.01
    return np.where(body_mask, height_m, 0.0)[body_mask.any(axis=1)][:, body_mask.any(axis=0)]
