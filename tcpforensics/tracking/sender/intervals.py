# cython: language_level=3
"""Partitions a flow's duration into round trips of sending and the waits between them."""

from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ, UNSET_TIME
from tcpforensics.tracking.event_kinds import NEW_DATA, RTO_RETRANSMIT, TAIL_LOSS_PROBE
from tcpforensics.tracking.records import SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.coalesced_frames import CoalescedFrameSampler
from tcpforensics.tracking.sender.recovery_episodes import RecoveryEpisodeTracker
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender.window import ReceiveWindow
from tcpforensics.tracking.sender_states import (
    AWAITING_APPLICATION,
    AWAITING_DELAYED_ACK,
    AWAITING_LOST_ACK,
    AWAITING_PEER,
    AWAITING_TIMER,
    AWAITING_WINDOW,
    CONNECTING,
    RECEIVING,
    SENDING,
)
from tcpforensics.tracking.thresholds import MIN_DELAYED_ACK_S
from tcpforensics.tracking.timing import RttEstimator

INTERVAL_BATCH_SIZE = 1024  # bounds memory use
MAX_ACK_RESPONSE_S = 0.002  # a kernel responds to an ACK within this time, including timing error
MAX_BURST_GAP_S = 0.0002  # between segments of one burst
FAST_ACK_RATIO = 1.5  # to the previous round's rate; beside one equal flow, adjacent segments leave the link at 2
MIN_REFILL_GAP_S = 0.001  # a shorter gap adds under one segment to a token bucket of 10 Mbit/s
MAX_BURST_STARTS = 4096  # a policer is detectable from far fewer
MAX_IDLE_RTOS = 2.0  # a longer idle time implies a timeout, even if the retransmission is uncaptured
SHORT_SEGMENT_RATIO = 0.9  # of the MSS; a one-segment write may be slightly smaller if options vary


class SenderInterval(Native):
    """One round trip of sending, or one wait. A flow's intervals partition its duration."""

    kind: int
    start: float
    end: float
    first_frame: int
    last_frame: int
    sent_bytes: int  # includes retransmissions
    retransmitted_bytes: int
    delivered_bytes: int
    fast_acked_bytes: int  # by ACKs whose spacing exceeds the previous round's rate by `FAST_ACK_RATIO`
    prior_delivered_bytes: int  # cumulative over the flow; set by the timeline
    segments: int
    short_segments: int
    ended_short: bool  # the last new segment was below the MSS, so the send buffer was empty
    max_bytes_in_flight: int
    cwnd: float
    min_usable_window: int  # measured after each send
    rwnd: int  # at `min_usable_window`; in a wait for the window, its minimum
    rwnd_peak_ratio: float  # `rwnd` over the maximum advertised so far
    window_scale: int  # inferred, if the handshake was not captured
    min_rtt: float
    rtt_samples: int
    max_ack_gap: float
    last_send_time: float
    trailing_rtt_samples: int  # from the ACKs that drained the flight with nothing more sent
    burst_count: int
    ack_clocked_bursts: int  # bursts triggered by an ACK
    max_burst_segments: int
    in_recovery: bool
    reduction_count: int  # episodes so far
    in_transaction: bool  # the peer sent data directly before or after
    drained: bool  # ended with no bytes in flight


