# cython: language_level=3
"""Models the sender's retransmission timer, which is also its tail loss probe timer."""

from tcpforensics.common.native import Native
from tcpforensics.tracking.records import SegmentRecord
from tcpforensics.tracking.sender.traits import SenderTraits
from tcpforensics.tracking.timing import RTO_TOLERANCE, RttEstimator

RFC_MIN_RTO_S = 1.0  # RFC 6298 §2.4; Linux, Windows and BSD use 0.3 s or less
RFC_TIMER_ERROR_S = 0.02  # of a timer duration measured in a capture
MAX_MATCHED_BACKOFFS = 6  # an RTO may be capped from 60 s on (RFC 6298 §2.5)


class RetransmissionTimer(Native):
    start_time: float  # Linux also restarts it when it retransmits the first segment
    progress_time: float  # the start by RFC 6298 §5: at an ACK of new data, or at a send with nothing in flight
    frame: int  # the packet that last started it
    capture_time: float
    in_backoff: bool  # nothing has been ACKed since the last timeout
    last_rto: float  # its duration at the latest timeout
    _rtt: RttEstimator
    _traits: SenderTraits

    def __init__(self, rtt: RttEstimator, traits: SenderTraits, time: float) -> None:
        self._rtt, self._traits = rtt, traits
        self.start_time = self.progress_time = time

    def restart(self, now: float, frame: int, capture_time: float) -> None:
        self.start_time, self.frame, self.capture_time = now, frame, capture_time

    def on_expiry(self, now: float) -> None:
        self._traits.has_rfc_rto = self._traits.has_rfc_rto or self._matches_rfc_minimum(now)
        self.in_backoff, self.last_rto = True, now - self.start_time

    def learn_minimum(self, now: float, record: SegmentRecord, is_timing_exact: bool) -> None:
        """Bound the minimum RTO by a timeout of `record`. The bound holds whichever ACKs were lost."""
        max_rto = now - min(record.send_time, self.progress_time)
        self._traits.has_short_rto = self._traits.has_short_rto or max_rto < RFC_MIN_RTO_S / 2
        if is_timing_exact:
            self._rtt.limit_rto(max_rto)

    def estimate_rto(self, now: float) -> float:
        """Return the RTO, without backoff, of a timer that expires at `now`."""
        if self.has_rfc_minimum(now):
            return max(RFC_MIN_RTO_S, self._rtt.get_rfc_rto())
        return self._rtt.get_linux_rto()

    def has_rfc_minimum(self, now: float) -> bool:
        traits = self._traits
        if traits.has_short_rto or traits.has_rack or traits.has_tail_probes:
            return False
        return traits.has_rfc_rto or traits.lacks_options or self._matches_rfc_minimum(now)

    def count_expirations(self, now: float, idle_s: float, probe_timeout_s: float) -> int:
        """Count the expirations, with backoff, before the one at `now`. `probe_timeout_s` is 0 if no probe was due."""
        rto = max(self.estimate_rto(now), 2 * self.last_rto if self.in_backoff else 0.0)
        count: int = 0
        if probe_timeout_s:
            count += idle_s > probe_timeout_s + (1 - RTO_TOLERANCE) * rto
            idle_s -= 2 * self._rtt.srtt
        while idle_s > rto + (1 - RTO_TOLERANCE) * 2 * rto > 0:
            idle_s, rto, count = idle_s - rto, 2 * rto, count + 1
        return count

    def _matches_rfc_minimum(self, now: float) -> bool:
        """Return whether it ran for 1, 3, 7, ... times `RFC_MIN_RTO_S`, although the RTT allows a shorter RTO."""
        if self._rtt.get_linux_rto() > (1 - RTO_TOLERANCE) * RFC_MIN_RTO_S:
            return False
        for backoff_count in range(MAX_MATCHED_BACKOFFS):
            if abs(now - self.progress_time - ((2 << backoff_count) - 1) * RFC_MIN_RTO_S) < RFC_TIMER_ERROR_S:
                return True
        return False
