"""XTF as different writers produce it: sample order, channel numbers, sample types and navigation."""

import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import ALTITUDE_M, RANGE_M, SurveyLine, Target, simulate_echoes
from scipy.ndimage import gaussian_filter
from stub_detector import predict_files

from syn2real.survey.navigation import Track
from syn2real.survey.samples import PROFILE_BINS, detect_mirrored_sides, detect_signed_samples
from syn2real.survey.xtf import Recording

PORT, STARBOARD = 1, 2
TARGETS = (Target(4, -10, 0.5), Target(8, 21, 0.55))


@dataclass
class VariantLine(SurveyLine):
    """A short line whose packets are laid out freely.

    Attributes:
        channels: Each CHANINFO's side and frequency. A channel of 400 kHz is featureless.
        packets: The CHANINFO indices in each of a ping's packets.
        numbers: The ChannelNumber of each CHANINFO index.
        frequency_field: Where frequencies are written: "header" or "trace".
        encode: Converts amplitudes of about 1 to samples of `dtype`.
        ping_fields: Offset -> struct format and value, written over each ping's header.
        navigation_type: If set, positions are only in packets of this type, at 2 Hz.
        clock_offset_s: Added to the times of those packets.
    """

    length_m: float = 12
    targets: tuple = TARGETS
    channels: tuple = ((PORT, 900), (STARBOARD, 900))
    packets: tuple = ((0, 1),)
    numbers: tuple = (0, 1, 2, 3)
    frequency_field: str = "header"
    encode: object = lambda amplitudes: 2000 * amplitudes
    ping_fields: dict = field(default_factory=dict)
    navigation_type: int | None = None
    clock_offset_s: int = 0

    def write(self, path="a.xtf"):
        content = bytearray(1024)
        content[0] = 0x7B
        struct.pack_into("<HH", content, 164, 3, len(self.channels))
        for index, (side, kilohertz) in enumerate(self.channels):
            struct.pack_into("<BBHHH", content, offset := 256 + 128 * index, side, index, 1, 0, int(self.dtype[-1]))
            struct.pack_into("<f", content, offset + 32, kilohertz * (self.frequency_field == "header"))
            content[offset + 74] = 5 * ("f" in self.dtype)
        for ping_index in range(round(10 * self.length_m)):
            if self.navigation_type and ping_index % 10 == 3:
                content += self._pack_fix(ping_index)
            for indices in self.packets:
                packet = bytearray(self._pack_ping(ping_index, [self._pack_channel(i, ping_index) for i in indices]))
                for offset, (layout, value) in self.ping_fields.items():
                    struct.pack_into(layout, packet, offset, value)
                content += packet
        Path(path).write_bytes(content)
        return Path(path)

    def _pack_channel(self, index, ping_index):
        side, kilohertz = self.channels[index]
        amplitudes = simulate_echoes(self.length_m, self.targets)[side - 1, ping_index]
        values = self.encode(amplitudes if kilohertz > 400 else np.ones_like(amplitudes))
        header = bytearray(64)
        struct.pack_into("<HHf", header, 0, self.numbers[index], 0, RANGE_M)
        struct.pack_into("<H", header, 26, kilohertz * (self.frequency_field == "trace"))
        struct.pack_into("<I", header, 42, len(values))
        return header + values[:: -1 if side == PORT and self.is_port_reversed else 1].astype(self.dtype).tobytes()

    def _pack_fix(self, ping_index):
        minutes, hundredths = divmod((5 * ping_index + 100 * self.clock_offset_s) % 8_640_000, 6000)
        time = 2024, 5, 1, *divmod(minutes, 60), hundredths // 100
        position = self.compute_position((ping_index + 0.5) / 10)[::-1]
        start = struct.pack("<HB7xIH5B", 0xFACE, self.navigation_type, 64, *time)
        if self.navigation_type == 42:
            return start + struct.pack("<I8xdd15x", hundredths % 100 * 10_000, *position)
        return start + struct.pack("<Hdd25x", hundredths % 100 * 100, *position)


def add_transmit_pulse(amplitudes):
    return 2000 * np.r_[10, 10, 10, amplitudes[3:]]


def assert_targets_are_located(line, targets=TARGETS):
    """Return the warnings."""
    contacts, predictor = predict_files(line.write())
    assert predictor.failures == []
    for target, contact in zip(targets, sorted(contacts, key=lambda contact: contact.instance.box[1]), strict=True):
        assert line.compute_position_error_m(target, contact.measurement.latitude, contact.measurement.longitude) < 1
    return "\n".join(predictor.reader.warnings)


@pytest.mark.parametrize("has_altitude", [True, False])
@pytest.mark.parametrize("is_port_reversed", [True, False])
@pytest.mark.parametrize("side_count", [1, 2])
def test_port_order_follows_the_water_column(side_count, is_port_reversed, has_altitude):
    layout = {"channels": ((PORT, 900),), "packets": ((0,),)} if side_count == 1 else {}
    line = VariantLine(
        is_port_reversed=is_port_reversed, has_altitude=has_altitude, encode=add_transmit_pulse, **layout
    )
    warnings = assert_targets_are_located(line, TARGETS[:side_count])
    assert ("opposite order" in warnings) != is_port_reversed
    assert ("no starboard channel" in warnings) == (side_count == 1)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    patch_bins=st.integers(2, 60),
    is_ground_range=st.booleans(),
    has_starboard=st.booleans(),
)
def test_seabed_texture_never_overrides_the_specification(seed, patch_bins, is_ground_range, has_starboard):
    rng = np.random.default_rng(seed)
    patches = gaussian_filter(rng.normal(size=(2, 64, PROFILE_BINS)), (0, patch_bins, patch_bins))
    echoes = np.exp(0.25 * patches / patches.std()) * rng.rayleigh(size=patches.shape)
    echoes[:, :, : 0 if is_ground_range else 40] *= 0.1
    echoes[:, :, rng.integers(200, 300) :] = 0  # padding
    echoes[1] *= has_starboard
    assert detect_mirrored_sides(echoes, np.zeros(64), is_ground_range) == [False, False]


