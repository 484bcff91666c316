# cython: language_level=3
"""Queues ACKs until their arrival time at the sender, so that events are replayed in the sender's order."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.containers import RingBuffer
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.records import SegmentRecord
from tcpforensics.tracking.timing import HalfRtt, TsvalClock

JITTER_S = 0.0005  # an ACK's delay may be below the minimum so far by this much
JITTER_RATIO = 0.03  # plus this fraction of the minimum
STALE_TSECR_THRESHOLD = 3  # consecutive new segments not echoing an overdue ACK: only data is echoed (RFC 1323 §3.4)
MAX_ACK_AGE_S = 20.0  # no data sent before an ACK of this age is still in transit
MAX_UNECHOED_ACKS = 1024  # one per tick of the receiver's clock: 1 s at the usual rate
MAX_QUEUED_ACKS = 1 << 16  # exceeds the ACKs of one RTT in the fastest flows


class AckRecord(Native):
    """An ACK in transit from the capture point to the sender."""

    frame: int
    time: float
    ack: int
    highest_acked_seq: int  # cumulatively or by SACK
    window: int  # scaled, if the scale is known
    same_window: bool  # equal to the previous ACK's
    tsval: int
    tsecr: int
    updates_ts_recent: bool  # RFC 7323 §4.3: the sender must echo its TSval from now on
    is_pure: bool  # no data, SYN, FIN or MPTCP signal: may count as a duplicate (RFC 5681 §2, RFC 8684 §3)
    has_data: bool
    is_reset: bool  # a middlebox may have sent it, so it gives no RTT sample
    ece: bool  # ECN-Echo
    block_count: int  # its SACK blocks are queued separately


class SackBlock(Native):
    left: int
    right: int
    is_dsack: bool  # RFC 2883 §4


class AckQueue(Native):
    size: int
    _acks: RingBuffer
    _blocks: RingBuffer
    _sender_side: HalfRtt
    _clock: TsvalClock
    _popped_tsval: int
    _head_time: float
    _last_pushed_ack: int
    _data_ack_count: int
    _stale_tsecr_count: int
    _unechoed: RingBuffer
    _tsecr: int  # the latest TSecr whose ACK was captured
    _tsecr_arrival_time: float

    def __init__(self, sender_side: HalfRtt, clock: TsvalClock) -> None:
        self._acks, self._blocks, self._unechoed = RingBuffer(AckRecord), RingBuffer(SackBlock), RingBuffer(AckRecord)
        self._sender_side, self._clock = sender_side, clock
        self._popped_tsval = self._tsecr = ABSENT
        self._tsecr_arrival_time = -UNSET_TIME

    def clear(self) -> None:
        self._acks.clear()
        self._blocks.clear()
        self._unechoed.clear()

    def push(self) -> AckRecord:
        ack: AckRecord = self._acks.push()
        self.size += 1
        return ack

    def push_block(self, left: int, right: int, is_dsack: bool) -> None:
        block: SackBlock = self._blocks.push()
        block.left, block.right, block.is_dsack = left, right, is_dsack

    def peek(self) -> AckRecord:
        ack: AckRecord = self._acks.get(0)
        return ack

    def pop(self) -> AckRecord:
        """Remove and return the oldest ACK. The record stays valid until the next `push`."""
        ack = self.peek()
        if ack.tsval != self._popped_tsval and ack.tsval != self._tsecr and not self._clock.is_confirmed:
            self._store_unechoed(ack)
        self._acks.pop()
        self.size -= 1
        if self.size:
            self._head_time = self.peek().time
        self._popped_tsval = ack.tsval
        return ack

    def _store_unechoed(self, ack: AckRecord) -> None:
        """Store `ack` to match a later TSecr: until the TSval clock is confirmed, ACKs may be popped too early."""
        if self._unechoed.size >= MAX_UNECHOED_ACKS:
            self._unechoed.pop()
        stored: AckRecord = self._unechoed.push()
        stored.tsval, stored.time = ack.tsval, ack.time

    def pop_block(self) -> SackBlock:
        block: SackBlock = self._blocks.get(0)
        self._blocks.pop()
        return block

    def may_be_echoed(self, tsecr: int) -> bool:
        """Several ACKs share a tick, so a `tsecr` equal to the last popped TSval proves nothing."""
        return self.size > 0 and tsecr != self._popped_tsval and tsecr != ABSENT

    def may_have_arrived(self, send_time: float) -> bool:
        """Return False if no queued ACK can have arrived by `send_time`: a fast path for most packets."""
        min_delay = (1 - JITTER_RATIO) * self._sender_side.get_min_rtt() - JITTER_S
        return self.size > 0 and send_time - self._head_time >= min_delay

    def try_coalesce(self, ack: int, time: float, tsval: int) -> bool:
        """Merge into the last queued ACK: of consecutive peer data with equal `ack`, only the first and last matter."""
        if self.size < 2 or self._data_ack_count < 2:
            return False
        last: AckRecord = self._acks.get(self.size - 1)
        if last.ack == ack and (tsval != last.tsval or tsval == ABSENT):
            last.time, last.tsval = time, tsval
        return last.ack == ack

    def commit_push(self, ack: AckRecord) -> None:
        self._data_ack_count = self._data_ack_count + 1 if ack.has_data and ack.ack == self._last_pushed_ack else 0
        self._last_pushed_ack = ack.ack
        if self.size == 1:
            self._head_time = ack.time

    def is_next_echoed(self, tsecr: int, time: float) -> bool:
        """Return whether `tsecr`, which passed `may_be_echoed`, proves that the oldest queued ACK had arrived."""
        ack = self.peek()
        if ack.tsval == ABSENT:
            return False
        if ack.tsval != tsecr:
            return subtract_serial(ack.tsval, tsecr) < 0
        self._record_echo(ack, time)
        return True

    def _record_echo(self, ack: AckRecord, time: float) -> None:
        self._sender_side.add_sample(ack.time, time)
        self._tsecr, self._tsecr_arrival_time = ack.tsval, ack.time + self._sender_side.get_min_rtt()
        self._stale_tsecr_count = 0

    def get_arrival_time(self, tsecr: int, time: float) -> float:
        """Return when the ACK echoed by `tsecr` reached the sender; unset if evicted, as for a reordered packet."""
        while self._unechoed.size and tsecr != ABSENT:
            stored: AckRecord = self._unechoed.get(0)
            if subtract_serial(stored.tsval, tsecr) > 0:
                break
            self._unechoed.pop()
            if stored.tsval == tsecr:
                self._record_echo(stored, time)
        return self._tsecr_arrival_time if tsecr == self._tsecr else -UNSET_TIME

    def has_arrived(self, ack: AckRecord, packet: SegmentRecord, tsecr: int, is_new: bool, tolerance_s: float) -> bool:
        delay = self._sender_side.get_min_rtt()
        overdue_s = packet.send_time - ack.time - delay
        if overdue_s < -JITTER_S - JITTER_RATIO * delay - tolerance_s:
            return False
        if tsecr == ABSENT or not ack.updates_ts_recent or ack.tsval == tsecr or tsecr != self._popped_tsval:
            return True
        if is_new and overdue_s > 2 * self._clock.tick + delay:
            self._stale_tsecr_count += 1
        return self._stale_tsecr_count >= STALE_TSECR_THRESHOLD

    def is_over_limit(self, time: float) -> bool:
        return self.size > MAX_QUEUED_ACKS or (self.size > 0 and time - self._head_time > MAX_ACK_AGE_S)
