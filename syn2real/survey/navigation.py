"""The sonar's position and heading at each ping, and the distance between pings."""

import numpy as np
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import CRSError
from scipy.interpolate import make_interp_spline
from scipy.ndimage import median_filter

from syn2real.errors import InputError

WGS84_GEOD = Geod(ellps="WGS84")
KNOT_M_PER_S = 0.5144
MAX_STEP_M = 3.0  # between pings; a larger step is a navigation discontinuity
MAX_FIX_AGE_S = 5.0  # a ping that is further from every navigation packet has no position
MAX_CLOCK_OFFSET_S = 3.0  # a larger offset between pings and navigation packets is not latency
DELTA_UNITS_PER_M = 3  # of FishPositionDeltaX and FishPositionDeltaY
DAY_S = 86400


def create_wgs84_transformer(crs: object) -> Transformer:
    """Return a transformer from (x, y) to (longitude, latitude).

    Args:
        crs: Source coordinate system in any form that pyproj accepts, such as "EPSG:32619". Raises `InputError`
            otherwise.
    """
    try:
        return Transformer.from_crs(CRS.from_user_input(crs), "EPSG:4326", always_xy=True)
    except CRSError:
        raise InputError(f"--crs: {crs} is not a coordinate system, such as EPSG:32619") from None


