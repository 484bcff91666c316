# cython: language_level=3
"""Identifies the data that a sender retransmits in smaller segments after an ICMP "too big" (RFC 1191 §6.4)."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.tracking.records import SegmentRecord


class PathMtuReduction(Native):
    """One reported MTU. The sender may ignore it, so only a segment of a new size confirms the reduction."""

    mtu: int
    _prior_mss: int
    _first_frame: int  # of the first smaller retransmission; every transmission before it was too big

    def __init__(self, mtu: int, prior_mss: int) -> None:
        self.mtu, self._prior_mss, self._first_frame = mtu, prior_mss, UNSET_SEQ

    def match_retransmission(self, packet: SegmentRecord, record: SegmentRecord, is_timer_idle: bool) -> bool:
        """Return whether `packet` replaces `record` because of this MTU, and not because a timer expired."""
        if record.frame >= self._first_frame or is_timer_idle:
            return False
        has_new_size: bool = packet.end != record.end and (packet.end - packet.start) % self._prior_mss != 0
        if has_new_size and self._first_frame == UNSET_SEQ:
            self._first_frame = packet.frame
        return self._first_frame < UNSET_SEQ
