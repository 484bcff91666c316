"""Tests the containers of `locate` against plain Python reference implementations."""

import io
import math
from array import array
from random import Random

import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ABSENT
from tcpforensics.common.quantiles import QuantileBuffer
from tcpforensics.tools.locate.indexed_capture import index_capture
from tcpforensics.tools.locate.matched_packets import MatchedPackets
from tcpforensics.tools.locate.sequence_order_cursor import SequenceOrderCursor
from tcpforensics.tools.locate.trace import FlowTrace
from tests import packets as p


def build_ack_rows(numbers):
    trace = FlowTrace()
    trace.pure_acks = array("q", [word for row in enumerate(numbers) for word in row])
    return trace.view_acks(0, 1.0)


def generate_nearly_sorted(random):
    return [index + random.choice([0, 0, 0, -1, -9, 5]) for index in range(random.randrange(60))]


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_ordered_by_seq_then_time(seed):
    numbers = generate_nearly_sorted(Random(seed))
    cursor = SequenceOrderCursor(build_ack_rows(numbers))
    for expected in sorted((number, row) for row, number in enumerate(numbers)):
        assert (cursor.seq, cursor.row) == expected
        cursor.advance_row()
    assert cursor.seq > max(numbers, default=0)


@pytest.mark.parametrize("seed", range(20))
def test_matches_are_seqs_unique_in_both_captures(seed):
    random = Random(seed)
    seqs_a, seqs_b = generate_nearly_sorted(random), generate_nearly_sorted(random)
    matches, actual = MatchedPackets(build_ack_rows(seqs_a), build_ack_rows(seqs_b)), []
    matches.reset()
    while matches.next_match():
        actual.append((matches.first_row, matches.second_row))
    assert actual == [(row, seqs_b.index(n)) for row, n in enumerate(seqs_a) if seqs_a.count(n) == seqs_b.count(n) == 1]


def test_quantile_buffer_is_reusable():
    random, quantiles = Random(1), QuantileBuffer()
    for size in (500, 1, 32, 33, 34, 7):
        values = [random.random() for _ in range(size)]
        quantiles.clear()
        assert math.isnan(quantiles.get_quantile(0.5))
        for value in values:
            quantiles.add(value)
        rank = int(0.3 * (size - 1))
        assert (quantiles.get_quantile(0.3), quantiles.get_top_quantile(0.3)) == (
            sorted(values)[rank],
            sorted(values)[-1 - rank],
        )


@pytest.mark.parametrize(
    ("packet", "fields"),
    [
        (
            p.build_ip(p.build_tcp(9, options=p.build_timestamps(-1, -1)), ip_id=-1, ttl=255, ecn=3),
            (9, 2**32 - 1, 2**16 - 1, 255, 3),
        ),
        (p.build_ip(p.build_tcp(9, options=p.build_timestamps(0, -1)), ip_id=0, ttl=0), (9, 0, 0, 0, 0)),
        (p.build_ip6(p.build_tcp(9)), (9, ABSENT, ABSENT, 64, 0)),
    ],
)
def test_field_boundary_values_round_trip_through_packing(packet, fields):
    capture = index_capture([io.BytesIO(p.build_pcap([p.build_frame(p.build_ethernet(packet))]))], Query())
    rows = capture.endpoints[0].trace.view_segments(0, 1.0)
    assert (rows.get_length(0), rows.get_tsval(0), rows.get_ip_id(0), rows.get_ttl(0), rows.get_ecn(0)) == fields
