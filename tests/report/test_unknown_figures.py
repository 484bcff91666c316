"""A figure that the capture cannot show is omitted from the text report."""

from tests.commands import run_cli
from tests.dialogue import AT_CLIENT, build_frames
from tests.packets import build_pcap


def test_flow_without_pure_acks_has_only_a_minimum_rtt():
    data = "".join(f"{0.08 + index / 100:.2f} < 1400\n" for index in range(200))
    capture = build_pcap(build_frames(f"{AT_CLIENT}0.04 > 60\n{data}2.1 > 60"))
    output = run_cli("analyze", "-", "--all", stdin=capture).stdout
    assert "rtt     40 ms min\n" in output
