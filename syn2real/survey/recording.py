"""Resampling of a recording to waterfall frames with square pixels: slant range by along-track distance."""

import math
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from syn2real.errors import InputError
from syn2real.sonar.geometry import compute_ground_range, join_sides
from syn2real.sonar.measurement import measure_abeam
from syn2real.sonar.processing import find_first_return, normalize_gain
from syn2real.structures.boxes import Box, get_box_center, to_pixel_window
from syn2real.structures.scenes import ContactMeasurement
from syn2real.survey.frames import OVERLAP_PX, Frame, Survey, compute_frame_spans
from syn2real.survey.navigation import Track
from syn2real.survey.samples import PROFILE_BINS, detect_mirrored_sides
from syn2real.survey.xtf import SIDE_NAMES, Recording

MAX_COLUMNS = 10_000  # per side


def open_recording(path: Path, pixel_m: float, scale: float | None, crs: str | None) -> Survey:
    """Index an XTF recording and divide it into lazily read frames.

    Args:
        path: XTF file.
        pixel_m: Side of a frame's pixel.
        scale: If set, overrides `pixel_m`: frame pixels per recorded sample.
        crs: Coordinate system of the navigation, if it is in meters.
    """
    recording = Recording(path)
    swath = Swath(recording, Track(recording.pings, recording.fixes, recording.in_degrees, crs), pixel_m, scale)
    warnings = swath.track.warnings + recording.warnings
    warnings += [
        f"its {name} samples are in the opposite order to the XTF specification's, and are read as such"
        for name, is_mirrored in zip(SIDE_NAMES, swath.is_mirrored, strict=True)
        if is_mirrored
    ]
    frames = [partial(swath.read_frame, *span) for span in compute_frame_spans(math.ceil(swath.ping_rows[-1] + 0.5))]
    return Survey(
        frames,
        [f"{path}: {warning}" for warning in warnings],
        f"{path}: {'; '.join(recording.errors)}" if recording.errors else None,
        swath.track.has_positions,
    )


