"""Simulation of side-scan waterfalls with exact masks: truncated cones and cylinders among sand, ripples and rocks."""

from dataclasses import dataclass

import cv2
import numpy as np

from syn2real.errors import InputError
from syn2real.sonar.geometry import (
    PIXEL_M,
    compute_column_ranges_m,
    compute_echo_intensity,
    compute_ground_range,
    compute_insonified_mask,
    compute_object_extent_m,
    create_slant_range_mask,
    join_sides,
)
from syn2real.sonar.shapes import (
    add_rigid_body,
    sample_cone,
    sample_cylinder,
    sample_ripples,
    sample_rock,
    sample_smooth_noise,
)

CLASSES = ("cone", "cylinder")
MIN_WIDTH, MIN_HEIGHT = 192, 64

_BODY_SAMPLERS = (sample_cone, sample_cylinder)  # in the order of CLASSES
_CLEARANCE_PX = 3  # kept free around each object and its shadow
_MAX_POSE_ATTEMPTS, _MAX_LAYOUT_ATTEMPTS = 100, 10


@dataclass
class SimulatedScene:
    """A simulated waterfall and its labels.

    Attributes:
        image: uint8 array of shape (height, width).
        labels: Index into `CLASSES` of each object.
        masks: Boolean (height, width) mask of each object's highlight and shadow.
    """

    image: np.ndarray
    labels: list[int]
    masks: list[np.ndarray]


@dataclass
class Seabed:
    """The terrain under the sonar, sampled in ground range.

    Arrays have shape (2, pings, columns): port then starboard, with columns ordered outward from the nadir.

    Attributes:
        height_m: Height above the mean seabed.
        reflectivity: Backscatter strength relative to plain sand.
        reserved: True where an object, its shadow or their clearance occupies the ground.
    """

    height_m: np.ndarray
    reflectivity: np.ndarray
    reserved: np.ndarray

    def compute_heights_with_body(self, body_m: np.ndarray, side: int, ping: int, column: int) -> np.ndarray:
        """Return the heights of the pings that a body spans, as if it were added. The seabed is not modified.

        Args:
            body_m: Height map of the body.
            side: 0 for port, 1 for starboard.
            ping: First ping of the body.
            column: First column of the body.
        """
        height_m = self.height_m[side, ping : ping + len(body_m)].copy()
        columns = slice(column, column + body_m.shape[1])
        height_m[:, columns] = add_rigid_body(height_m[:, columns], body_m)
        return height_m

    def add_body(self, body_m: np.ndarray, reflectivity: float, side: int, ping: int, column: int) -> None:
        """Add a body to `height_m` and `reflectivity` in place.

        Args:
            body_m: Height map of the body.
            reflectivity: Backscatter strength of the body relative to plain sand.
            side: 0 for port, 1 for starboard.
            ping: First ping of the body.
            column: First column of the body.
        """
        patch = np.s_[side, ping : ping + body_m.shape[0], column : column + body_m.shape[1]]
        self.height_m[patch] = add_rigid_body(self.height_m[patch], body_m)
        self.reflectivity[patch][body_m > 0] = reflectivity


def simulate_scene(rng: np.random.Generator, width: int = 512, height: int = 256, objects: int = 3) -> SimulatedScene:
    """Simulate a two-sided slant-range waterfall at `PIXEL_M` meters per pixel.

    Raises `InputError` if the size is below the minimum or the objects do not fit.

    Args:
        rng: Source of all randomness: the same state gives the same scene.
        width: Image width in pixels, at least `MIN_WIDTH`.
        height: Image height in pings, at least `MIN_HEIGHT`.
        objects: Exact number of objects.
    """
    if width < MIN_WIDTH or height < MIN_HEIGHT:
        raise InputError(f"width x height must be at least {MIN_WIDTH} x {MIN_HEIGHT} pixels, got {width} x {height}")
    if objects < 0:
        raise InputError(f"objects cannot be negative, got {objects}")
    column_count = (width + 1) // 2
    # Survey altitude is a fraction of the range, which also makes shadow size independent of `width`.
    mean_altitude_m = max(rng.uniform(0.14, 0.21) * column_count * PIXEL_M, 2.2)
    altitude_noise = _sample_along_track_noise(rng, height, 11.0) + 0.15 * _sample_along_track_noise(rng, height, 2.5)
    altitude_m = mean_altitude_m + min(0.03 * mean_altitude_m, 0.15) * altitude_noise
    labels = rng.integers(len(CLASSES), size=objects).tolist()
    for _ in range(_MAX_LAYOUT_ATTEMPTS):
        seabed = sample_seabed(rng, height, column_count)
        masks = _place_objects(rng, seabed, altitude_m, labels)
        if len(masks) == objects:
            add_rocks(rng, seabed, altitude_m)
            image = _render_image(rng, _render_intensity(rng, seabed, altitude_m)[:, :width])
            return SimulatedScene(image, labels, [mask[:, :width] for mask in masks])
    raise InputError(f"{objects} objects do not fit in a scene of {width} x {height} pixels")