class Track:
    """Smoothed navigation of one recording.

    `has_fix` marks the pings that have a valid fix; the others have no position. `step_m` is the along-track distance
    of each ping, or None if unknown. `warnings` names any missing navigation data.

    Args:
        pings: Structured array of `xtf.PING_DTYPE`, one row per ping.
        fixes: Structured array of `xtf.FIX_DTYPE`, which is used if most pings have no position of their own.
        in_degrees: Whether the file's header declares coordinates in degrees. Checked against the values.
        crs: Coordinate system of coordinates in meters, if known.
    """

    def __init__(self, pings: np.ndarray, fixes: np.ndarray, in_degrees: bool, crs: str | None) -> None:
        self.warnings: list[str] = []
        self.step_m: np.ndarray | None = None
        pings = _fill_positions(pings, fixes)
        has_sensor_fix, has_ship_fix = (
            _is_valid_fix(pings[x], pings[y]) for x, y in (("x", "y"), ("ship_x", "ship_y"))
        )
        x, y = (
            np.where(has_sensor_fix, pings[axis], np.where(has_ship_fix, pings[f"ship_{axis}"], 0)) for axis in "xy"
        )
        self.has_fix = has_sensor_fix | has_ship_fix
        self.in_degrees = _are_in_degrees(x[self.has_fix], y[self.has_fix], in_degrees)
        if self.in_degrees:
            self.has_fix &= (np.abs(x) <= 360) & (np.abs(y) <= 90)
        _, separation_m = self._compute_bearing_and_distance(x, y, pings["ship_x"], pings["ship_y"])
        separation_m = np.where(has_sensor_fix & has_ship_fix, separation_m, 0)
        if crs and not self.in_degrees:
            (x, y), self.in_degrees = create_wgs84_transformer(crs).transform(x, y), True
            self.has_fix &= np.isfinite(x + y)
        fix_indices = np.flatnonzero(self.has_fix)
        # Fixes update more slowly than pings, so a fix is accurate only for the first ping that carries it.
        update_indices = (
            fix_indices[np.r_[True, (np.diff(x[fix_indices]) != 0) | (np.diff(y[fix_indices]) != 0)]]
            if fix_indices.size
            else fix_indices
        )
        if len(update_indices) < 2:
            self.has_fix[:] = False
            self._estimate_step_from_speed(pings)
            return
        x = np.unwrap(x[update_indices], period=360) if self.in_degrees else x[update_indices]
        x, y = (median_filter(values, 5, mode="nearest") for values in (x, y[update_indices]))  # removes outliers
        self._interpolate_fixes(update_indices, x, y, pings["heading"])
        self.starboard_offset_m, self.forward_offset_m = self._compute_towfish_offsets(pings, separation_m)
        if not self.in_degrees:
            self.warnings.append("its navigation is in metres, so positions need --crs")

    @property
    def has_positions(self) -> bool:
        """Whether any ping has a latitude and longitude."""
        return bool(self.in_degrees and self.has_fix.any())

    def compute_position(self, ping: float, starboard_m: float) -> tuple[float, float] | None:
        """Return the latitude and longitude of a point abeam of the sonar, or None if the ping has no position.

        Args:
            ping: Ping index, which may be fractional.
            starboard_m: Ground distance from the track, negative to port.
        """
        nearest_ping = round(ping)
        if not (self.in_degrees and self.has_fix[nearest_ping]):
            return None
        neighbors = np.arange(max(0, nearest_ping - 1), min(len(self.x), nearest_ping + 2))
        x, y = (np.interp(ping, neighbors, values[neighbors]) for values in (self.x, self.y))
        starboard_m, forward_m = (
            starboard_m + self.starboard_offset_m[nearest_ping],
            self.forward_offset_m[nearest_ping],
        )
        bearing = self.heading[nearest_ping] + np.degrees(np.arctan2(starboard_m, forward_m))
        longitude, latitude, _ = WGS84_GEOD.fwd(x, y, bearing, np.hypot(starboard_m, forward_m))
        return (latitude, longitude) if np.isfinite(latitude + longitude) else None

    def _compute_towfish_offsets(self, pings: np.ndarray, separation_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sonar's offset from the logged position, to starboard and forward along its heading."""
        layback_m = np.nan_to_num(pings["layback"], posinf=0, neginf=0)
        deltas_m = (pings["delta_y"] + 1j * pings["delta_x"]) / DELTA_UNITS_PER_M
        cable_m = pings["cable_out"] + pings["cable_out_hundredths"] / 100
        # Offsets are complex numbers, forward + i * starboard, whose argument is a relative bearing.
        if layback_m.any() or not (deltas_m.any() or cable_m.any()):
            offsets_m, warning = -layback_m + 0j, None
        elif deltas_m.any():
            offsets_m, warning = self._rotate_deltas(deltas_m, np.nan_to_num(pings["ship_heading"], posinf=0, neginf=0))
        else:
            depth_m = np.nan_to_num(pings["depth"]).clip(0, cable_m)
            offsets_m = -np.sqrt(cable_m**2 - depth_m**2) + 0j
            warning = (
                f"it has no layback, so {-np.median(offsets_m.real[cable_m > 0]):.0f} m is estimated from CableOut "
                "and SensorDepth, assuming a straight cable"
            )
        # The specification applies the offset to the sensor position, but some writers have already applied it.
        offsets_m[separation_m > np.abs(offsets_m) / 2] = 0
        if warning and offsets_m[self.has_fix].any():
            self.warnings.append(warning)
        return offsets_m.imag, offsets_m.real

    def _rotate_deltas(self, deltas_m: np.ndarray, ship_heading: np.ndarray) -> tuple[np.ndarray, str]:
        """The specification omits the deltas' axes. Its other offsets use the ship's, but some trackers use north."""
        indices = np.flatnonzero(deltas_m)  # a ping between two acoustic fixes may have none
        deltas_m = np.interp(np.arange(len(deltas_m)), indices, deltas_m[indices])
        ship_heading = ship_heading if ship_heading.any() else self.heading
        ship_relative, north_relative = (
            deltas_m * np.exp(1j * np.radians(y_bearing - self.heading)) for y_bearing in (ship_heading, 0)
        )
        ship_angle, north_angle = (  # from dead astern
            np.median(np.abs(np.angle(-offsets_m, deg=True))) for offsets_m in (ship_relative, north_relative)
        )
        is_north_relative = north_angle < min(30, ship_angle - 20)
        axes = "east and north" if is_north_relative else "starboard and forward"
        warning = f"it has no layback, so FishPositionDeltaX and FishPositionDeltaY are used, as offsets to {axes}"
        return north_relative if is_north_relative else ship_relative, warning

    def _interpolate_fixes(self, update_indices: np.ndarray, x: np.ndarray, y: np.ndarray, heading: np.ndarray) -> None:
        ping_indices, update_interval = np.arange(len(self.has_fix)), int(np.median(np.diff(update_indices)))
        self.has_fix[update_indices[-1] + 2 * update_interval :] = False  # the fixes stopped updating
        extended_indices = np.r_[update_indices, update_indices[-1] + 2 * (update_indices[-1] - update_indices[-2])]
        self.x, self.y = (
            np.interp(ping_indices, extended_indices, np.r_[values, 3 * values[-1] - 2 * values[-2]])
            for values in (x, y)
        )
        # Use a long baseline, since the jitter of single fixes would inflate the distance.
        radius = min(max(20, 3 * update_interval), 500)
        behind, ahead = (
            (ping_indices.clip(update_indices[0], update_indices[-1]) + direction * radius).clip(
                update_indices[0], update_indices[-1]
            )
            for direction in (-1, 1)
        )
        course, baseline_m = self._compute_bearing_and_distance(
            self.x[behind], self.y[behind], self.x[ahead], self.y[ahead]
        )
        step_m = np.nan_to_num(baseline_m / (ahead - behind))
        self.step_m = median_filter(step_m, 4 * radius + 1, mode="mirror").clip(max=MAX_STEP_M)
        heading = np.nan_to_num(heading, posinf=0, neginf=0)
        if not heading[self.has_fix].any():
            heading = course
            self.warnings.append("it has no heading, so the course over ground is used instead")
        east, north = (median_filter(function(np.radians(heading)), 5, mode="nearest") for function in (np.sin, np.cos))
        self.heading = np.degrees(np.arctan2(east, north))

    def _estimate_step_from_speed(self, pings: np.ndarray) -> None:
        interval_s = np.mean(np.diff(pings["seconds"]) % DAY_S) if len(pings) > 1 else 0
        step_m = np.median(pings["knots"]) * KNOT_M_PER_S * interval_s
        if 0 < step_m <= MAX_STEP_M:
            self.step_m = np.full(len(pings), step_m)
            self.warnings.append("it has no navigation, so its contacts have no position or size")
        else:
            self.warnings.append("it has no navigation or speed, so pings are assumed to be one pixel apart")

    def _compute_bearing_and_distance(
        self, x0: np.ndarray, y0: np.ndarray, x1: np.ndarray, y1: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return bearings in degrees and distances in meters."""
        if self.in_degrees:
            return WGS84_GEOD.inv(x0, y0, x1, y1)[::2]
        with np.errstate(all="ignore"):
            return np.degrees(np.arctan2(x1 - x0, y1 - y0)), np.hypot(x1 - x0, y1 - y0)


def _fill_positions(pings: np.ndarray, fixes: np.ndarray) -> np.ndarray:
    """Return the pings, with the ship's position interpolated from navigation packets if most have none."""
    fixes = fixes[_is_valid_fix(fixes["x"], fixes["y"])]
    has_fix = _is_valid_fix(pings["x"], pings["y"]) | _is_valid_fix(pings["ship_x"], pings["ship_y"])
    if len(fixes) < 2 or has_fix.mean() > 0.5:
        return pings
    ping_times, fix_times = (np.unwrap(rows["seconds"], period=DAY_S) for rows in (pings, fixes))
    next_pings, max_age = fixes["ping"].astype(int), MAX_FIX_AGE_S
    if not (np.ptp(ping_times) and np.ptp(fix_times)):  # without timestamps, only the order of the packets is known
        ping_times, fix_times = np.arange(len(pings), dtype=float), next_pings.astype(float)
        max_age = 2 * max(1, float(np.median(np.diff(fix_times))))
    elif np.ptp(next_pings) > len(pings) / 2:  # interleaved with the pings, which reveals a different clock
        clock_offset = np.median(fix_times - ping_times[next_pings])
        fix_times -= clock_offset * (abs(clock_offset) > MAX_CLOCK_OFFSET_S)
    fix_times, indices = np.unique(fix_times, return_index=True)
    if len(indices) < 2:
        return pings
    first, end = (np.searchsorted(fix_times, ping_times + age) for age in (-max_age, max_age))
    pings, x = pings.copy(), fixes["x"][indices]
    x = np.unwrap(x, period=360) if np.abs(x).max() <= 360 else x
    for name, values in (("ship_x", x), ("ship_y", fixes["y"][indices])):
        pings[name] = np.where(first < end, make_interp_spline(fix_times, values, k=1)(ping_times), 0)
    return pings


def _is_valid_fix(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (np.abs(x) < 1e8) & (np.abs(y) < 1e8) & ((x != 0) | (y != 0))


def _are_in_degrees(x: np.ndarray, y: np.ndarray, declared_in_degrees: bool) -> bool:
    """Header units are unreliable. Assumes that no latitude exceeds 90 and no survey line is shorter than 1 m."""
    if not x.size or np.median(np.abs(y)) > 90:
        return False
    return declared_in_degrees or bool(np.ptp(x) + np.ptp(y) < 1)
