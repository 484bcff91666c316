# cython: language_level=3
"""Records that refer to each other. Sequence numbers are relative; times are seconds since the first frame."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME


class Retransmission(Native):
    """One retransmission, with the evidence for its classification."""

    kind: int
    start: int
    end: int
    segments: int
    frame: int
    time: float
    tsval: int
    earlier_frame: int  # 0 if the earlier transmission was not captured
    trigger_frame: int  # the ACK that triggered it, or the packet that started its timer
    delay: float  # since `trigger_frame`, in capture time
    duplicate_acks: int  # since the cumulative ACK last advanced
    spurious_segments: int
    dsacked_segments: int
    presumed_lost: bool  # spurious, and followed by another timeout retransmission
    previous: Retransmission | None  # of the same range
    attempt_count: int  # retransmissions of this range, including this one
    episode: RecoveryEpisode | None
    gap_record: SegmentRecord | None  # if the original is uncaptured: the packet that revealed the gap


class SegmentRecord(Native):
    """A byte range with one transmission history. If uncaptured, it has the metadata of the next packet."""

    start: int
    end: int
    frame: int
    time: float  # at the capture point
    send_time: float  # `time` minus the queueing delay before the capture point
    tsval: int
    ip_id: int
    captured: bool
    inferred_retransmit_time: float  # of an uncaptured retransmission; -UNSET_TIME if none
    sacked: bool
    sacked_until: int  # all bytes from `start` to here are SACKed
    retransmission: Retransmission | None  # the latest

    def is_original(self) -> bool:
        """Return whether no retransmission of this range is captured or inferred."""
        return self.retransmission is None and self.inferred_retransmit_time == -UNSET_TIME

    def get_last_send_time(self) -> float:
        return max(self.send_time, self.inferred_retransmit_time)

    def copy_metadata(self, other: SegmentRecord) -> None:
        self.frame, self.time, self.send_time = other.frame, other.time, other.send_time
        self.tsval, self.ip_id = other.tsval, other.ip_id


class RecoveryEpisode(Native):
    """One response to loss or ECN: from the first retransmission until all data then outstanding is ACKed."""

    number: int  # from 1; 0 for an ECN reduction without a retransmission
    kind: int  # of the first retransmission, or ECN_ECHO
    start: float
    end: float
    first_frame: int
    last_frame: int
    finished: bool
    undone: bool
    missing_start: int
    missing_end: int
    original_frame: int
    original_send_time: float
    first_duplicate_frame: int
    third_duplicate_frame: int
    retransmitted_segments: int
    spurious_segments: int
    timeouts: int
    partial_acks: int
    cwnd_before: float  # segments
    cwnd_after: float  # 0 until measured
    flight_segments: float  # from `missing_start` to SND.MAX, at the first retransmission
    rtt: float  # when the loss was first reported
    retransmit_delay: float  # since that report, minus the sender-side half RTT
