"""Applies the impairments of real captures to a recording, without changing the underlying transfer.

`impair_capture(pcap.load_capture(path), "wrap")` returns a complete file, for any name in `KINDS`. The individual
transforms take and return records, so they compose. Only the IPv4 header checksum is updated; checksum offload
already invalidates TCP's.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from random import Random

from benchmarks import convert, pcap
from benchmarks.pcap import ACK, IPV4, PSH, SYN, US_PER_S, FrameHeaders, PcapRecord

Records = Sequence[PcapRecord]
END, NOP, SACK, TIMESTAMPS = 0, 1, 5, 8
MIRROR_DELAY_US = 20
MAX_GRO_GAP_US = 2000  # long enough to coalesce segments on the recordings' slow links
MAX_GRO_BYTES = 65_000

_get_time = attrgetter("micros")


def _require_headers(record: PcapRecord) -> FrameHeaders:
    if not (headers := pcap.parse_headers(record.frame)):
        raise ValueError("frame is not TCP directly over IP; apply impairments before format conversions")
    return headers


def _patch_frame(record: PcapRecord, offset: int, value: bytes) -> PcapRecord:
    frame = bytearray(record.frame)
    frame[offset : offset + len(value)] = value
    return record._replace(frame=pcap.update_ip_checksum(frame))


def _is_ipv4(record: PcapRecord) -> bool:
    return record.frame[12:14] == IPV4


def _split_by_direction(records: Records) -> tuple[list[PcapRecord], list[PcapRecord]]:
    """Return the frames of the host that sent the most bytes, and the remaining frames."""
    bytes_sent: Counter[bytes] = Counter()
    for headers in map(_require_headers, records):
        bytes_sent[headers.source] += headers.length
    ((sender, _),) = bytes_sent.most_common(1)
    return [r for r in records if _require_headers(r).source == sender], [
        r for r in records if _require_headers(r).source != sender
    ]


def change_mac(record: PcapRecord) -> PcapRecord:
    return _patch_frame(record, 6, bytes.fromhex("0200000000fe"))


def forward_one_hop(record: PcapRecord) -> PcapRecord:
    """Return `record` after one router hop: a different source MAC address and a decremented TTL."""
    ttl_offset = 22 if _is_ipv4(record) else 21
    return _patch_frame(change_mac(record), ttl_offset, bytes([record.frame[ttl_offset] - 1]))


def change_interface(record: PcapRecord) -> PcapRecord:
    return record._replace(interface=record.interface + 1)


def duplicate_frames(
    records: Records, transform: Callable[[PcapRecord], PcapRecord] = lambda record: record
) -> list[PcapRecord]:
    """Add a copy of every frame, passed through `transform`. In a burst, a frame and its copy are not adjacent."""
    copies = shift_time(map(transform, records), MIRROR_DELAY_US)
    return list(heapq.merge(records, copies, key=_get_time))


def clear_ip_ids(records: Records) -> list[PcapRecord]:
    return [_patch_frame(record, 18, bytes(2)) if _is_ipv4(record) else record for record in records]


def drop_frames(
    records: Iterable[PcapRecord], drop_rate: float = 0.02, burst_length: int = 1, seed: int = 0
) -> Iterator[PcapRecord]:
    """Drop about `drop_rate` of the frames in bursts of `burst_length`, like an overloaded capture."""
    rng, pending_drops = Random(seed), 0
    for record in records:
        if not pending_drops and rng.random() < drop_rate / (burst_length - drop_rate * (burst_length - 1)):
            pending_drops = burst_length
        if pending_drops:
            pending_drops -= 1
        else:
            yield record


def _find_serial_fields(record: PcapRecord) -> Iterator[tuple[int, Hashable]]:
    """Yield (offset, (endpoint, counter name)) for each 32-bit sequence number or timestamp in the frame."""
    headers, frame = _require_headers(record), record.frame
    own, peer = (headers.source, headers.ports), (headers.destination, headers.ports[::-1])
    yield headers.tcp_offset + 4, (own, "seq")
    if headers.flags & ACK:
        yield headers.tcp_offset + 8, (peer, "seq")
    offset, end = headers.tcp_offset + 20, min(headers.payload_offset, len(frame))
    while offset + 1 < end and frame[offset] != END:
        kind, length = frame[offset], 1 if frame[offset] == NOP else frame[offset + 1]
        words = range(offset + 2, min(offset + length, end) - 3, 4)
        if kind == SACK:
            yield from ((word, (peer, "seq")) for word in words)
        elif kind == TIMESTAMPS:
            clocks = [(own, "clock"), (peer, "clock")] if headers.flags & ACK else [(own, "clock")]
            yield from zip(words, clocks, strict=False)
        offset += max(length, 1)


def force_wraparound(records: Records) -> list[PcapRecord]:
    """Rebase sequence numbers, SACK edges and timestamps to wrap at 2³² midway through each connection."""
    values_by_counter: dict[Hashable, list[int]] = defaultdict(list)
    for record in records:
        for offset, counter in _find_serial_fields(record):
            values_by_counter[counter].append(int.from_bytes(record.frame[offset : offset + 4]))
    # The middle value maps to 1, not 0, because many analysers treat a TSecr of 0 as absent.
    base = {counter: values[len(values) // 2] - 1 for counter, values in values_by_counter.items()}

    def rebase_record(record: PcapRecord) -> PcapRecord:
        frame = bytearray(record.frame)
        for offset, counter in _find_serial_fields(record):
            frame[offset : offset + 4] = (
                (int.from_bytes(frame[offset : offset + 4]) - base[counter]) % 2**32
            ).to_bytes(4)
        return record._replace(frame=bytes(frame))

    return list(map(rebase_record, records))


def shift_time(records: Iterable[PcapRecord], offset_us: int) -> Iterator[PcapRecord]:
    return (record._replace(micros=record.micros + offset_us) for record in records)


def change_addresses(records: Records) -> list[PcapRecord]:
    """Invert the last byte of each address, which also reverses the sort order of the two hosts."""

    def readdress_record(record: PcapRecord) -> PcapRecord:
        for offset in (29, 33) if _is_ipv4(record) else (37, 53):
            record = _patch_frame(record, offset, bytes([record.frame[offset] ^ 0xFF]))
        return record

    return list(map(readdress_record, records))


def remove_handshakes(records: Records) -> Iterator[PcapRecord]:
    """Yield each connection's frames from its first data segment onward."""
    started = set()
    for record in records:
        headers = _require_headers(record)
        connection = frozenset(zip((headers.source, headers.destination), headers.ports, strict=True))
        if headers.length:
            started.add(connection)
        if connection in started and not headers.flags & SYN:
            yield record


