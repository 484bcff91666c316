"""A file out of time order, or with two clocks, gives the result of a clean one."""

import io
from functools import cache

import pytest
from pytest import approx

from tcpforensics.metrics import Metrics
from tests import packets as p
from tests.timeline import TimelineSetup, read_flows, simulate_capture

TRANSFER = "".join(
    f"{index / 20:.3f} > {seq}:{seq + 2000} split\n{index / 20 + 0.04:.3f} < ack {seq + 2000}\n"
    for index, seq in enumerate(range(1, 60_000, 2000))
)
COMPARED_METRICS = ("bytes", "resends", "missed_bytes", "duration_s", "min_rtt_ms", "max_rtt_ms")


@cache
def simulate_frames(at="sender"):
    """Return (is from the client, frame) pairs."""
    return [(line.side == ">", frame) for line, frame in simulate_capture(TRANSFER, TimelineSetup(at=at))]


def assert_equals_clean_file(frames, warning, at="sender"):
    capture, [flow] = read_flows(p.build_pcapng(frames))
    clean_capture, [clean_flow] = read_flows(p.build_pcapng(frame for _, frame in simulate_frames(at)))
    actual, expected = ([Metrics(item)[name] for name in COMPARED_METRICS] for item in (flow, clean_flow))
    assert actual == approx(expected, abs=0.05)
    assert Metrics(flow)["start_s"] >= 0
    assert (capture.connections, capture.clock_steps, clean_capture.warnings) == (1, [], [])
    assert warning in capture.warnings[0]


@pytest.mark.parametrize("block_ms", [100, 250, 5000])
@pytest.mark.parametrize("is_client_first", [True, False])
@pytest.mark.parametrize("has_interfaces", [True, False])
def test_directions_written_in_blocks_are_sorted(block_ms, is_client_first, has_interfaces):
    pairs = sorted(simulate_frames(), key=lambda pair: (pair[1].time // 10**6 // block_ms, pair[0] != is_client_first))
    frames = [frame._replace(interface=is_client * has_interfaces) for is_client, frame in pairs]
    assert_equals_clean_file(frames, "out of time order")


def test_halves_concatenated_in_reverse_are_sorted():
    frames = [frame for _, frame in simulate_frames()]
    assert_equals_clean_file(frames[40:] + frames[:40], "out of time order")


@pytest.mark.parametrize("index", [0, 1])
def test_handshake_packet_at_the_end_is_sorted(index):
    frames = [frame for _, frame in simulate_frames()]
    frames.append(frames.pop(index))
    assert_equals_clean_file(frames, "out of time order")


@pytest.mark.parametrize("offset_s", [-37, -0.3, 0.3, 3600.25])
@pytest.mark.parametrize("at", ["sender", "receiver"])
@pytest.mark.parametrize("layout", ["one interface", "two interfaces", "merged by time"])
def test_clock_for_each_direction_is_aligned(offset_s, at, layout):
    frames = [
        frame._replace(time=frame.time + int(offset_s * 1e9), interface=int(layout != "one interface"))
        if is_client
        else frame
        for is_client, frame in simulate_frames(at)
    ]
    if layout == "merged by time":
        frames.sort(key=lambda frame: frame.time)
    assert_equals_clean_file(frames, "clocks", at)


@pytest.mark.parametrize("offset_s", [-37, 0.3])
def test_copies_on_an_interface_with_another_clock_are_aligned(offset_s):
    frames = [
        copy
        for _, frame in simulate_frames()
        for copy in (frame, frame._replace(time=frame.time + int(offset_s * 1e9), interface=1))
    ]
    assert_equals_clean_file(frames, "clocks")


def test_unsorted_pipe_warns_that_times_are_unreliable():
    pairs = sorted(simulate_frames(), key=lambda pair: (pair[1].time // 250_000_000, pair[0]))
    capture, _ = read_flows(io.BufferedReader(io.BytesIO(p.build_pcapng(frame for _, frame in pairs))))
    assert "unreliable" in capture.warnings[0]


def test_one_stray_timestamp_in_a_pipe_does_not_shift_later_packets():
    frames = [frame for _, frame in simulate_frames()]
    frames.insert(40, p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(sport=1))), time=p.START_TIME_NS - 10**11))
    _, flows = read_flows(io.BufferedReader(io.BytesIO(p.build_pcapng(frames))))
    assert Metrics(flows[0])["duration_s"] == approx(1.5, abs=0.1)
