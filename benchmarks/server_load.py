"""A busy server's capture for timing: overlapping copies of recorded HTTP and TLS traffic from many clients."""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import click

from benchmarks import pcap
from benchmarks.pcap import PcapRecord
from benchmarks.stress import EPOCH_US

SCENARIO_PATTERNS = ("haystack_*", "healthy_busy_server*")
COPY_SPACING_US = 100_000  # a recording lasts about 14 s, so about 140 copies overlap
ADDRESS_SLICES = {pcap.IPV4: (slice(26, 30), slice(30, 34)), pcap.IPV6: (slice(22, 38), slice(38, 54))}

type ClientRecord = tuple[PcapRecord, int]  # a record, and the offset of its client's address


def _load_client_records(path: Path) -> list[ClientRecord]:
    """Return the IP packets of `path`. The server is the most frequent address."""
    records = [record for record in pcap.read_records(pcap.load_capture(path)) if record.frame[12:14] in ADDRESS_SLICES]
    fields = [ADDRESS_SLICES[record.frame[12:14]] for record in records]
    addresses = Counter(record.frame[field] for record, pair in zip(records, fields, strict=True) for field in pair)
    [(server, _)] = addresses.most_common(1)
    return [
        (record, (destination if record.frame[source] == server else source).start)
        for record, (source, destination) in zip(records, fields, strict=True)
    ]


def _copy_records(source: list[ClientRecord], copy_index: int) -> Iterator[PcapRecord]:
    """Add `copy_index` to the client address's first 16-bit word and subtract it from the second.

    The ones' complement sum is unchanged, so the IP and TCP checksums stay valid (RFC 1071).
    """
    offset_us = EPOCH_US + copy_index * COPY_SPACING_US - source[0][0].micros
    for (micros, size, frame, _), offset in source:
        high, low = divmod(int.from_bytes(frame[offset : offset + 4]), 2**16)
        prefix = ((high + copy_index) % 0xFFFF).to_bytes(2) + ((low - copy_index) % 0xFFFF).to_bytes(2)
        yield PcapRecord(micros + offset_us, size, frame[:offset] + prefix + frame[offset + 4 :])


def generate_server_load(incident_directory: Path, packet_count: int) -> Iterator[PcapRecord]:
    """Return about `packet_count` records in time order. Each copy has its own clients and the original server."""
    paths = [path for pattern in SCENARIO_PATTERNS for path in sorted(incident_directory.glob(f"{pattern}.pcap.gz"))]
    if not paths:
        raise click.ClickException(f"{incident_directory} contains no recording of {', '.join(SCENARIO_PATTERNS)}")
    sources = [_load_client_records(path) for path in paths]
    copy_count = max(1, round(packet_count / fmean(map(len, sources))))
    copies = (_copy_records(source, index) for index, source in zip(range(copy_count), cycle(sources)))
    return heapq.merge(*copies, key=attrgetter("micros"))
