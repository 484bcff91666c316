"""Detects duplicate captures despite renaming, format conversion, trimming, time shifts or anonymisation."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.grading.experiment import Experiment
from tcpforensics.timeseries.packets import PacketColumns

type Fingerprint = NDArray[np.uint64]  # hashes; independent captures are very unlikely to share any

WINDOW_GAP_COUNT = 16  # inter-arrival times (in microseconds) per hashed window
MIN_DISTINCT_GAPS = 10  # per window; a constant-rate link gives the same gaps in every capture
SAMPLING_MODULUS = 8  # windows are sampled by hash, so every copy samples the same ones
HASH_COEFFICIENTS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, WINDOW_GAP_COUNT + 1, dtype=np.uint64)
SEQUENCE_SPACE = 1 << 32
SENDER_BUCKET_BYTES, RECEIVER_BUCKET_BYTES = 1 << 26, 1 << 10  # wider than a lab run advances either seq


def compute_fingerprint(experiments: Iterable[Experiment]) -> Fingerprint:
    hashes = [np.empty(0, np.uint64)]
    for experiment in experiments:
        for flow in experiment.flows:
            hashes += [_hash_connection_identity(flow), _hash_packet_timing(experiment.capture, flow)]
    return np.unique(np.concatenate(hashes))


def group_duplicate_captures(fingerprints: Sequence[Fingerprint]) -> list[list[int]]:
    """Return the groups of two or more indexes into `fingerprints` that are connected by shared hashes."""
    hashes = np.concatenate(fingerprints)
    order = np.argsort(hashes, kind="stable")
    owners = np.repeat(np.arange(len(fingerprints)), [len(fingerprint) for fingerprint in fingerprints])[order]
    collisions = np.flatnonzero(np.diff(hashes[order]) == 0)
    groups = {index: [index] for index in range(len(fingerprints))}
    for pair in np.unique(owners[collisions] * len(fingerprints) + owners[collisions + 1]).tolist():
        smaller_group, larger_group = sorted((groups[index] for index in divmod(pair, len(fingerprints))), key=len)
        if smaller_group is not larger_group:
            larger_group += smaller_group
            groups.update(dict.fromkeys(smaller_group, larger_group))
    return [sorted(group) for index, group in groups.items() if len(group) > 1 and group[0] == index]


def _hash_connection_identity(flow: FlowResult) -> Fingerprint:
    """Hash the ports and both randomised sequence numbers (RFC 9293 §3.4.1), which even disjoint slices share."""
    sender, receiver = flow.track, flow.peer
    hashes = [
        hash((flow.src_port, flow.dst_port, sender_seq // SENDER_BUCKET_BYTES, receiver_seq // RECEIVER_BUCKET_BYTES))
        for sender_seq in ((sender.isn + offset) % SEQUENCE_SPACE for offset in (0, sender.snd_max))
        for receiver_seq in ((receiver.isn + offset) % SEQUENCE_SPACE for offset in (0, receiver.snd_max))
    ]
    return np.array(hashes if sender.has_isn and receiver.has_isn else [], dtype=np.int64).view(np.uint64)


def _hash_packet_timing(capture: Capture, flow: FlowResult) -> Fingerprint:
    """Hash sliding windows of data packet inter-arrival times, which header rewriting does not change."""
    times = PacketColumns(flow).data["time"]
    if len(times) <= WINDOW_GAP_COUNT or capture.clock_resolution:
        return np.empty(0, np.uint64)
    nanoseconds = np.round(times * 1e9).astype(np.int64) + capture.facts.first_time_ns % 1000
    windows = sliding_window_view(np.diff(nanoseconds // 1000).astype(np.uint64), WINDOW_GAP_COUNT)
    hashes: Fingerprint = windows @ HASH_COEFFICIENTS
    sampled = (hashes >> np.uint64(32)) % np.uint64(SAMPLING_MODULUS) == 0
    distinct_gaps = 1 + np.count_nonzero(np.diff(np.sort(windows[sampled])), axis=1)
    return np.compress(distinct_gaps >= MIN_DISTINCT_GAPS, hashes[sampled])