def trim_start(records: Records, seconds: float) -> list[PcapRecord]:
    return [record for record in records if record.micros - records[0].micros >= seconds * US_PER_S]


def keep_one_direction(records: Records, data: bool = True) -> list[PcapRecord]:
    return _split_by_direction(records)[0 if data else 1]


def skew_directions(records: Records, data_delay_us: int) -> list[PcapRecord]:
    """Delay data by `data_delay_us`, as with one tap per direction.

    An ACK can then precede the data it acknowledges or, for a negative delay, data can precede the ACK that
    triggered it.
    """
    data, acks = _split_by_direction(records)
    return list(heapq.merge(shift_time(data, data_delay_us), acks, key=_get_time))


def step_clock_back(records: Records, step_us: int = US_PER_S // 2) -> list[PcapRecord]:
    half = len(records) // 2
    return [*records[:half], *shift_time(records[half:], -step_us)]


def quantize_clock(records: Records, tick_us: int) -> list[PcapRecord]:
    return [record._replace(micros=record.micros - record.micros % tick_us) for record in records]


def _can_coalesce(previous: PcapRecord, record: PcapRecord) -> bool:
    """Apply tcp_gro_receive's conditions: contiguous sequence numbers, equal ACK and options, no earlier PSH."""
    first, second = _require_headers(previous), _require_headers(record)
    return (
        (first.source, first.ports, first.flags) == (second.source, second.ports, ACK)
        and second.flags & ~PSH == ACK
        and 0 < second.length <= first.length <= MAX_GRO_BYTES - second.length
        and second.seq == (first.seq + first.length) % 2**32
        and previous.frame[first.tcp_offset + 8 : first.tcp_offset + 12]
        == record.frame[second.tcp_offset + 8 : second.tcp_offset + 12]
        and previous.frame[first.tcp_offset + 20 : first.payload_offset]
        == record.frame[second.tcp_offset + 20 : second.payload_offset]
        and record.micros - previous.micros <= MAX_GRO_GAP_US
    )


def coalesce_segments(records: Records) -> list[PcapRecord]:
    """Coalesce back-to-back segments into one frame with the last segment's timestamp, as GRO does."""
    result: list[PcapRecord] = []
    for record in records:
        if not result or not _can_coalesce(result[-1], record):
            result.append(record)
            continue
        previous, added = result[-1], _require_headers(record)
        payload = record.frame[added.payload_offset :] if len(previous.frame) == previous.size else b""
        joined = PcapRecord(record.micros, previous.size + added.length, previous.frame + payload, previous.interface)
        length_offset = 16 if _is_ipv4(previous) else 18
        length = int.from_bytes(previous.frame[length_offset : length_offset + 2]) + added.length
        result[-1] = _patch_frame(
            _patch_frame(joined, length_offset, length.to_bytes(2)), added.tcp_offset + 13, bytes([added.flags])
        )
    return result


_RECORD_TRANSFORMS: dict[str, Callable[[Records], Iterable[PcapRecord]]] = {
    "duplicates": duplicate_frames,
    "duplicates-mac": partial(duplicate_frames, transform=change_mac),
    "duplicates-vlan": partial(duplicate_frames, transform=convert.add_vlan_tag),
    "duplicates-ttl": partial(duplicate_frames, transform=forward_one_hop),
    "duplicates-no-ip-id": lambda records: duplicate_frames(clear_ip_ids(records)),
    "drops": lambda records: drop_frames(records, seed=len(records)),
    "drops-in-runs": lambda records: drop_frames(records, burst_length=10, seed=len(records)),
    "wrap": force_wraparound,
    "no-handshake": remove_handshakes,
    "no-ip-id": clear_ip_ids,
    "shifted-time": partial(shift_time, offset_us=-400 * 86_400 * US_PER_S - 123_457),
    "shifted-addresses": change_addresses,
    "data-only": keep_one_direction,
    "acks-only": partial(keep_one_direction, data=False),
    "gro": coalesce_segments,
    "skew-data-late": partial(skew_directions, data_delay_us=300),
    "skew-acks-late": partial(skew_directions, data_delay_us=-300),
    "clock-step": step_clock_back,
    "clock-1ms": partial(quantize_clock, tick_us=1000),
    "clock-10ms": partial(quantize_clock, tick_us=10_000),
}
_FILE_ENCODERS: dict[str, Callable[[Records], Iterator[bytes]]] = {
    "duplicates-interface": lambda records: convert.encode_pcapng(duplicate_frames(records, change_interface)),
    "duplicates-any": lambda records: convert.encode_sll2(duplicate_frames(records, change_interface)),
    **{f"snap-{snaplen}": partial(pcap.encode_chunks, snaplen=snaplen) for snaplen in (54, 68, 96)},
    **convert.FORMATS,
}
KINDS = tuple(sorted(_RECORD_TRANSFORMS | _FILE_ENCODERS))


def impair_capture(capture: bytes, kind: str) -> bytes:
    records = list(pcap.read_records(capture))
    return (
        pcap.encode_capture(_RECORD_TRANSFORMS[kind](records))
        if kind in _RECORD_TRANSFORMS
        else b"".join(_FILE_ENCODERS[kind](records))
    )