def sample_seabed(rng: np.random.Generator, ping_count: int, column_count: int) -> Seabed:
    """Return sand with patches of ripples and coarser sediment, continuous across the nadir.

    Args:
        rng: Source of randomness.
        ping_count: Along-track size in pixels.
        column_count: Across-track size of one side in pixels.
    """
    shape = (ping_count, 2 * column_count)
    ripple_coverage = _sample_coverage(rng, shape, bias=rng.uniform(-2.5, 1.8))
    coarse_coverage = _sample_coverage(rng, shape, bias=rng.uniform(-1.8, 0.3))
    height_m = (
        rng.uniform(0.02, 0.07) * sample_smooth_noise(rng, shape, 7.0)
        + rng.uniform(0.002, 0.012) * sample_smooth_noise(rng, shape, 1.3)
        + rng.uniform(0.002, 0.007) * (1 + 1.5 * coarse_coverage) * sample_smooth_noise(rng, shape, 0.3)
        + ripple_coverage * sample_ripples(rng, shape)
    )
    reflectivity = np.exp(
        rng.uniform(0.05, 0.2) * sample_smooth_noise(rng, shape, 5.0)
        + rng.uniform(0.04, 0.15) * sample_smooth_noise(rng, shape, 0.8)
        + rng.uniform(0.1, 0.7) * coarse_coverage
    )
    return Seabed(
        _split_sides(height_m), _split_sides(reflectivity), np.zeros((2, ping_count, column_count), dtype=bool)
    )


def place_object(
    rng: np.random.Generator, seabed: Seabed, altitude_m: np.ndarray, body_m: np.ndarray
) -> np.ndarray | None:
    """Try to add an object at one random location.

    Returns its slant-range mask, of shape (2, pings, columns), or None if it does not fit there.

    Args:
        rng: Draws the location and the reflectivity.
        seabed: Modified in place if the object fits.
        altitude_m: Height of the sonar at each ping.
        body_m: Height map of the object.
    """
    _, ping_count, column_count = seabed.height_m.shape
    side, ping = int(rng.integers(2)), int(rng.integers(_CLEARANCE_PX, ping_count - len(body_m) - _CLEARANCE_PX + 1))
    # Nearer the nadir, rays are about as steep as a cone's flank and it casts almost no shadow.
    column = int(rng.integers(int(1.25 * altitude_m[ping] / PIXEL_M), column_count - body_m.shape[1]))
    rows, columns = slice(ping, ping + len(body_m)), slice(column, column + body_m.shape[1])
    body_mask = np.pad(body_m > 0, ((0, 0), (columns.start, column_count - columns.stop)))
    start_m, end_m = compute_object_extent_m(
        altitude_m[rows, None] - seabed.compute_heights_with_body(body_m, side, ping, column), body_mask
    )
    if end_m.max() > (column_count - _CLEARANCE_PX) * PIXEL_M:
        return None
    near = int(compute_ground_range(start_m, altitude_m[rows]).min() / PIXEL_M)
    far = int(compute_ground_range(end_m, altitude_m[rows]).max() / PIXEL_M)
    footprint = seabed.reserved[
        side, ping - _CLEARANCE_PX : rows.stop + _CLEARANCE_PX, max(near - _CLEARANCE_PX, 0) : far + _CLEARANCE_PX
    ]
    if footprint.any():
        return None
    footprint[:] = True
    seabed.add_body(body_m, rng.uniform(1.6, 3.2), side, ping, column)
    mask = np.zeros_like(seabed.reserved)
    mask[side, rows] = create_slant_range_mask(start_m, end_m, column_count)
    return mask


def add_rocks(rng: np.random.Generator, seabed: Seabed, altitude_m: np.ndarray) -> None:
    """Add clusters of rocks, except where a rock or its shadow would overlap reserved ground.

    Args:
        rng: Draws the rocks' density, locations and shapes.
        seabed: Modified in place.
        altitude_m: Height of the sonar at each ping.
    """
    _, ping_count, column_count = seabed.height_m.shape
    rocks_per_m2 = 0.25 * rng.random() ** 3
    rock_count = rng.poisson(rocks_per_m2 * seabed.height_m.size * PIXEL_M**2)
    density = _split_sides(np.exp(1.5 * sample_smooth_noise(rng, (ping_count, 2 * column_count), 6.0))).ravel()
    flat_indices = rng.choice(density.size, rock_count, p=density / density.sum())
    for side, ping, column in np.transpose(np.unravel_index(flat_indices, seabed.height_m.shape)):
        rock_m = sample_rock(rng, radius_m=min(0.1 + rng.exponential(0.09), 0.5))[
            : ping_count - ping, : column_count - column
        ]
        rows = slice(ping, ping + len(rock_m))
        if (reserved := seabed.reserved[side, rows]).any():
            altitudes_m = altitude_m[rows, None]
            affected = compute_insonified_mask(altitudes_m - seabed.height_m[side, rows])
            affected &= ~compute_insonified_mask(
                altitudes_m - seabed.compute_heights_with_body(rock_m, side, ping, column)
            )
            affected[:, max(column - _CLEARANCE_PX, 0) : column + rock_m.shape[1]] = True  # layover toward the nadir
            if (affected & reserved).any():
                continue
        seabed.add_body(rock_m, rng.uniform(0.7, 1.8), side, ping, column)


