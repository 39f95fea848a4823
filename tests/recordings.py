"""Simulated XTF recordings of objects at known positions, packed at the specification's offsets without pyxtf."""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from pyproj import Geod, Transformer

from syn2real.sonar.geometry import PIXEL_M, compute_echo_intensity
from syn2real.sonar.shapes import create_cylinder, create_truncated_cone

WGS84_GEOD = Geod(ellps="WGS84")
ALTITUDE_M, RANGE_M = 5.0, 30.0


@dataclass(frozen=True)
class Target:
    """An object on the seabed.

    Attributes:
        along_m: Distance from the start of the line.
        starboard_m: Ground distance from the track, negative to port.
        height_m: Height above the seabed.
        is_cylinder: If true, a 2 m cylinder parallel to the track. Otherwise a truncated cone.
    """

    along_m: float
    starboard_m: float
    height_m: float
    is_cylinder: bool = False


TARGETS = (Target(8, 14, 0.5), Target(18, -21, 0.45), Target(27, -10, 0.6, True), Target(35, 22, 0.55, True))


@cache
def simulate_echoes(length_m, targets):
    """Return amplitudes of shape (side, ping, sample), with pings `PIXEL_M` apart."""
    heights = np.zeros((2, round(length_m / PIXEL_M), round(RANGE_M / PIXEL_M)))
    for target in targets:
        body_m = create_cylinder(2, 0.33, target.height_m, np.pi / 2, 0) if target.is_cylinder else None
        body_m = create_truncated_cone(0.7, 0.3, target.height_m, 0, 0) if body_m is None else body_m
        top, left = (
            round(center_m / PIXEL_M - size_px / 2)
            for center_m, size_px in zip((target.along_m, abs(target.starboard_m)), body_m.shape, strict=True)
        )
        heights[int(target.starboard_m > 0), top : top + body_m.shape[0], left : left + body_m.shape[1]] = body_m
    intensity = np.array([compute_echo_intensity(side, 1.0, np.full(len(side), ALTITUDE_M)) for side in heights]) + 0.01
    attenuation = np.exp(-np.arange(heights.shape[2]) / 120)  # as with no time-varying gain
    return np.sqrt(intensity * np.random.default_rng(0).gamma(3, 1 / 3, intensity.shape)) * attenuation


