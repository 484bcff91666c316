"""Large captures for timing: interleaved copies of real recordings, each with distinct addresses."""

import heapq
from collections.abc import Iterator
from itertools import cycle
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click

from benchmarks import pcap
from benchmarks.pcap import PcapRecord
from benchmarks.stress import EPOCH_US


class Workload(NamedTuple):
    families: tuple[str, ...]
    concurrency: int  # simultaneously active copies


BULK = Workload(("saturated", "bloated", "random_loss", "burst_loss", "small_window", "policed", "reordered"), 50)
WEB = Workload(("lost_syn", "short_transfer"), 2000)


def _copy_recording(source: list[PcapRecord], number: int, start_us: int, pad_frames: bool) -> Iterator[PcapRecord]:
    host, offset_us = (number % 65536).to_bytes(2), start_us - source[0].micros
    for micros, size, frame, _ in source:
        readdressed = frame[:27] + host + frame[29:31] + host + frame[33:]
        yield PcapRecord(micros + offset_us, size, readdressed.ljust(size, b"\0") if pad_frames else readdressed)


def interleave_recordings(
    workload: Workload, packet_count: int, recordings: Path, pad_frames: bool = False
) -> Iterator[bytes]:
    """Yield the chunks of a pcap of about `packet_count` packets. `pad_frames` pads frames to their wire length."""
    paths = [path for family in workload.families for path in sorted(recordings.glob(f"{family}-*.middle.pcap.gz"))]
    loaded = (list(pcap.read_records(pcap.load_capture(path))) for path in paths)
    sources = [records for records in loaded if records[0].frame[12:14] == pcap.IPV4]
    if not sources:
        raise click.ClickException(f"{recordings} contains no IPv4 recording of {', '.join(workload.families)}")
    spacing_us = int(fmean(records[-1].micros - records[0].micros for records in sources) / workload.concurrency)
    count = max(1, round(packet_count / fmean(map(len, sources))))
    copies = (
        _copy_recording(source, n, EPOCH_US + n * spacing_us, pad_frames)
        for n, source in zip(range(count), cycle(sources))
    )
    return pcap.encode_chunks(
        heapq.merge(*copies, key=attrgetter("micros")), pcap.MAX_SNAPLEN if pad_frames else pcap.SNAPLEN
    )
