"""One timeline for each cause that a single connection shows, and the healthy traffic that resembles it."""

import io

import pytest

from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tests.dialogue import AT_CLIENT, AT_SERVER, RULES, build_frames, get_conclusions, list_alarms
from tests.packets import build_pcap

EXCHANGE = "0.04 > GET\n0.08 < OK\n0.08 > ack\n"
TLS = AT_CLIENT + "0.04 > CLIENT_HELLO\n0.08 < SERVER_HELLO\n0.08 > FINISHED\n"
TICKETS = "0.12 < TICKET\n0.12 < TICKET\n"
RETRANSMISSIONS = "{0}.0 > GET lost\n{0}.3 > again lost\n{0}.9 > again lost\n{1}.1 > again lost\n"

FAULTS = {
    "slow answer": (AT_CLIENT + "0.04 > GET\n0.08 < ack\n2.08 < OK", "slow_answer", "request", "server", 2),
    "slow answer behind session tickets": (
        TLS + "0.08 > TLS_REQUEST\n" + TICKETS + "0.12 > ack\n3.12 < TLS_RESPONSE",
        *("slow_answer", "request", "server", 3),
    ),
    "slow answer behind HTTP/2 settings": (
        f"{TLS}0.08 > TLS_REQUEST\n{TICKETS}0.12 < SETTINGS\n0.12 > SETTINGS_ACK\n0.16 < ack\n3.12 < TLS_RESPONSE",
        *("slow_answer", "request", "server", 3),
    ),
    "slow answer behind the server's SETTINGS ACK": (
        f"{TLS}0.08 > TLS_REQUEST\n{TICKETS}0.12 < SETTINGS_ACK\n0.12 > SETTINGS_ACK\n0.16 < ack\n3.12 < TLS_RESPONSE",
        *("slow_answer", "request", "server", 3),
    ),
    "slow greeting": (AT_CLIENT + "5.08 < 30\n5.08 > 20\n5.12 < 14", "slow_answer", "greeting", "server", 5),
    "no answer": (AT_CLIENT + "0.04 > GET\n0.08 < ack\n6.04 > fin", "no_answer", "request", "server", 6),
    "slow client": (
        AT_SERVER + "0.04 > POST\n0.04 < ack\n2.04 > 900\n2.04 < OK",
        *("slow_client", "request", "client", 2),
    ),
    "missing 100 Continue": (
        AT_SERVER + "0.04 > EXPECT\n0.04 < ack\n1.04 > 900\n1.04 < OK",
        *("slow_client", "expect_continue", "client", 1),
    ),
    "lost SYNs": ("0 > syn\n1 > syn\n3 > syn\n3.04 < syn\n3.04 > ack", "slow_connect", "syn_lost", None, 3),
    "refused": ("0 > syn\n0.04 < rst", "connection_failed", "refused", "server", 0.04),
    "unanswered": ("0 > syn\n1 > syn\n3 > syn", "connection_failed", "unanswered", None, 3),
    "ICMP": ("0 > syn\n0.01 < icmp 13", "rejected_by_icmp", "connect", "path", 0.01),
    "challenge ACK": (
        "0 > syn\n0.04 < ack raw_ack 5000\n1 > syn\n1.04 < ack raw_ack 5000",
        *("stale_connection", "failed", "server", 1.04),
    ),
    "close without a response": (AT_CLIENT + "0.04 > GET\n0.54 < fin", "closed_early", "request", "server", 0.5),
    "short body": (
        AT_CLIENT + "0.04 > GET\n0.08 < HEAD_OF_5000 1000\n0.09 < fin",
        *("closed_early", "response", "server", 0.05),
    ),
    "forged reset": (AT_CLIENT + "0.04 > GET\n0.045 < rst ttl 63", "middlebox_reset", "forged", "path", 0.005),
    "reset by the only router": (
        "0 > syn\n0.0002 < syn ttl 63\n0.0002 > ack\n0.0003 > GET\n0.0005 < rst ttl 64",
        *("middlebox_reset", "forged", "path", 0.0002),
    ),
    "request crosses the close, unknown protocol": (
        AT_CLIENT + "0.04 > 250\n0.08 < 900\n0.08 > ack\n5 > 250 lost\n5.01 < fin\n5.04 < rst",
        *("closed_early", "keep_alive_race", "server", 0.01),
    ),
    "TLS alert": (
        AT_CLIENT + "0.04 > CLIENT_HELLO\n0.08 < SERVER_HELLO\n0.09 > UNKNOWN_CA\n0.09 > fin",
        *("tls_failure", "alert", "client", 0.05),
    ),
    "rejected client certificate": (
        TLS + "0.08 > TLS_REQUEST\n0.12 < ENCRYPTED_ALERT\n0.12 < fin",
        *("tls_failure", "alert", "server", 0.08),
    ),
    "plain text on a TLS port": (
        AT_CLIENT + "0.04 > CLIENT_HELLO\n0.08 < ERROR\n0.08 < fin",
        *("tls_failure", "not_tls", "server", 0.04),
    ),
    "expired while idle": (
        AT_CLIENT + EXCHANGE + RETRANSMISSIONS.format(60, 62),
        *("idle_connection_dropped", "silent", "path", 2.1),
    ),
    "reset after idle": (
        AT_CLIENT + EXCHANGE + "60 > GET lost\n60.04 < rst",
        *("idle_connection_dropped", "reset", "path", 0.04),
    ),
    "dead peer": (AT_CLIENT + EXCHANGE + RETRANSMISSIONS.format(1, 3), "timeouts", "dead_peer", "path", 2.1),
    "unanswered keep-alives": (
        AT_CLIENT + EXCHANGE + "10 > keep_alive\n12 > keep_alive\n14 > keep_alive",
        *("timeouts", "dead_peer", "path", 4),
    ),
    "ignored at the server": (
        AT_SERVER + "0.04 > GET\n0.04 < OK\n0.08 > ack\n" + RETRANSMISSIONS.format(1, 3),
        *("ignored_by_host", "data", "server", 2.1),
    ),
    "black hole before the capture point": (
        AT_CLIENT + "0.04 > GET\n0.08 < 300 skip 2800\n0.08 > ack\n8.08 > fin",
        *("mtu_black_hole", "receiver", "path", 8),
    ),
}  # fmt: skip

