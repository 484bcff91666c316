"""Closed connections expire by capture time, and every limit that cuts a result is counted."""

from collections import Counter

import pytest

from tcpforensics.capture.flags import ACK, RST, SYN
from tcpforensics.common.installation import is_compiled
from tcpforensics.tracking import tracker
from tests import packets as p
from tests.timeline import TimelineReplay, TimelineSetup, read_flows, simulate_capture

CLOSE = "0 > 1:1001 psh\n0.04 < ack 1001 fin\n0.04 > fin ack 2\n0.08 < ack 1002\n"


def build_client_frame(time_s, **fields):
    return p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(**fields))), time=p.START_TIME_NS + int(time_s * 1e9))


@pytest.mark.parametrize("other_count", [0, 3000])
@pytest.mark.parametrize(("delay_s", "is_late"), [(0.5, False), (5, True)])
def test_retention_depends_on_time_and_not_on_the_packet_count(other_count, delay_s, is_late):
    frames = [frame for _, frame in simulate_capture(f"{CLOSE}{delay_s} > seq 1001 fin", TimelineSetup())]
    frames[-1:-1] = [build_client_frame(0.1, sport=1000 + index, flags=RST) for index in range(other_count)]
    capture, flows = read_flows(p.build_pcap(frames))
    assert flows[0].track.counters.fins == 2 - is_late
    assert any("after their connection had closed" in warning for warning in capture.warnings) is is_late


@pytest.mark.skipif(is_compiled(), reason="the limit is a C constant")
def test_eviction_counts_each_split_connection_once(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_OPEN_CONNECTIONS", 8)
    frames = [
        build_client_frame(
            turn + index / 100, sport=1000 + index, seq=1000 + 100 * turn, payload=100 * (turn > 0), flags=flags
        )
        for turn, flags in enumerate((SYN, ACK, ACK))
        for index in range(20)
    ]
    capture, _ = read_flows(p.build_pcap(frames))
    split_count = sum(count > 1 for count in Counter(capture.endpoints.values()).values())
    assert capture.connections == 20
    assert f"{split_count} idle connections were split" in capture.warnings[-1]


def test_client_may_acknowledge_the_first_of_two_syn_acks():
    timeline = """
        0.000 > syn
        0.040 < syn ack 1 isn 5000
        1.000 > syn
        1.040 < syn ack 1 isn 2000000000
        1.061 < isn 5000 missed
        1.042 > 1:101 psh
        1.082 < 1:501 ack 101 psh
        1.082 > ack 501
    """
    replay = TimelineReplay(timeline, handshake=False)
    assert (replay.capture.connections, [flow.bytes for flow in replay.flows]) == (1, [500, 100])


def test_challenge_ack_and_the_retry_are_one_connection():
    timeline = """
        0.000 > syn
        0.040 < isn 2000000000 seq 1 ack 900000000
        0.040 > seq 900000000 rst
        1.000 > syn
        1.040 < syn ack 1 isn 5000
        1.040 > 1:101 ack 1 psh
        1.080 < 1:501 ack 101 psh
        1.080 > ack 501
    """
    replay = TimelineReplay(timeline, handshake=False)
    assert (replay.capture.connections, [flow.bytes for flow in replay.flows]) == (1, [500, 100])


def test_only_syn_filed_after_the_close_opens_no_connection():
    frames = [frame for _, frame in simulate_capture(CLOSE, TimelineSetup())]
    frames.append(frames.pop(0)._replace(time=frames[-1].time + 1000))
    capture, flows = read_flows(p.build_pcap(frames))
    assert (capture.connections, [flow.bytes for flow in flows]) == (1, [1000])
