import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.pipeline.scan import find_largest_flows
from tcpforensics.tools.explain.labels import EVENT_DESCRIPTIONS
from tcpforensics.tools.explain.loss_explanation import explain_loss
from tcpforensics.tools.explain.loss_text import format_loss_explanation
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tests.commands import (
    CONNECTION_FAILED_PCAP,
    PACKET_LOSS_PCAP,
    SAMPLES,
    SLOW_START_PCAP,
    get_error_line,
    run_cli,
    run_json,
)
from tests.tools.wireshark import read_field_values, require_tshark

PART3, TIMEOUTS = SAMPLES / "lab" / "part3.pcap.gz", SAMPLES / "timeouts.pcap.gz"


def get_unwrapped_output(*arguments, **options):
    return " ".join(run_cli(*arguments, **options).stdout.split())


def explain_all_losses(path):
    capture, (flow,) = find_largest_flows([path], Query())
    return [explain_loss(capture, flow, episode.number) for episode in flow.episodes if episode.number]


def test_first_loss_of_lab_capture():
    loss = run_json("explain", PART3)["loss"]
    assert (loss["missing_start"], loss["missing_end"]) == (291982, 293430)
    assert (loss["original_frame"], loss["gap_frame"]) == (None, 352)
    assert [(ack["frame"], ack["sacks"]) for ack in loss["duplicate_acks"][:3]] == [
        (510, [[293430, 294878]]),
        (511, [[293430, 296326]]),
        (512, [[293430, 297774]]),
    ]
    assert (loss["resend"]["frame"], loss["resend"]["event"]) == (713, "retransmit_fast")
    assert loss["third_to_resend_ms"] == pytest.approx(20.18, abs=0.01)


def test_sender_side_rtt_is_separated_from_sender_delay():
    loss = run_json("explain", PART3)["loss"]
    assert loss["position_ms"] == pytest.approx(20, abs=0.2)
    assert loss["base_rtt_ms"] == pytest.approx(40, abs=0.3)
    assert loss["wireshark_rtt_ms"] == pytest.approx(20, abs=0.2)
    assert "(99%) is only the capture's position" in get_unwrapped_output("explain", PART3)


def test_reno_halves_cwnd():
    loss = run_json("explain", SAMPLES / "lab" / "part2.pcap.gz", "--loss", 3)["loss"]
    assert loss["cwnd_after"] / loss["cwnd_before"] == pytest.approx(0.5, abs=0.03)
    assert loss["queue_full"]


def test_retransmission_before_third_dupack_is_classified_as_rack():
    rack_losses = [loss for loss in explain_all_losses(PACKET_LOSS_PCAP) if loss.reason == "rack"]
    assert rack_losses
    assert all(loss.dupack_count < 3 for loss in rack_losses)
    assert "That is RACK" in " ".join(format_loss_explanation(rack_losses[0]).split())


def test_timeout_reports_frame_that_started_timer():
    loss = next(loss for loss in explain_all_losses(TIMEOUTS) if loss.reason == "retransmit_timeout")
    assert loss.trigger_delay_ms > 200
    assert f"after frame {loss.trigger_frame}, which started the timer" in " ".join(
        format_loss_explanation(loss).split()
    )


@require_tshark("4.0")
def test_wireshark_dupack_numbers_match_tshark():
    tshark_numbers = {
        int(frame): int(number)
        for frame, number in read_field_values(PACKET_LOSS_PCAP, "tcp.analysis.duplicate_ack_num")
    }
    acks = [ack for loss in explain_all_losses(PACKET_LOSS_PCAP) for ack in loss.duplicate_acks]
    assert {ack.wireshark for ack in acks} >= {"duplicate", "advance"}
    assert [ack.wireshark_number for ack in acks] == [tshark_numbers.get(ack.frame) for ack in acks]


def test_all_lists_every_duplicate_ack():
    assert "and 125 more" in get_unwrapped_output("explain", PART3)
    assert "133 791" in get_unwrapped_output("explain", PART3, "--all")


def test_flow_without_loss_suggests_other_options():
    assert "has no loss episode" in get_unwrapped_output("explain", SLOW_START_PCAP)
    assert run_json("explain", SLOW_START_PCAP)["loss"] is None
    assert "see --frame 2" in get_unwrapped_output("explain", CONNECTION_FAILED_PCAP)
    assert "see --reverse" in get_unwrapped_output("explain", PART3, "--reverse")


def test_frame_explanation_has_evidence_and_display_filter():
    output = get_unwrapped_output("explain", "-", "--frame", 713, stdin=PART3.read_bytes())
    assert "retransmit_fast It repeats bytes 291982–293429" in output
    assert "--stream 1 --loss 1" in output
    assert output.endswith("frame.number == 513 || frame.number == 713 || frame.number == 747")


def test_lost_frame_references_its_retransmission():
    loss = run_json("explain", PACKET_LOSS_PCAP)["loss"]
    frame = run_json("explain", PACKET_LOSS_PCAP, "--frame", loss["original_frame"])["frame"]
    assert (frame["events"], frame["resent_in"]) == ([], [loss["resend"]["frame"]])


def test_every_event_has_a_description():
    assert sorted(EVENT_DESCRIPTIONS) == list(range(len(EVENT_NAMES)))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--loss", 99], "there is no loss 99"),
        (["--frame", 1967], "the capture has 1,966"),
        (["--frame", 5, "--port", 1], "the options leave it out"),
        (["--frame", 5, "--loss", 1], "only one of"),
    ],
)
def test_invalid_options_are_rejected(words, cause):
    assert cause in get_error_line("explain", PACKET_LOSS_PCAP, *words)