HEALTHY = {
    "quick exchange": AT_CLIENT + EXCHANGE + "0.1 > fin\n0.14 < fin\n0.14 > ack",
    "reset after the response": AT_CLIENT + EXCHANGE + "0.1 > rst",
    "idle keep-alive": AT_CLIENT + EXCHANGE + "30 > keep_alive\n30.04 < ack\n60 > GET\n60.04 < OK\n60.04 > ack",
    "last segments not captured": AT_CLIENT
    + "0.04 > GET\n0.08 < HEAD_OF_5000\n0.08 < 1400\n0.08 < fin skip 3600\n0.08 > fin raw_ack 5043",
    "messages without replies, then a close": TLS
    + "0.08 > TLS_REQUEST\n0.12 < TLS_RESPONSE\n0.12 > ack\n1 > TLS_REQUEST\n1.04 < ack\n4 > TLS_REQUEST\n4.04 < fin",
    "lost reply to a close": AT_CLIENT
    + EXCHANGE
    + "5 > 23 fin\n5.04 < 23 lost\n5.3 < again lost\n5.9 < again lost\n7.1 < again lost",
    "TCP health check": AT_CLIENT + "0.04 > rst",
    "lone SYN at the end": "0 > syn",
    "request open at the end": AT_CLIENT + "0.04 > GET\n0.08 < ack",
    "100 Continue": AT_CLIENT + "0.04 > EXPECT\n0.08 < CONTINUE\n0.08 > 900\n0.12 < OK",
    "server-sent events": AT_CLIENT + EXCHANGE + "3 < 30\n3 > ack\n9 < 30\n9 > ack",
    "goodbye": AT_CLIENT + "0.04 > 60\n0.08 < 90\n0.08 > 5\n0.12 < fin\n0.12 > fin",
    "one-way metrics": AT_CLIENT + "0.04 > 700\n0.08 < ack\n9 > fin",
    "close_notify after idle time": TLS
    + "0.08 > TLS_REQUEST\n0.12 < TLS_RESPONSE\n0.12 > ack\n9 < ENCRYPTED_ALERT fin",
    "one ticket, then the response": TLS + "0.08 > TLS_REQUEST\n0.12 < TICKET raw_ack 199\n0.12 < 585\n0.12 < fin",
    "deferred accept": AT_SERVER + "1.04 < syn\n1.08 > ack\n1.5 > GET\n1.5 < OK",
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_the_only_alarm(name):
    text, cause, kind, side, lost_s = FAULTS[name]
    conclusions = get_conclusions(text, port=8080)
    assert list_alarms(conclusions) == [(cause, kind)]
    first = conclusions[0]
    assert (first.side, first.endpoint, first.streams) == (side, "10.0.0.2:8080", (0,))
    assert first.lost_s == pytest.approx(lost_s, rel=0.03)
    assert "unknown" not in first.title + first.message.replace("unknown_ca", "") + first.fix


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_traffic_raises_no_alarm(name):
    conclusions = get_conclusions(HEALTHY[name], port=2003)
    assert list_alarms(conclusions) == []
    assert "none" in [conclusion.cause for conclusion in conclusions]


@pytest.mark.parametrize("name", ["slow answer", "no answer", "slow client", "close without a response", "dead peer"])
def test_cause_is_found_from_headers_alone(name):
    text, cause, *_ = FAULTS[name]
    assert get_conclusions(text, snaplen=54)[0].cause == cause


def test_long_polling_is_no_alarm_and_not_certain():
    polls = "".join(f"{10 * i + 0.04} > GET\n{10 * i + 0.08} < ack\n{10 * i + 10.04} < OK\n" for i in range(4))
    first = get_conclusions(AT_CLIENT + polls)[0]
    assert (first.cause, first.severity, first.confidence) == ("slow_answer", "info", "medium")


def test_lost_request_is_not_charged_to_the_server():
    conclusions = get_conclusions(AT_CLIENT + EXCHANGE + RETRANSMISSIONS.format(1, 3) + "5.5 > again\n5.54 < OK")
    assert [cause for cause, _ in list_alarms(conclusions)] == ["timeouts"]


def test_loss_in_both_directions_counts_one_connection():
    request = "0.04 > 60 lost\n0.3 > again lost\n0.9 > again\n"
    response = "0.94 < 90 lost\n1.2 < again lost\n1.8 < again\n"
    first = get_conclusions(AT_CLIENT + request + response + "1.8 > ack")[0]
    assert (first.cause, first.affected_count, first.total_count) == ("timeouts", 1, 1)


def test_response_filed_before_its_request_is_no_failure():
    frames = build_frames(AT_SERVER + "0.04 > GET\n0.0401 < ack\n0.0402 < OK\n0.0403 < fin")
    *handshake, request, ack, response, fin = frames
    capture = io.BytesIO(build_pcap([*handshake, ack, response, request, fin]))
    assert list_alarms(CaptureAnalyzer("", AnalysisRequest(), RULES).run([capture]).conclusions) == []


@pytest.mark.parametrize(
    ("flights", "is_misread"), [([1] * 12, True), ([1] * 11 + [8], False)], ids=["every flight", "one goes beyond"]
)
def test_misread_window_scale_bounds_every_flight(flights, is_misread):
    lines = ["0 > syn scale 7", "0.04 < syn scale 7", "0.04 > ack", "0.04 > 60", "0.08 < 90 win 500"]
    for index, segment_count in enumerate(flights, 2):
        lines += [*[f"{0.04 * index:.2f} > 500"] * segment_count, f"{0.04 * index + 0.04:.2f} < ack win 500"]
    causes = [conclusion.cause for conclusion in get_conclusions("\n".join(lines))]
    assert ("broken_middlebox" in causes) == is_misread


@pytest.mark.parametrize(("last", "is_black_hole"), [("2.2 > again\n2.24 < 90", False), ("2.2 > again lost", True)])
def test_large_segment_that_arrives_at_last_is_no_black_hole(last, is_black_hole):
    text = AT_CLIENT + "0.04 > 60\n0.08 < 90\n0.1 > 1200 lost\n0.4 > again lost\n1 > again lost\n" + last
    assert (get_conclusions(text)[0].cause == "mtu_black_hole") == is_black_hole


def test_many_sequential_requests_cost_one_round_trip_each():
    exchanges = "".join(f"{0.04 * i:.2f} > 40\n{0.04 * i + 0.04:.2f} < 90\n" for i in range(1, 102))
    first = get_conclusions(AT_CLIENT + exchanges)[0]
    assert (first.cause, first.severity, first.affected_count) == ("round_trips", "warning", 100)
    assert first.lost_s == pytest.approx(4)


def test_server_error_over_sound_tcp_is_a_note():
    conclusions = get_conclusions(AT_CLIENT + "0.04 > GET\n0.08 < ERROR\n0.08 > ack")
    (note,) = [conclusion for conclusion in conclusions if conclusion.cause == "none"]
    assert (note.kind, note.severity, "503" in note.message) == ("http_error", "info", True)


@pytest.mark.parametrize(("sizes", "is_fixed"), [([20] * 45, True), ([8, 31, 14, 22, 40] * 9, False)])
def test_application_window_needs_flights_of_one_size(sizes, is_fixed):
    lines = []
    for index, segment_count in enumerate(sizes, 1):
        lines += [f"{0.04 * index:.2f} > 60", *[f"{0.04 * index + 0.04:.2f} < 1400"] * (segment_count - 1)]
        lines += [f"{0.04 * index + 0.04:.2f} < 500"]
    conclusions = get_conclusions(AT_CLIENT + "\n".join(lines))
    assert (conclusions[0].cause == "application_window") == is_fixed