class IntervalRecorder(Native):
    completed: list[SenderInterval]  # not yet returned by `pop_batch`
    is_full: bool
    now: float
    discarded_segments: int  # retransmitted because the receiver retracted its window
    burst_starts: FloatArray | None  # sequence numbers of new data after a gap in time; None until a retransmission
    coalesced_frames: CoalescedFrameSampler | None  # None until a frame holds several segments

    _current: SenderInterval
    _scoreboard: Scoreboard
    _window: ReceiveWindow
    _rtt: RttEstimator
    _episodes: RecoveryEpisodeTracker
    _frame: int
    _first_send_time: float  # in the current round
    _last_send_time: float
    _last_new_data_time: float  # kept only with `burst_starts`
    _last_ack_time: float
    _busy_since: float
    _fast_ack_rate: float  # bytes/s
    _data_end: int
    _burst_segments: int
    _ended_short: bool
    _drained_at: float  # UNSET_TIME while data is in flight
    _drain_ack_time: float  # when the ACK that drained the flight was captured
    _last_timeout_time: float  # when the latest timer's retransmission was captured
    _ack_was_delayed: bool
    _only_last_ack_was_late: bool  # so no queue delayed it
    _retracted_end: int  # SND.MAX when the window last closed over data in flight
    _min_closed_window: int  # since `_drained_at`
    _zero_window_end: float
    _peer_data_start: float  # since this side's last send; UNSET_TIME if the peer sent no data
    _peer_data_end: float

    def __init__(self, scoreboard: Scoreboard, window: ReceiveWindow, episodes: RecoveryEpisodeTracker) -> None:
        self._scoreboard, self._window, self._rtt, self._episodes = scoreboard, window, episodes.rtt, episodes
        self.completed = []
        self._peer_data_start, self._zero_window_end = UNSET_TIME, -UNSET_TIME
        self._last_timeout_time = -UNSET_TIME

    def start_recording(self, frame: int, first_syn_time: float, last_syn_time: float, established_time: float) -> None:
        """Record the handshake's intervals. Without a handshake, all three times are the first packet's."""
        self._frame, self.now = frame, established_time
        self._open_interval(AWAITING_TIMER, first_syn_time)
        self._switch_interval(CONNECTING, last_syn_time)
        self._switch_interval(SENDING, established_time)
        self._drained_at = self._last_ack_time = self._busy_since = established_time
        self._last_send_time, self._ended_short = -UNSET_TIME, True

    def pop_batch(self) -> list[SenderInterval]:
        batch, self.completed, self.is_full = self.completed, [], False
        return batch

    def on_peer_data(self, arrival_time: float) -> None:
        self._peer_data_start, self._peer_data_end = min(self._peer_data_start, arrival_time), arrival_time

    def on_send(self, packet: SegmentRecord, length: int, segments: int, kind: int, mss: int) -> None:
        now = max(packet.send_time, self.now)
        if self._current.kind == AWAITING_WINDOW and self._drained_at == UNSET_TIME:
            if self._window.advertised:
                self._switch_interval(SENDING, now)
        elif kind == RTO_RETRANSMIT or kind == TAIL_LOSS_PROBE:
            self._record_timer_wait(packet, now)
        elif self._drained_at < UNSET_TIME:
            self._resume_sending(now, packet.frame, length < mss)
        if segments > 1 or kind != NEW_DATA:
            self._track_discards(packet.start, length, segments, kind)
        if self.burst_starts is not None or kind != NEW_DATA:
            self._record_burst_start(packet, kind)
        self._count_send(now, length, segments, kind, mss)
        self.now = self._last_send_time = now
        self._frame, self._data_end = packet.frame, max(self._data_end, packet.start + length)
        self._drained_at = UNSET_TIME if self._scoreboard.snd_una < self._data_end else now
        self._peer_data_start = UNSET_TIME

    def on_uncaptured_flight(self, send_time: float) -> None:
        """End the idle period at `send_time`, for a flight of which only the retransmission was captured."""
        if self._drained_at < UNSET_TIME:
            self._resume_sending(max(send_time, self.now), self._frame, False)

    def on_ack(self, ack: AckRecord, arrival_time: float, rtt: float, mss: int) -> None:
        scoreboard, interval = self._scoreboard, self._current
        now = self.now = max(arrival_time, self.now)
        if ack.has_data:
            self.on_peer_data(now)
        if self._drained_at < UNSET_TIME:
            is_closed = self._window.is_closed(mss)
            self._min_closed_window = min(self._min_closed_window, self._window.get_size())
            if self._zero_window_end == UNSET_TIME and not is_closed:
                self._zero_window_end = now
            elif self._zero_window_end < UNSET_TIME and is_closed and self._last_send_time == -UNSET_TIME:
                self._drained_at, self._zero_window_end = now, UNSET_TIME  # the capture begins with the receiver's ACKs
            return
        idle_s = now - max(self._last_ack_time, self._last_send_time)
        prior_ack_delay = self._last_ack_time - self._last_send_time
        if self._rtt.srtt and idle_s > MAX_IDLE_RTOS * self._rtt.get_linux_rto() and interval.kind == SENDING:
            self._switch_interval(AWAITING_TIMER, max(self._last_ack_time, self._busy_since))
            self._switch_interval(SENDING, now)
            interval = self._current
        interval.delivered_bytes += scoreboard.newly_delivered
        if scoreboard.newly_delivered > self._fast_ack_rate * (now - self._last_ack_time):
            interval.fast_acked_bytes += scoreboard.newly_delivered
        interval.max_ack_gap = max(interval.max_ack_gap, now - max(self._last_ack_time, interval.start))
        self._last_ack_time, self._frame = now, ack.frame
        if rtt > 0:
            interval.min_rtt = min(interval.min_rtt, rtt)
            interval.rtt_samples += 1
        if scoreboard.snd_una >= self._data_end:
            self._drained_at, self._drain_ack_time, interval.drained = now, ack.time, True
            self._min_closed_window = self._window.get_size()
            self._zero_window_end = UNSET_TIME if self._window.is_closed(mss) else -UNSET_TIME
            single_segment: bool = scoreboard.newly_acked < 2 * mss and not ack.has_data  # RFC 5681 §4.2
            self._ack_was_delayed = single_segment and rtt - self._rtt.stats.minimum > MIN_DELAYED_ACK_S
            self._only_last_ack_was_late = prior_ack_delay - self._rtt.stats.minimum < MIN_DELAYED_ACK_S
        elif not self._window.advertised and self._window.is_known:  # retracted, RFC 9293 §3.8.6
            self._retracted_end = self._data_end
            if interval.kind == SENDING:
                self._switch_interval(AWAITING_WINDOW, now)
        elif scoreboard.rack_xmit_time >= self._first_send_time and interval.kind == SENDING:
            self._switch_interval(SENDING, now)

    def finalize_intervals(self, last_packet_time: float) -> None:
        """Close the last interval. Time after the last data counts only for a zero window or a pending response."""
        end = self.now
        if self._drained_at < UNSET_TIME:
            end = self._drained_at
            if self._zero_window_end > end:
                end = min(self._zero_window_end, max(last_packet_time, end))
            elif self._peer_data_start < UNSET_TIME:
                end = max(end, self._peer_data_start)
            self._release_timer_waits()
            self._ack_was_delayed = False  # no data waited for it
            self._classify_idle(end, False)
        self._close_interval(end)

    def _record_timer_wait(self, packet: SegmentRecord, now: float) -> None:
        if self._drained_at < self._zero_window_end:
            self._resume_sending(min(self._zero_window_end, now), self._frame, False)
        timer_start = max(self._last_ack_time, self._busy_since) if self._window.is_known else self._last_send_time
        self._switch_interval(AWAITING_TIMER, timer_start)
        self._frame, self._last_timeout_time = packet.frame, packet.time
        self._switch_interval(SENDING, now)

    def _track_discards(self, start: int, length: int, segments: int, kind: int) -> None:
        if kind == NEW_DATA:
            if self.coalesced_frames is None:
                self.coalesced_frames = CoalescedFrameSampler()
            self.coalesced_frames.on_frame(start, start + length, self._scoreboard.snd_una)
        elif start < self._retracted_end:
            self.discarded_segments += segments
        elif self.coalesced_frames is not None:
            self.coalesced_frames.on_retransmission(start, start + length)

    def _record_burst_start(self, packet: SegmentRecord, kind: int) -> None:
        if self.burst_starts is None:
            self.burst_starts = FloatArray()
        if kind == NEW_DATA:
            if packet.time - self._last_new_data_time > MIN_REFILL_GAP_S and self.burst_starts.size < MAX_BURST_STARTS:
                self.burst_starts.append(packet.start)
            self._last_new_data_time = packet.time

    def _release_timer_waits(self) -> None:
        """Reclassify the timers that expired after the ACK of a whole message was captured: they delayed nothing."""
        if self._last_timeout_time <= self._drain_ack_time or not self._ended_short:
            return
        self._last_timeout_time = -UNSET_TIME
        for index in range(len(self.completed) - 1, 0, -1):
            interval: SenderInterval = self.completed[index]
            earlier: SenderInterval = self.completed[index - 1]
            if interval.end <= self._drain_ack_time:
                break
            if interval.kind == AWAITING_TIMER:
                interval.kind = AWAITING_LOST_ACK
                if earlier.kind == SENDING:  # it keeps the message's round trip
                    round_trip_end = self._drain_ack_time + self._rtt.stats.minimum
                    round_trip_end = min(round_trip_end, interval.start + self._rtt.stats.minimum + MAX_ACK_RESPONSE_S)
                    earlier.end = interval.start = min(max(interval.start, round_trip_end), interval.end)
                    earlier.drained = True

    def _resume_sending(self, now: float, frame: int, small_write: bool) -> None:
        if now - self._drained_at > MAX_ACK_RESPONSE_S or self._peer_data_start < UNSET_TIME:
            self._release_timer_waits()  # else the timer held this data back
        self._classify_idle(now, small_write)
        self._frame = frame
        self._switch_interval(SENDING, now)
        self._current.in_transaction = self._peer_data_start < UNSET_TIME
        self._busy_since = now

    def _count_send(self, now: float, length: int, segments: int, kind: int, mss: int) -> None:
        interval, window, scoreboard = self._current, self._window, self._scoreboard
        if not interval.sent_bytes:
            self._first_send_time = now
        interval.sent_bytes += length
        interval.last_send_time = now
        interval.segments += segments
        if now - self._last_send_time > MAX_BURST_GAP_S:
            self._burst_segments = 0
            interval.burst_count += 1
            interval.ack_clocked_bursts += now - self._last_ack_time < MAX_ACK_RESPONSE_S
        self._burst_segments += segments
        interval.max_burst_segments = max(interval.max_burst_segments, self._burst_segments)
        interval.cwnd = max(interval.cwnd, self._episodes.cwnd)
        interval.in_recovery = interval.in_recovery or self._episodes.current is not None
        if kind != NEW_DATA:
            interval.retransmitted_bytes += length
            return
        last_length = length - (segments - 1) * mss
        self._ended_short = interval.ended_short = last_length < mss
        interval.short_segments += last_length < SHORT_SEGMENT_RATIO * mss
        interval.max_bytes_in_flight = max(interval.max_bytes_in_flight, scoreboard.snd_max - scoreboard.snd_una)
        usable_window = window.compute_usable(scoreboard.snd_max)
        if window.is_known and usable_window < interval.min_usable_window:
            interval.min_usable_window, interval.rwnd = usable_window, window.get_size()
            interval.window_scale, interval.rwnd_peak_ratio = window.window_scale, window.get_peak_ratio()

    def _classify_idle(self, now: float, small_write: bool) -> None:
        """Attribute the time from `_drained_at` to `now`, during which no data was in flight."""
        start = self._drained_at
        if self._zero_window_end > start:
            self._switch_interval(AWAITING_WINDOW, start)
            self._current.rwnd = self._min_closed_window
            start = min(self._zero_window_end, now)
        elif self._peer_data_start < UNSET_TIME:
            self._current.in_transaction = True
            if self._current.segments == self._burst_segments and self._rtt.stats.count:  # else it may be queueing
                start = min(start, self._last_send_time + self._rtt.stats.minimum + MAX_ACK_RESPONSE_S)
            if self._peer_data_start > start + MAX_ACK_RESPONSE_S:
                self._switch_interval(AWAITING_PEER, start)
            start = max(start, self._peer_data_start)
            if self._peer_data_end > start:
                self._switch_interval(RECEIVING, start)
                start = self._peer_data_end
        elif now - start < MAX_ACK_RESPONSE_S and self._was_held_by_delayed_ack(small_write):
            self._switch_interval(AWAITING_DELAYED_ACK, self._last_send_time)  # RFC 896
            return
        max_pacing_gap_s = 0.0 if self._ended_short else self._rtt.stats.minimum
        if now - start > MAX_ACK_RESPONSE_S + max_pacing_gap_s:
            self._switch_interval(AWAITING_APPLICATION, start)
            self._current.in_transaction = self._peer_data_start < UNSET_TIME
            if now - start > self._rtt.get_linux_rto():
                self._episodes.restart_after_idle()

    def _was_held_by_delayed_ack(self, small_write: bool) -> bool:
        """Full segments wait too, if their writer blocks until its previous write is acknowledged."""
        if not (self._ack_was_delayed and self._ended_short):
            return False
        was_window_open: bool = self._current.min_usable_window > 0 and not self._current.in_recovery
        return small_write or (self._only_last_ack_was_late and was_window_open)

    def _switch_interval(self, kind: int, time: float) -> None:
        time = max(time, self._current.start)
        self._close_interval(time)
        self._open_interval(kind, time)

    def _open_interval(self, kind: int, time: float) -> None:
        interval: SenderInterval = SenderInterval()
        interval.kind, interval.start, interval.first_frame = kind, time, self._frame
        interval.min_usable_window, interval.min_rtt = UNSET_SEQ, UNSET_TIME
        interval.reduction_count = self._episodes.reduction_count
        self._current, self._first_send_time = interval, UNSET_TIME

    def _close_interval(self, time: float) -> None:
        interval = self._current
        interval.end, interval.last_frame = max(time, interval.start), max(self._frame, interval.first_frame)
        if interval.kind == SENDING and not interval.sent_bytes and self.completed:
            earlier: SenderInterval = self.completed[len(self.completed) - 1]
            if earlier.kind == SENDING or not interval.delivered_bytes:  # only that round's last ACKs
                _merge_intervals(earlier, interval)
                return
        if interval.end > interval.start or interval.sent_bytes:
            if interval.delivered_bytes and interval.end > interval.start:
                self._fast_ack_rate = FAST_ACK_RATIO * interval.delivered_bytes / (interval.end - interval.start)
            self.completed.append(interval)
            self.is_full = len(self.completed) >= INTERVAL_BATCH_SIZE


def _merge_intervals(earlier: SenderInterval, later: SenderInterval) -> None:
    earlier.end, earlier.last_frame = later.end, later.last_frame
    earlier.delivered_bytes += later.delivered_bytes
    earlier.max_ack_gap = max(earlier.max_ack_gap, later.max_ack_gap)
    if earlier.kind == SENDING:
        earlier.trailing_rtt_samples += later.rtt_samples
        earlier.drained = earlier.drained or later.drained
        earlier.in_transaction = earlier.in_transaction or later.in_transaction