@pytest.mark.parametrize("has_starboard", [True, False])
def test_decay_with_range_overrides_the_specification_in_ground_range(has_starboard):
    echoes = np.random.default_rng(0).rayleigh(size=(2, 64, PROFILE_BINS)) * np.geomspace(8, 1, PROFILE_BINS)
    echoes = np.array([echoes[0, :, ::-1], echoes[1] * has_starboard])
    assert detect_mirrored_sides(echoes, np.full(64, ALTITUDE_M / RANGE_M), True) == [True, False]


@pytest.mark.parametrize("has_altitude", [True, False])
@pytest.mark.parametrize("is_mirrored", [True, False])
def test_order_of_real_port_channel_is_found_without_starboard(real_data, is_mirrored, has_altitude):
    recording, pings = Recording(real_data / "xtf/scotsman-iver2.xtf"), np.arange(1, 461, 7)
    with recording.path.open("rb") as file:
        port = np.array([recording.read_samples(file, 0, ping)[0].reshape(PROFILE_BINS, -1).mean(1) for ping in pings])
    echoes = np.array([port[:, :: 1 if is_mirrored else -1], 0 * port])
    altitude_fractions = recording.pings["altitude"][pings] / 30 * has_altitude
    assert detect_mirrored_sides(echoes, altitude_fractions, False) == [is_mirrored, False]


DUAL_FREQUENCY = ((PORT, 900), (STARBOARD, 900), (PORT, 400), (STARBOARD, 400))


@pytest.mark.parametrize(
    "options",
    [
        {"numbers": (1, 2)},
        {"numbers": (2, 3)},
        {"numbers": (0, 0)},
        {"packets": ((1, 0),)},
        {"numbers": (1, 2), "packets": ((0,), (1,))},
        {"channels": DUAL_FREQUENCY, "numbers": (1, 2, 3, 4), "packets": ((0, 1), (2, 3))},
        {"channels": DUAL_FREQUENCY[2:] + DUAL_FREQUENCY[:2], "packets": ((2, 3),)},
        {"channels": DUAL_FREQUENCY, "packets": ((0, 1, 2, 3),), "frequency_field": "trace"},
        {"dtype": "<i2", "encode": lambda amplitudes: 2000 * amplitudes * np.resize([1, -1, -1], len(amplitudes))},
        {"dtype": "<i2", "encode": lambda amplitudes: 2000 * amplitudes - 40},
        {"dtype": "<f4", "encode": lambda amplitudes: 20 * np.log10(amplitudes) - 20},
        {"navigation_type": 42, "has_fix": False},
        {"navigation_type": 42, "has_fix": False, "clock_offset_s": -7200},
        {"navigation_type": 107, "has_fix": False, "start": (179.99995, 10)},
    ],
    ids=lambda options: ",".join(options),
)
def test_targets_are_located_in_every_variant(options):
    assert_targets_are_located(VariantLine(**options))


@settings(max_examples=40)
@given(level=st.floats(0.02, 1.5), dtype=st.sampled_from(["u1", "u2"]), is_inverted=st.booleans())
def test_unsigned_samples_are_never_taken_as_signed(level, dtype, is_inverted):
    maximum = np.iinfo(dtype).max
    samples = (np.random.default_rng(0).rayleigh(level, 5000).clip(max=1) * maximum).astype(dtype)
    assert not detect_signed_samples(maximum - samples if is_inverted else samples, is_declared_unipolar=False)


NO_LAYBACK = {184: ("<f", 0)}


@pytest.mark.parametrize(
    ("options", "fields", "expected_warning"),
    [
        ({}, {242: ("<h", -150)}, "starboard and forward"),
        ({"heading": 90}, {240: ("<h", -150)}, "east and north"),
        ({}, {182: ("<H", 62), 249: ("B", 50), 192: ("<f", 37.5)}, "50 m is estimated from CableOut"),
        ({"is_layback_applied": True}, {182: ("<H", 60)}, ""),
        ({"is_layback_applied": True}, {242: ("<h", -150)}, ""),
        ({}, {184: ("<f", 50), 182: ("<H", 90)}, ""),
    ],
)
def test_deltas_or_cable_out_replace_layback(options, fields, expected_warning):
    warnings = assert_targets_are_located(VariantLine(layback_m=50, ping_fields=NO_LAYBACK | fields, **options))
    assert expected_warning in warnings if expected_warning else not warnings


@pytest.mark.parametrize("heading", [0, 47, 180, 291])
def test_deltas_follow_the_axes_of_the_ship(heading):
    line = VariantLine(heading=heading, length_m=3, targets=(), ping_fields={240: ("<h", 15), 242: ("<h", -150)})
    recording = Recording(line.write())
    position = Track(recording.pings, recording.fixes, True, None).compute_position(14.5, 20)
    assert line.compute_position_error_m(Target(1.5 - 50, 25, 0), *position) < 0.1


def test_pings_without_the_chosen_channel_are_an_error():
    parts = [
        VariantLine(channels=DUAL_FREQUENCY, packets=packets).write().read_bytes() for packets in [[(0, 1)], [(2, 3)]]
    ]
    Path("a.xtf").write_bytes(parts[0] + parts[1][1024:])
    assert "pings lack the channels" in predict_files("a.xtf")[1].failures[0]