class Swath:
    """Maps a recording's pings and samples to the rows and columns of a waterfall.

    Args:
        recording: Source of the samples.
        track: Navigation of the same recording, which sets the row of each ping.
        pixel_m: Side of a frame's pixel.
        scale: If set, overrides `pixel_m`: frame pixels per recorded sample.
    """

    def __init__(self, recording: Recording, track: Track, pixel_m: float, scale: float | None) -> None:
        self.recording, self.track = recording, track
        traces = [side_traces for side_traces in recording.traces if side_traces is not None]
        self.range_m = np.max([side_traces["range_m"] for side_traces in traces], axis=0)
        self.sample_counts = traces[0]["count"]
        self.pixel_m = float(np.median(self.range_m / self.sample_counts)) / scale if scale else pixel_m
        if (max_range_m := self.range_m.max()) > MAX_COLUMNS * self.pixel_m:
            limit = f"{MAX_COLUMNS:,} pixels of {self.pixel_m:.3f} m"
            raise InputError(f"{recording.path}: its range of {max_range_m:.0f} m is over the limit of {limit}")
        steps = np.ones(len(self.sample_counts)) if track.step_m is None else track.step_m.clip(min=1e-4) / self.pixel_m
        self.ping_rows = np.cumsum(steps) - steps / 2  # waterfall row of each ping's center
        self.is_mirrored = [False, False]  # the detection reads pings in the specification's order
        self.is_mirrored = self._detect_mirrored_sides()

    def read_frame(self, top: int, bottom: int, core_top: int, core_bottom: int) -> Frame | None:
        """Read a range of waterfall rows as a gain-normalized frame. Returns None if all its samples are 0.

        Args:
            top: First row, including the overlap.
            bottom: End row (exclusive), including the overlap.
            core_top: First row, excluding the overlap.
            core_bottom: End row (exclusive), excluding the overlap.
        """
        first_ping, last_ping = map(int, np.searchsorted(self.ping_rows, [top, bottom]))
        pings = range(max(0, first_ping - 1), min(len(self.ping_rows), last_ping + 1))
        range_m = self.range_m[pings]
        column_count = max(1, round(range_m.max() / self.pixel_m))
        with self.recording.path.open("rb") as file:
            echoes = [self._resample_side(file, side, pings, top, bottom, column_count) for side in (0, 1)]
        if not any(echo.any() for echo in echoes):
            return None
        row_centers = np.arange(top, bottom) + 0.5
        altitude_m = self._estimate_altitude_m(pings, row_centers, echoes)
        first_return_columns = altitude_m / self.pixel_m * (not self.recording.is_ground_range)
        sides = [normalize_gain(echo, first_return_columns) for echo in echoes]
        ground_m = compute_ground_range(
            np.interp(row_centers, self.ping_rows[pings], range_m), np.nan_to_num(first_return_columns) * self.pixel_m
        )
        area_m2 = ground_m[core_top - top : core_bottom - top].sum() * self.pixel_m * sum(echo.any() for echo in echoes)
        return Frame(
            join_sides(*sides),
            f"ping {first_ping:07}",
            scale=1,
            is_waterfall=True,
            area_m2=None if self.track.step_m is None else float(area_m2),
            is_in_core=lambda box: (
                core_top - OVERLAP_PX / 4 <= top + get_box_center(box)[1] < core_bottom + OVERLAP_PX / 4
            ),
            to_file_box=partial(self._to_file_box, top, column_count),
            measure_contact=partial(self._measure_contact, top, sides, altitude_m),
        )

    def _resample_side(
        self, file: BinaryIO, side: int, pings: range, top: int, bottom: int, column_count: int
    ) -> np.ndarray:
        """Average the pings that fall in the same row, and interpolate the rows between pings."""
        sums, ping_counts = np.zeros((bottom - top + 2, column_count), np.float32), np.zeros(bottom - top + 2)
        position_sums = np.zeros(len(ping_counts))
        for ping in pings:
            echo = self._resample_ping(file, side, ping, column_count, self.pixel_m)
            if np.nansum(echo):  # skip dropped pings, which would be detected as shadow
                row = min(max(0, math.floor(self.ping_rows[ping]) - top + 1), len(ping_counts) - 1)
                sums[row] += echo
                ping_counts[row] += 1
                position_sums[row] += self.ping_rows[ping]
        if not (filled_rows := np.flatnonzero(ping_counts)).size:
            return sums[1:-1]
        means = sums[filled_rows] / ping_counts[filled_rows, None].astype(np.float32)
        index = np.interp(
            np.arange(top, bottom) + 0.5,
            position_sums[filled_rows] / ping_counts[filled_rows],
            np.arange(len(filled_rows)),
        )
        fraction = (index % 1).astype(np.float32)[:, None]
        return means[np.floor(index).astype(int)] * (1 - fraction) + means[np.ceil(index).astype(int)] * fraction

    def _resample_ping(self, file: BinaryIO, side: int, ping: int, column_count: int, pixel_m: float) -> np.ndarray:
        """Average the samples in each column, outward from the nadir. Columns beyond the ping's range are NaN."""
        samples, range_m = self.recording.read_samples(file, side, ping)
        # The specification stores port from far range to nadir, and starboard from nadir to far range.
        samples = samples[::-1] if (side == 0) != self.is_mirrored[side] else samples
        edges = np.minimum(np.arange(column_count + 1) * (pixel_m / range_m * len(samples)), len(samples))
        edge_indices = np.minimum(edges.astype(int), len(samples) - 1)
        cumulative_sums = np.cumsum(samples)[edge_indices] - samples[edge_indices] * (edge_indices + 1 - edges)
        widths = np.diff(edges)
        return np.diff(cumulative_sums).clip(min=0) / np.where(widths > 1e-6, widths, np.nan)

    def _detect_mirrored_sides(self) -> list[bool]:
        pings = np.linspace(0, len(self.ping_rows) - 1, 64).astype(int)
        with self.recording.path.open("rb") as file:
            echoes = [
                [
                    self._resample_ping(file, side, ping, PROFILE_BINS, self.range_m[ping] / PROFILE_BINS)
                    for ping in pings
                ]
                for side in (0, 1)
            ]
        altitude_fractions = self.recording.pings["altitude"][pings] / self.range_m[pings]
        return detect_mirrored_sides(np.nan_to_num(echoes), altitude_fractions, self.recording.is_ground_range)

    def _estimate_altitude_m(self, pings: range, row_centers: np.ndarray, echoes: list[np.ndarray]) -> np.ndarray:
        """Altitude per row: the recorded value, else the range of the first seabed return, else NaN."""
        recorded_m = self.recording.pings["altitude"][pings]
        altitude_m = np.interp(
            row_centers, self.ping_rows[pings], np.where((recorded_m > 0) & (recorded_m < 1e4), recorded_m, np.nan)
        )
        if np.isnan(altitude_m).any() and not self.recording.is_ground_range:
            return np.where(np.isnan(altitude_m), find_first_return(echoes[0] + echoes[1]) * self.pixel_m, altitude_m)
        return altitude_m

    def _row_to_ping(self, row: float) -> float:
        next_ping = int(np.searchsorted(self.ping_rows, row))
        neighbors = np.arange(max(0, next_ping - 1), min(len(self.ping_rows), next_ping + 1))
        return float(np.interp(row, self.ping_rows[neighbors], neighbors))

    def _to_file_box(self, top: int, column_count: int, box: Box) -> Box:
        """Convert a frame's box to file coordinates: x in samples from the far end of port, y in pings."""
        first_ping, last_ping = (self._row_to_ping(top + row) + 0.5 for row in box[1::2])
        ping = int((first_ping + last_ping) / 2)
        sample_count = self.sample_counts[ping]
        left, right = (sample_count * (1 + (x - column_count) * self.pixel_m / self.range_m[ping]) for x in box[::2])
        return max(0.0, left), first_ping, min(2 * sample_count, right), last_ping

    def _measure_contact(
        self, top: int, sides: list[np.ndarray], altitudes_m: np.ndarray, box: Box
    ) -> ContactMeasurement:
        (x, y), (row_count, column_count) = get_box_center(box), sides[0].shape
        is_slant_range, altitude_m = not self.recording.is_ground_range, altitudes_m[min(int(y), row_count - 1)]
        if not self.track.has_fix[round(self._row_to_ping(top + y))] or (is_slant_range and np.isnan(altitude_m)):
            return ContactMeasurement()
        is_starboard = bool(x >= column_count)
        near, far = sorted((edge - column_count) * (1 if is_starboard else -1) for edge in box[::2])
        window = to_pixel_window((near, box[1], far, box[3]), (column_count, row_count))
        measurement = measure_abeam(
            sides[is_starboard], window, self.pixel_m, float(np.nan_to_num(altitude_m)), is_slant_range
        )
        position = self.track.compute_position(
            self._row_to_ping(top + measurement.row), measurement.across_m * (1 if is_starboard else -1)
        )
        latitude, longitude = position or (None, None)
        return ContactMeasurement(latitude, longitude, measurement.length_m, measurement.width_m, measurement.height_m)
