"""Reader of Triton XTF files: an index of the pings, with samples read on demand.

Only pyxtf's structures are used. Its reader stops at the first corrupt packet, and unpickles any index file next to the
recording.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator
from ctypes import sizeof
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pyxtf import XTFChanInfo, XTFChannelType, XTFFileHeader, XTFHeaderType, XTFPingChanHeader, XTFPingHeader
from pyxtf.xtf_ctypes import XTFHeaderNavigation, XTFPacketStart, XTFPosRawNavigation, sample_format_dtype, xtf_dtype

from syn2real.errors import InputError
from syn2real.survey.samples import detect_signed_samples

FILE_FORMAT, MAGIC_NUMBER, HEADER_BYTES = 0x7B, 0xFACE, 1024
IN_DEGREES, GROUND_RANGE, IBM_FLOAT = 3, 2, 1  # values of NavUnits, CorrectionFlags and SampleFormat
SIDE_CHANNEL_TYPES = XTFChannelType.port.value, XTFChannelType.stbd.value
MAX_PINGS, MAX_RANGE_M, MAX_PACKET_BYTES = 5_000_000, 2000, 1 << 24
TWO_WAY_SOUND_SPEED_M_PER_S = 750  # range per second of round-trip time
NAVIGATION_FIELDS = {
    "x": "SensorXcoordinate",
    "y": "SensorYcoordinate",
    "ship_x": "ShipXcoordinate",
    "ship_y": "ShipYcoordinate",
    "heading": "SensorHeading",
    "altitude": "SensorPrimaryAltitude",
    "layback": "Layback",
    "knots": "SensorSpeed",
    "ship_heading": "ShipGyro",
    "delta_x": "FishPositionDeltaX",
    "delta_y": "FishPositionDeltaY",
    "cable_out": "CableOut",
    "cable_out_hundredths": "CableOutHundredths",
    "depth": "SensorDepth",
}
# HeaderType -> the structure of a navigation packet, and the unit of its `Microsecond` field in seconds.
NAVIGATION_PACKETS = {42: (XTFHeaderNavigation, 1e-6), 107: (XTFPosRawNavigation, 1e-4)}
SIDE_NAMES = "port", "starboard"
PROBED_PACKETS = 256
MAX_PACKET_GAP = 32  # between packets of different channels that cover the same seabed
PING_DTYPE = np.dtype([(name, float) for name in (*NAVIGATION_FIELDS, "seconds")])
TRACE_DTYPE = np.dtype([(name, float) for name in ("ping", "offset", "count", "range_m", "weight", "frequency")])
FIX_DTYPE = np.dtype([(name, float) for name in ("ping", "seconds", "x", "y")])

TraceFields = tuple[int, int, int, float, int, int]  # channel index, offset in the packet, and the rest of TRACE_DTYPE


class Recording:
    """Index of an XTF file's side-scan pings.

    `pings` is an array of `PING_DTYPE` with one row per ping. `traces` holds an array of `TRACE_DTYPE` with the same
    rows for port and for starboard, or None for a missing side. `fixes` is an array of `FIX_DTYPE` with one row per
    navigation packet. `errors` describes the data that cannot be read, and `warnings` what else the user should know.

    Args:
        path: XTF file. Raises `InputError` if it has no readable side-scan ping or is unsupported.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._is_truncated, self._skipped_bytes = path, False, 0
        with path.open("rb") as file:
            self._read_header(file)
            self._first_channel_number = self._find_first_channel_number(file)
            pings, traces, self.fixes = self._index_packets(file)
            self._side_channels = [self._choose_channel(traces, side) for side in SIDE_CHANNEL_TYPES]
            used_channels = [index for index in self._side_channels if index is not None]
            if not used_channels:
                raise InputError(f"{path}: contains no complete side-scan ping")
            self._encodings = {index: self._detect_encoding(file, index, traces[index]) for index in used_channels}
        self.is_ground_range = self._channels[used_channels[0]].CorrectionFlags == GROUND_RANGE
        # Some sonars write each side in a separate packet.
        ping_indices = max((traces[index]["ping"] for index in used_channels), key=len)
        self.pings = pings[ping_indices.astype(int)]
        self.fixes["ping"] = np.searchsorted(ping_indices, self.fixes["ping"]).clip(max=len(self.pings) - 1)
        self.traces = [
            None if index is None else _match_traces_to_pings(traces[index], ping_indices)
            for index in self._side_channels
        ]
        self.errors, self.warnings = self._describe_omissions(traces, used_channels, ping_indices)

    def read_samples(self, file: BinaryIO, side: int, ping: int) -> tuple[np.ndarray, float]:
        """Return one trace's amplitudes in file order, and the range in meters that they span.

        Args:
            file: The recording, open for binary reading.
            side: 0 for port, 1 for starboard. A missing side gives a single zero sample.
            ping: Index into `pings`.
        """
        traces, channel_index = self.traces[side], self._side_channels[side]
        if traces is None or channel_index is None:
            return np.zeros(1), 1.0
        trace, (dtype, is_decibels) = traces[ping], self._encodings[channel_index]
        with np.errstate(all="ignore"):
            values = _read_trace(file, trace, dtype).astype(float)
            values = np.nan_to_num(10 ** (values / 20) if is_decibels else values, posinf=0, neginf=0)
        return np.abs(values) * 2 ** -trace["weight"], float(trace["range_m"])

    def _choose_channel(self, traces: dict[int, np.ndarray], side: int) -> int | None:
        """Return the side's channel of highest frequency, which resolves small objects best."""
        indices = sorted(index for index in traces if self._channels[index].TypeOfChannel == side)
        if not indices:
            return None
        # Both frequency fields are optional. Higher frequencies have shorter ranges, and conventionally come last.
        criteria = [
            [self._channels[index].Frequency for index in indices],
            [np.median(traces[index]["frequency"]) for index in indices],
            [1 / np.median(traces[index]["range_m"]) for index in indices],
        ]
        return max(zip(*(values for values in criteria if all(values)), indices, strict=True))[-1]

    def _detect_encoding(self, file: BinaryIO, channel_index: int, traces: np.ndarray) -> tuple[np.dtype, bool]:
        """Return a channel's sample type, and whether its samples are in decibels."""
        channel = self._channels[channel_index]
        dtype = np.dtype(sample_format_dtype.get(channel.SampleFormat) or xtf_dtype[channel.BytesPerSample])
        samples = np.concatenate([_read_trace(file, trace, dtype) for trace in traces[:: 1 + len(traces) // 32]])
        if dtype.kind == "f":
            return dtype, bool(np.mean(samples < 0) > 0.75)  # half of a bipolar signal is negative
        is_signed = detect_signed_samples(samples, channel.UniPolar == 1)
        return np.dtype(f"i{dtype.itemsize}") if is_signed else dtype, False

    def _describe_omissions(
        self, traces: dict[int, np.ndarray], used_channels: list[int], ping_indices: np.ndarray
    ) -> tuple[list[str], list[str]]:
        """Return the errors and the warnings about data that is missing or not read."""
        errors = [f"{self._skipped_bytes:,} damaged bytes were skipped"] * bool(self._skipped_bytes)
        warnings = [f"it is truncated after {len(self.pings)} pings"] * self._is_truncated
        warnings += [
            f"it has no {name} channel"
            for name, index in zip(SIDE_NAMES, self._side_channels, strict=True)
            if index is None
        ]
        all_pings = np.unique(np.concatenate([channel_traces["ping"] for channel_traces in traces.values()]))
        first, end = (np.searchsorted(ping_indices, all_pings + gap) for gap in (-MAX_PACKET_GAP, MAX_PACKET_GAP))
        if unread_count := np.count_nonzero(first == end):
            errors.append(f"{unread_count:,} pings lack the channels that the others use; export them as another file")
        range_m = {index: float(np.median(channel_traces["range_m"])) for index, channel_traces in traces.items()}
        if (longest_m := max(range_m.values())) > 1.1 * (used_m := max(range_m[index] for index in used_channels)):
            warnings.append(f"its highest frequency is searched to {used_m:.0f} m; another reaches {longest_m:.0f} m")
        return errors, warnings

    def _read_header(self, file: BinaryIO) -> None:
        first_block = file.read(HEADER_BYTES)
        if len(first_block) < HEADER_BYTES or first_block[0] != FILE_FORMAT:
            raise InputError(f"{self.path}: not an XTF recording")
        header = XTFFileHeader.from_buffer_copy(first_block)
        self.in_degrees = header.NavUnits == IN_DEGREES
        channels_offset, channel_bytes = XTFFileHeader.ChanInfo.offset, sizeof(XTFChanInfo)
        channel_count = max(len(header.ChanInfo), header.NumberOfSonarChannels + header.NumberOfBathymetryChannels)
        header_length = HEADER_BYTES * math.ceil((channels_offset + channel_count * channel_bytes) / HEADER_BYTES)
        header_bytes = (first_block + file.read(header_length - HEADER_BYTES)).ljust(header_length, b"\0")
        self._channels = [
            XTFChanInfo.from_buffer_copy(header_bytes, channels_offset + index * channel_bytes)
            for index in range(channel_count)
        ]
        self._sonar_channel_count = header.NumberOfSonarChannels or sum(map(_is_side_scan, self._channels))
        self._header_length = header_length
        for channel in filter(_is_side_scan, self._channels):
            dtype = sample_format_dtype.get(channel.SampleFormat) or xtf_dtype.get(channel.BytesPerSample)
            if channel.SampleFormat == IBM_FLOAT or not dtype or np.dtype(dtype).itemsize != channel.BytesPerSample:
                description = f"format {channel.SampleFormat} in {channel.BytesPerSample} bytes"
                raise InputError(f"{self.path}: cannot read samples of {description}; export them as integers")

    def _find_first_channel_number(self, file: BinaryIO) -> int:
        """Return the ChannelNumber of the first CHANINFO: 0, unless that puts channels past the header's count."""
        counts = Counter[tuple[int, int]]()
        for _, packet in islice(self._iterate_packets(file), PROBED_PACKETS):
            header = XTFPacketStart.from_buffer_copy(packet)
            if header.HeaderType == XTFHeaderType.sonar and header.NumChansToFollow < self._sonar_channel_count:
                trace_bytes = packet[sizeof(XTFPingHeader) :][:2]
                counts[int.from_bytes(trace_bytes, "little"), header.NumChansToFollow] += 1
        layouts = [layout for layout, count in counts.items() if count > counts.total() / 32]  # others are corrupt
        excess = max((number + count for number, count in layouts), default=0) - self._sonar_channel_count
        return excess if excess > 0 and excess <= min(layouts)[0] else 0

    def _index_packets(self, file: BinaryIO) -> tuple[np.ndarray, dict[int, np.ndarray], np.ndarray]:
        pings, traces, fixes, ping_count = array("d"), dict[int, array](), array("d"), 0
        for start, packet in self._iterate_packets(file):
            if (packet_type := packet[XTFPacketStart.HeaderType.offset]) in NAVIGATION_PACKETS:
                structure, tick_s = NAVIGATION_PACKETS[packet_type]
                fix = structure.from_buffer_copy(packet.ljust(sizeof(structure), b"\0"))
                seconds = 3600 * fix.Hour + 60 * fix.Minute + fix.Second + fix.Microsecond * tick_s
                fixes.extend([ping_count, seconds, fix.RawXcoordinate, fix.RawYcoordinate])
                continue
            if ping_count == MAX_PINGS:
                raise InputError(f"{self.path}: is over the limit of {MAX_PINGS:,} pings; split it")
            ping = XTFPingHeader.from_buffer_copy(packet)
            pings.extend([getattr(ping, name) for name in NAVIGATION_FIELDS.values()])
            pings.append(3600 * ping.Hour + 60 * ping.Minute + ping.Second + ping.HSeconds / 100)
            try:
                for channel, offset, *trace_fields in self._parse_packet(ping, packet):
                    traces.setdefault(channel, array("d")).extend([ping_count, start + offset, *trace_fields])
            except ValueError:
                self._skipped_bytes += len(packet)
            ping_count += 1
        trace_arrays = {channel: np.frombuffer(values, TRACE_DTYPE) for channel, values in traces.items()}
        return np.frombuffer(pings, PING_DTYPE), trace_arrays, np.frombuffer(fixes, FIX_DTYPE)

    def _parse_packet(self, ping: XTFPingHeader, packet: bytes) -> list[TraceFields]:
        """ChannelNumber should index CHANINFO. Where it cannot, traces are taken to be in the order of CHANINFO."""
        try:
            return self._parse_traces(ping, packet, by_position=False)
        except ValueError:
            return self._parse_traces(ping, packet, by_position=True)

    def _parse_traces(self, ping: XTFPingHeader, packet: bytes, by_position: bool) -> list[TraceFields]:
        """Return the fields of each side-scan trace. Raises ValueError if the packet is inconsistent."""
        traces, offset, channel_indices = [], sizeof(XTFPingHeader), list[int]()
        has_all_channels = ping.NumChansToFollow >= self._sonar_channel_count
        index_count = min(ping.NumChansToFollow if has_all_channels else math.inf, len(self._channels))
        for position in range(ping.NumChansToFollow):
            trace = XTFPingChanHeader.from_buffer_copy(packet, offset)
            index = position if by_position else trace.ChannelNumber - self._first_channel_number
            # The position of a lone trace does not tell its side.
            is_ambiguous = by_position and ping.NumChansToFollow == 1 and not has_all_channels
            if is_ambiguous or index in channel_indices or not 0 <= index < index_count:
                raise ValueError
            channel_indices.append(index)
            channel, offset = self._channels[index], offset + sizeof(XTFPingChanHeader)
            sample_count = trace.NumSamples or channel.Reserved  # early XTF versions store it in Reserved
            range_m = trace.SlantRange or trace.TimeDuration * TWO_WAY_SOUND_SPEED_M_PER_S
            range_m = (channel.CorrectionFlags == GROUND_RANGE and trace.GroundRange) or range_m
            if _is_side_scan(channel) and sample_count:
                if not (0 < range_m <= MAX_RANGE_M and abs(trace.Weight) < 128):
                    raise ValueError
                if trace.TimeDelay * TWO_WAY_SOUND_SPEED_M_PER_S > 1:
                    raise InputError(f"{self.path}: its pings are recorded after a delay, which is not supported")
                traces.append((index, offset, sample_count, range_m, trace.Weight, trace.Frequency))
            offset += sample_count * channel.BytesPerSample
            if offset > len(packet):
                raise ValueError
        return traces

    def _iterate_packets(self, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and bytes of each sonar or navigation packet, resuming after any corrupt data."""
        start, end, self._skipped_bytes = self._header_length, self.path.stat().st_size, 0
        while end - start >= sizeof(XTFPacketStart):
            file.seek(start)
            header = XTFPacketStart.from_buffer_copy(file.read(sizeof(XTFPacketStart)))
            is_sonar, size = header.HeaderType == XTFHeaderType.sonar, header.NumBytesThisRecord
            min_size = sizeof(XTFPingHeader if is_sonar else XTFPacketStart)
            if header.MagicNumber != MAGIC_NUMBER or not min_size <= size <= MAX_PACKET_BYTES or start + size > end:
                next_start = _find_next_sonar_packet(file, start + 1)
                if next_start is None and header.MagicNumber in (MAGIC_NUMBER, 0):
                    break
                self._skipped_bytes += (next_start or end) - start
                start = next_start or end
                continue
            if is_sonar or header.HeaderType in NAVIGATION_PACKETS:
                file.seek(start)
                packet = file.read(size)
                if len(next_bytes := file.read(2)) < 2 or int.from_bytes(next_bytes, "little") in (MAGIC_NUMBER, 0):
                    yield start, packet
                else:  # the corruption after this packet may start inside it
                    self._skipped_bytes += size
            start += size
        self._is_truncated = start < end


def _is_side_scan(channel: XTFChanInfo) -> bool:
    return channel.TypeOfChannel in SIDE_CHANNEL_TYPES


def _read_trace(file: BinaryIO, trace: np.void, dtype: np.dtype) -> np.ndarray:
    file.seek(int(trace["offset"]))
    return np.frombuffer(file.read(int(trace["count"]) * dtype.itemsize), dtype)


def _match_traces_to_pings(traces: np.ndarray, pings: np.ndarray) -> np.ndarray:
    return traces[np.searchsorted(traces["ping"], pings - 1 + np.isin(pings, traces["ping"])).clip(max=len(traces) - 1)]


def _find_next_sonar_packet(file: BinaryIO, start: int) -> int | None:
    """Search for the magic number and the sonar header type together, since samples often match two bytes."""
    pattern, block_bytes = MAGIC_NUMBER.to_bytes(2, "little") + bytes([XTFHeaderType.sonar]), 1 << 16
    while file.seek(start) and len(chunk := file.read(block_bytes + len(pattern))) >= len(pattern):
        if (index := chunk.find(pattern)) >= 0:
            return start + index
        start += block_bytes
    return None