@dataclass
class SurveyLine:
    """A straight survey line, and the variant of XTF in which it is written.

    Attributes:
        length_m: Along-track length.
        targets: The objects on the seabed.
        start: Longitude and latitude of the sonar at the start.
        heading: In degrees from north.
        layback_m: Distance of the sonar behind the ship.
        is_layback_applied: Whether the sensor position already includes the layback.
        fix_interval: Pings per navigation update.
        ping_interval: Distance between pings, in multiples of `PIXEL_M`.
        oversampling: Samples per `PIXEL_M` of range.
        crs: If set, coordinates are written in meters in this system.
        has_fix: Whether positions are written.
        has_heading: Whether the heading is written.
        has_altitude: Whether the altitude is written.
        is_port_reversed: Whether port samples run from far range to nadir.
        dtype: Sample type: "u1", "<u2" or "<f4".
        is_weighted: Whether the traces' Weight field varies between pings.
        has_low_frequency: Whether to add a featureless pair of low-frequency channels.
        has_separate_side_packets: Whether each trace has its own packet.
    """

    length_m: float = 42
    targets: tuple = TARGETS
    start: tuple = (-68.8, 48.4)
    heading: float = 30
    layback_m: float = 0
    is_layback_applied: bool = False
    fix_interval: int = 1
    ping_interval: int = 1
    oversampling: int = 1
    crs: str | None = None
    has_fix: bool = True
    has_heading: bool = True
    has_altitude: bool = True
    is_port_reversed: bool = True
    dtype: str = "<u2"
    is_weighted: bool = False
    has_low_frequency: bool = False
    has_separate_side_packets: bool = False

    def compute_position(self, along_m, starboard_m=0):
        """Return the longitude and latitude of a point relative to the line."""
        x, y, back_azimuth = WGS84_GEOD.fwd(*self.start, self.heading, along_m)
        return WGS84_GEOD.fwd(x, y, back_azimuth + 270, starboard_m)[:2]

    def compute_position_error_m(self, target, latitude, longitude):
        """Return the distance from a reported position to `target`."""
        return WGS84_GEOD.inv(
            *self.compute_position(target.along_m, target.starboard_m), float(longitude), float(latitude)
        )[2]

    def write(self, path, repeats=1):
        """Write the recording to `path`, with its echoes repeated `repeats` times along the track. Returns the path."""
        amplitudes, sample_bytes = simulate_echoes(self.length_m, self.targets), np.dtype(self.dtype).itemsize
        channels = [(1, 900), (2, 900), *[(1, 400), (2, 400)] * self.has_low_frequency]
        header = bytearray(1024)
        header[0] = 0x7B
        struct.pack_into("<HH", header, 164, 0 if self.crs else 3, len(channels))
        for channel_index, (side, kilohertz) in enumerate(channels):
            struct.pack_into(
                "<BBHHH", header, offset := 256 + 128 * channel_index, side, channel_index, 1, 1, sample_bytes
            )
            struct.pack_into("<f", header, offset + 32, kilohertz)
            header[offset + 74] = 5 if self.dtype == "<f4" else 0
        ping_count = amplitudes.shape[1]
        with Path(path).open("wb") as file:
            file.write(header)
            for ping_index, row in enumerate(range(0, ping_count * repeats, self.ping_interval)):
                traces = [
                    self._pack_trace(channel, amplitudes[channel % 2, row % ping_count], ping_index)
                    for channel in range(len(channels))
                ]
                for packet_traces in [[trace] for trace in traces] if self.has_separate_side_packets else [traces]:
                    file.write(self._pack_ping(ping_index, packet_traces))
                if ping_index % 50 == 0:  # an attitude packet
                    file.write(struct.pack("<HB7xI50x", 0xFACE, 3, 64))
        return Path(path)

    def _pack_trace(self, channel, amplitudes, ping_index):
        weight = ping_index % 4 * self.is_weighted
        values = (
            (amplitudes * (channel < 2) + (channel >= 2)) * {"u1": 90, "<u2": 2000, "<f4": 1e-3}[self.dtype] * 2**weight
        )
        values = values.repeat(self.oversampling)[:: -1 if channel % 2 == 0 and self.is_port_reversed else 1]
        header = bytearray(64)
        struct.pack_into("<HHf", header, 0, channel, 0, RANGE_M)
        struct.pack_into("<I", header, 42, len(values))
        struct.pack_into("<h", header, 58, weight)
        return bytes(header) + values.clip(max=255 if self.dtype == "u1" else 65535).astype(self.dtype).tobytes()

    def _pack_ping(self, ping_index, traces):
        header, body = bytearray(256), b"".join(traces)
        body += bytes(-len(body) % 64)
        struct.pack_into("<HBBH4xI", header, 0, 0xFACE, 0, 0, len(traces), 256 + len(body))
        minutes, hundredths = divmod(5 * ping_index * self.ping_interval, 6000)  # at 2 m/s
        struct.pack_into("<HBBBBBB", header, 14, 2024, 5, 1, *divmod(minutes, 60), *divmod(hundredths, 100))
        along_m = ((ping_index - ping_index % self.fix_interval) * self.ping_interval + 0.5) * PIXEL_M
        ship, towfish = self.compute_position(along_m + self.layback_m), self.compute_position(along_m)
        if self.crs:
            ship = towfish = _create_transformer(self.crs).transform(*towfish)
        if self.has_fix and ping_index:  # as in real files, the first ping has none
            struct.pack_into("<dd", header, 128, *ship[::-1])
            struct.pack_into("<dd", header, 160, *(towfish if self.is_layback_applied else ship)[::-1])
        struct.pack_into("<f", header, 152, 3.888)
        struct.pack_into("<f", header, 184, self.layback_m)
        struct.pack_into("<f", header, 196, ALTITUDE_M * self.has_altitude)
        struct.pack_into("<f", header, 212, self.heading * self.has_heading)
        return bytes(header) + body


@cache
def _create_transformer(crs):
    return Transformer.from_crs("EPSG:4326", crs, always_xy=True)
