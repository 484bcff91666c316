import pytest

from tcpforensics.tracking.transaction import MAX_DELAYED_TRANSACTIONS
from tests.dialogue import AT_CLIENT, PAYLOADS, analyze_frames, build_frames


def track_transactions(text, **options):
    results = []
    analyze_frames(build_frames(AT_CLIENT + text, **options), connection_listeners=[results.append])
    return results[0].transactions


def list_frames(tracker):
    return [(item.request_frame, item.response_frame) for item in tracker.all_transactions]


def test_pipelined_requests_pair_with_responses_in_order():
    tracker = track_transactions("0.04 > GET\n0.04 > GET\n0.08 < OK\n0.09 < ERROR")
    assert list_frames(tracker) == [(4, 6), (5, 7)]
    assert [item.status for item in tracker.all_transactions] == [200, 503]


def test_interim_response_does_not_end_the_request():
    tracker = track_transactions("0.04 > EXPECT\n0.08 < CONTINUE\n0.08 > 900\n0.12 < OK")
    assert list_frames(tracker) == [(4, 7)]
    assert tracker.all_transactions[0].request_bytes == len(PAYLOADS["EXPECT"]) + 900


@pytest.mark.parametrize("snaplen", [None, 128, 54])
def test_tls_handshake_and_tickets_are_no_transactions(snaplen):
    handshake = "0.04 > CLIENT_HELLO\n0.08 < SERVER_HELLO\n0.08 > FINISHED\n"
    text = handshake + "0.08 > TLS_REQUEST\n0.12 < TICKET\n0.12 < TICKET\n0.3 < TLS_RESPONSE"
    assert list_frames(track_transactions(text, port=443, snaplen=snaplen)) == [(7, 10)]


def test_server_time_excludes_the_round_trip():
    (transaction,) = track_transactions("0.04 > 100\n0.08 < ack\n1.04 < 200").all_transactions
    assert transaction.server_s == pytest.approx(0.96)


def test_delayed_transactions_are_bounded_and_still_counted():
    count = 3 * MAX_DELAYED_TRANSACTIONS
    statistics = track_transactions("".join(f"{i + 1} > 100\n{i + 1.54} < 200\n" for i in range(count))).statistics
    assert len(statistics.delayed) < 2 * MAX_DELAYED_TRANSACTIONS
    assert len(statistics.delayed) + statistics.omitted_count == count
    assert statistics.server_s == pytest.approx(0.5 * count)
