"""Builds seeded captures of many concurrent connections from the samples, and collects their analysis results."""

import heapq
from functools import cache
from operator import attrgetter
from pathlib import Path
from random import Random

from benchmarks import impairments, pcap
from tcpforensics.analysis.query import Query
from tcpforensics.metrics import METRICS, Metrics
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tracking.recorder import EVENT_COLUMNS

SAMPLES = Path(__file__).parents[1] / "sample_pcaps"
SAMPLE_NAMES = (
    "connection_failed",
    "nagle_delayed_ack",
    "receiver_application",
    "reordering",
    "slow_start",
    "timeouts",
)
IMPAIRMENTS = (
    list,
    impairments.duplicate_frames,
    impairments.drop_frames,
    impairments.remove_handshakes,
    impairments.clear_ip_ids,
    impairments.keep_one_direction,
)


@cache
def _load_sample(name):
    return list(pcap.read_records(pcap.load_capture(SAMPLES / f"{name}.pcap.gz")))


def _clone_sample(rng, copy_index, packets):
    """Yield the first and last records of a random sample, with rewritten addresses and shifted timestamps."""
    records = _load_sample(rng.choice(SAMPLE_NAMES))
    records = list(rng.choice(IMPAIRMENTS)(records[:packets] + records[packets:][-4:]))
    time_offset_us = 10**15 + rng.randrange(10**6) - (records[0].micros if records else 0)
    for record in records:
        frame = bytearray(record.frame)
        for offset in (27, 31) if frame[12:14] == pcap.IPV4 else (30, 46):
            frame[offset : offset + 2] = copy_index.to_bytes(2)
        yield record._replace(micros=record.micros + time_offset_us, frame=bytes(frame))


def build_interleaved_capture(seed, connections, packets):
    rng = Random(seed)
    copies = [list(_clone_sample(rng, copy_index, packets)) for copy_index in range(connections)]
    return b"".join(pcap.encode_chunks(heapq.merge(*copies, key=attrgetter("micros")), pcap.SNAPLEN))


def collect_results(source, packet_by_packet=False, progress=None):
    flows = []
    scan = Scan([source], Query(events=True), flows.append, progress)

    def process_segments():
        while scan.reader.read_segment():
            scan.tracker.process_segment(scan.reader.segment)

    capture = scan.run(process_segments if packet_by_packet else None)
    values, width = capture.events.values().tolist(), len(EVENT_COLUMNS)
    return {
        "capture": (capture.facts, capture.connections, capture.duplicates, capture.warnings, capture.endpoints),
        "events": sorted(values[offset : offset + width] for offset in range(0, len(values), width)),
        "flows": {flow.id: [metrics[name] for name in METRICS] for flow in flows for metrics in [Metrics(flow)]},
    }
