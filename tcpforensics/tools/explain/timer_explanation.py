"""Works the timeouts of one episode through RFC 6298: the estimator, the backoff and Karn's rule."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.upstream_queue import is_flight_hidden
from tcpforensics.common.units import format_milliseconds as format_ms
from tcpforensics.report.text.formatting import format_paragraphs
from tcpforensics.timeseries.sender_series import build_timer_series, has_rfc_minimum_rto

DOUBLING_RANGE = (1.8, 2.2)  # of consecutive waits; timer wheels round a timeout up by as much as an eighth
MAX_LISTED_EXPIRATIONS = 16  # Linux gives up after 15
KARN_TEXT = (
    "Karn's rule: the ACK of a retransmitted segment gives no RTT sample, since it may answer either copy, so the "
    "backed-off RTO stays until new data is ACKed (RFC 6298 §3, §5)."
)
TIMESTAMPS_TEXT = " Here the timestamps tell the copies apart, so that ACK may be used."
UNDONE_TEXT = (
    "The ACKs then showed that the timeout was spurious. A sender detects that from timestamps (Eifel, RFC 3522), or "
    "from ACKs for data that it had not retransmitted (F-RTO, RFC 5682)."
)


class Expiration(Struct, frozen=True):
    frame: int
    seq: int
    wait_ms: float | None  # since the packet that started the timer


class TimerDetails(Struct, frozen=True):
    """The estimator before the first of `expirations`; None if the capture does not show the whole RTT."""

    srtt_ms: float | None
    rttvar_ms: float | None
    rto_ms: float | None
    has_rfc_minimum: bool
    has_timestamps: bool
    expirations: list[Expiration]


def explain_timer(flow: FlowResult, expirations: Sequence[Expiration]) -> TimerDetails | None:
    if not expirations:
        return None
    timers = build_timer_series(flow)
    row = bisect_left(timers["frame"], expirations[0].frame) - 1
    is_known = row >= 0 and timers["rto"][row] > 0 and flow.track.half_rtt.is_measured and not is_flight_hidden(flow)
    srtt_ms, rttvar_ms, rto_ms = (1000 * float(timers[n][row]) if is_known else None for n in ("srtt", "rttvar", "rto"))
    has_timestamps = flow.track.uses_timestamps and flow.peer.uses_timestamps
    return TimerDetails(srtt_ms, rttvar_ms, rto_ms, has_rfc_minimum_rto(flow), has_timestamps, list(expirations))


def format_timer(timer: TimerDetails, undone: bool) -> str:
    rows = [f"  {'timeout':>7} {'frame':>8} {'waited':>10}  backoff"]
    is_doubled = False
    for number, (earlier, later) in enumerate(pairwise([None, *timer.expirations[:MAX_LISTED_EXPIRATIONS]]), 1):
        assert later is not None
        is_repeated = earlier is not None and earlier.seq == later.seq
        ratio = later.wait_ms / earlier.wait_ms if earlier and is_repeated and earlier.wait_ms and later.wait_ms else 0
        is_doubled = is_doubled or DOUBLING_RANGE[0] < ratio < DOUBLING_RANGE[1]
        wait = f"{later.wait_ms:,.0f} ms" if later.wait_ms else "?"
        rows.append(f"  {number:>7} {later.frame:>8} {wait:>10}" + (f"  × {ratio:.1f}" if ratio else ""))
    if omitted_count := len(timer.expirations[MAX_LISTED_EXPIRATIONS:]):
        rows.append(f"  and {omitted_count:,} more")
    backoff = "Each timeout doubles the RTO (RFC 6298 §5.5)" + (", as these waits show." if is_doubled else ".")
    karn = KARN_TEXT + TIMESTAMPS_TEXT * timer.has_timestamps
    closing = format_paragraphs(backoff, karn, UNDONE_TEXT * undone)
    return "\n".join([format_paragraphs(_format_estimator(timer)), *rows, closing])


def _format_estimator(timer: TimerDetails) -> str:
    if timer.srtt_ms is None or timer.rttvar_ms is None or timer.rto_ms is None:
        return "RTO = SRTT + 4 × RTTVAR (RFC 6298 §2.3), but the capture does not show the sender's RTT before it."
    total = format_ms(timer.srtt_ms + 4 * timer.rttvar_ms)
    formula = f"SRTT + 4 × RTTVAR = {format_ms(timer.srtt_ms)} + 4 × {format_ms(timer.rttvar_ms)} = {total}"
    if timer.has_rfc_minimum:
        minimum = f"This sender keeps the RTO at 1 s or more (§2.4), so it is {format_ms(timer.rto_ms)}."
    else:
        minimum = (
            "The RFC raises that to at least 1 s (§2.4). Linux instead puts a minimum, 200 ms by default, on the "
            f"second term, which gives {format_ms(timer.rto_ms)}; a tail loss probe's timer may run before it."
        )
    return f"From the RTT samples so far, {formula} (RFC 6298 §2.3). {minimum}"
