"""Explanations of timeouts and of ECN reductions."""

from pytest import approx

from tcpforensics.tools.explain import ecn_explanation
from tcpforensics.tools.explain.loss_explanation import explain_loss
from tcpforensics.tools.explain.loss_text import format_loss_explanation
from tests.analysis.simulated_sender import SimulatedSender
from tests.commands import PACKET_LOSS_PCAP, get_error_line
from tests.timeline import TimelineReplay


def test_timeout_is_worked_through_the_estimator_and_the_backoff():
    timeline = """
        0.000 > 1:1001
        0.040 < ack 1001
        0.040 > 1001:2001 lost
        0.280 > 1001:2001 lost
        0.760 > 1001:2001
        0.800 < ack 2001
    """
    replay = TimelineReplay(timeline, sack=False)
    loss = explain_loss(replay.capture, replay.flow)
    assert (loss.timer.srtt_ms, loss.timer.rttvar_ms, loss.timer.rto_ms) == approx((40, 15, 240), abs=0.1)
    assert [expiration.wait_ms for expiration in loss.timer.expirations] == approx([240, 480], abs=0.1)
    text = " ".join(format_loss_explanation(loss).split())
    assert all(part in text for part in ("40 ms + 4 × 15 ms = 100 ms", "× 2.0", "as these waits show", "Karn's rule"))


def test_ecn_reduction_names_its_echo_and_its_factor():
    replay = SimulatedSender(signal="ecn", round_count=30).replay_timeline()
    explanation = ecn_explanation.explain_ecn(replay.capture, replay.flow, 2)
    assert explanation.echo_frame == replay.find_events("ecn_echo")[1].frame
    assert "from about 30 segments to 15" in " ".join(ecn_explanation.format_ecn_explanation(explanation).split())


def test_missing_ecn_episode_is_an_input_error():
    assert "there is no ECN episode 1" in get_error_line("explain", PACKET_LOSS_PCAP, "--ecn", "1")
