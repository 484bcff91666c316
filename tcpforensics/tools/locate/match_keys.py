"""Sampled packets and hash keys for connection matching, as NumPy columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcpforensics.analysis.flow_ids import get_reverse_id
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.containers import FloatArray
from tcpforensics.timeseries.packets import view_columns
from tcpforensics.tools.locate.indexed_capture import EndpointRecord
from tcpforensics.tools.locate.segment_sampling import SAMPLE_COLUMNS, append_samples

type Array = NDArray[Any]
type SampleColumns = dict[str, Array]

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio


def sample_segments(endpoints: dict[int, EndpointRecord], syns_only: bool = False) -> SampleColumns:
    """Return `SAMPLE_COLUMNS`, raw sequence and ACK numbers, and hashes of the addresses."""
    table = FloatArray()
    for flow, endpoint in endpoints.items():
        append_samples(table, flow, endpoint.trace, endpoint.isn, syns_only)
    rows = {name: column.astype(np.int64) for name, column in view_columns(table, SAMPLE_COLUMNS).items()}
    flow_ids, peer_ids = rows["flow"], get_reverse_id(rows["flow"])
    isns, ports, hosts = np.zeros((3, max(endpoints, default=0) + 1), np.int64)
    for flow, endpoint in endpoints.items():
        isns[flow], ports[flow], hosts[flow] = endpoint.isn, endpoint.port, hash(endpoint.host)
    return rows | {
        "raw_seq": (rows["seq"] + isns[flow_ids]) & MASK32,
        "raw_ack": np.where(rows["ack"] != 0, (rows["ack"] + isns[peer_ids]) & MASK32, 0),
        "dst_port": ports[peer_ids],
        "ports": hash_columns(ports[flow_ids], ports[peer_ids]),
        "hosts": hash_columns(hosts[flow_ids], hosts[peer_ids]),
    }


def select_rows(rows: SampleColumns, indices: Array) -> SampleColumns:
    return {name: column[indices] for name, column in rows.items()}


def hash_columns(*fields: Array) -> Array:
    """Return one 64-bit hash per row of `fields`."""
    key = np.zeros(len(fields[0]), np.uint64)
    for field in fields:
        key = (key ^ field.astype(np.uint64)) * HASH_MULTIPLIER
        key ^= key >> np.uint64(32)
    return key


def join_on_unique_keys(left: SampleColumns, right: SampleColumns) -> tuple[SampleColumns, SampleColumns]:
    """Return the aligned rows whose `key` occurs exactly once in `left` and once in `right`."""
    left_rows, right_rows = _find_unique_key_rows(left), _find_unique_key_rows(right)
    keys = left["key"][left_rows], right["key"][right_rows]
    _, left_indices, right_indices = np.intersect1d(*keys, assume_unique=True, return_indices=True)
    return select_rows(left, left_rows[left_indices]), select_rows(right, right_rows[right_indices])


def _find_unique_key_rows(rows: SampleColumns) -> Array:
    _, first_indices, counts = np.unique(rows["key"], return_index=True, return_counts=True)
    return np.asarray(first_indices[counts == 1])