def _sample_coverage(rng: np.random.Generator, shape: tuple[int, int], bias: float) -> np.ndarray:
    """Coverage from 0 to 1, in irregular patches. A larger `bias` covers more area."""
    field = (
        sample_smooth_noise(rng, shape, 14.0)
        + 0.3 * sample_smooth_noise(rng, shape, 3.0)
        + 0.1 * sample_smooth_noise(rng, shape, 0.7)
    )
    return 0.5 + 0.5 * np.tanh(3 * (field + bias))


def _split_sides(field: np.ndarray) -> np.ndarray:
    port, starboard = np.split(field, 2, axis=1)
    return np.stack([port[:, ::-1], starboard]).astype(np.float64)


def _place_objects(
    rng: np.random.Generator, seabed: Seabed, altitude_m: np.ndarray, labels: list[int]
) -> list[np.ndarray]:
    """Add objects to `seabed` until one does not fit, and return the masks of those added."""
    masks = []
    for label in labels:
        attempts = (
            place_object(rng, seabed, altitude_m, _BODY_SAMPLERS[label](rng)) for _ in range(_MAX_POSE_ATTEMPTS)
        )
        mask = next((mask for mask in attempts if mask is not None), None)
        if mask is None:
            break
        masks.append(join_sides(*mask))
    return masks


def _render_intensity(rng: np.random.Generator, seabed: Seabed, altitude_m: np.ndarray) -> np.ndarray:
    """The expected intensity on both channels, as a two-sided waterfall."""
    _, ping_count, column_count = seabed.height_m.shape
    slant_m = compute_column_ranges_m(column_count)
    look_rad = np.arccos(np.minimum(altitude_m[:, None] / slant_m, 1))
    roll_rad = rng.uniform(0.005, 0.022) * _sample_along_track_noise(rng, ping_count, rng.uniform(1.2, 3.0))[:, None]
    transmit_pulse = 40 * np.exp(-((slant_m / 0.08) ** 2))
    first_return = rng.uniform(0.5, 2.0) * np.exp(-np.abs(slant_m - altitude_m[:, None]) / 0.15)
    sides = []
    for side, roll_sign in enumerate((-1, 1)):
        echo = compute_echo_intensity(seabed.height_m[side], seabed.reflectivity[side], altitude_m)
        sides.append(transmit_pulse + echo * (first_return + _sample_beam_gain(rng, look_rad, roll_sign * roll_rad)))
    return join_sides(*sides)


def _sample_beam_gain(rng: np.random.Generator, look_rad: np.ndarray, roll_rad: np.ndarray) -> np.ndarray:
    """The vertical beam pattern after time-varying gain: side lobes, a bright band, then a decaying main lobe."""
    angle_rad = (look_rad + roll_rad).astype(np.float32)
    from_band_rad = angle_rad - rng.uniform(0.62, 0.8)
    main_lobe = 0.5 + 0.5 * np.tanh(from_band_rad / 0.08 + 1.5)
    side_lobes = (1 - main_lobe) * (0.2 + rng.uniform(0.2, 0.9) * np.cos(from_band_rad * np.pi / 0.24) ** 2)
    band = rng.uniform(1.0, 3.5) * np.exp(-((from_band_rad / rng.uniform(0.07, 0.14)) ** 2))
    # The beam's upper edge is steep, so roll produces bands that are strongest at long range.
    fade = np.exp(-rng.uniform(0.8, 2.2) * np.maximum(angle_rad - 1.0, 0) - 7 * roll_rad * look_rad**2)
    return side_lobes + band + main_lobe * fade


def _render_image(rng: np.random.Generator, intensity: np.ndarray) -> np.ndarray:
    """Apply receiver noise, speckle and gain jitter, then compress the amplitude to uint8."""
    look_count = rng.uniform(1.8, 4.5)
    speckled = (intensity + rng.uniform(0.004, 0.025)) * rng.gamma(look_count, 1 / look_count, intensity.shape)
    ping_gain = np.exp(rng.normal(0, rng.uniform(0.01, 0.04), (len(intensity), 1)))
    brightness = np.tanh(rng.uniform(0.26, 0.38) * ping_gain * np.sqrt(speckled))
    blurred = cv2.GaussianBlur(brightness, (3, 3), sigmaX=0.35, sigmaY=0.5)
    return np.rint(255 * blurred).astype(np.uint8)


def _sample_along_track_noise(rng: np.random.Generator, ping_count: int, cell_m: float) -> np.ndarray:
    return sample_smooth_noise(rng, (ping_count, 1), cell_m)[:, 0].astype(np.float64)
