# cython: language_level=3
"""Decides whether the receiver of a reset accepts it."""

from tcpforensics.capture.flags import ABSENT, ACK, MAX_WINDOW_SCALE
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.timing import TIMING_ERROR_S


class OutOfWindowReset(Native):
    """A reset that its receiver should ignore. Some stacks do not, and the capture may have missed the window."""

    flow: Flow  # in whose name it came
    segment: Segment
    time: float

    def __init__(self, flow: Flow, segment: Segment, time: float) -> None:
        self.flow, self.segment, self.time = flow, Segment(), time  # the caller reuses `segment`
        self.segment.frame, self.segment.ttl, self.segment.flags = segment.frame, segment.ttl, segment.flags
        self.segment.seq, self.segment.ack, self.segment.ip_id = segment.seq, segment.ack, segment.ip_id

    def is_ignored(self, peer: Flow, time: float) -> bool:
        """Return whether a packet of `peer` at `time` was sent after the reset had reached it."""
        return time - self.time > 2 * peer.half_rtt.get_min_rtt() + TIMING_ERROR_S

    def is_obeyed(self, peer: Flow) -> bool:
        """Return whether `peer`, silent since the reset, left data to retransmit or to acknowledge."""
        return peer.data_end > peer.snd_una or self.flow.data_end > self.flow.snd_una


def is_reset_in_window(flow: Flow, peer: Flow, segment: Segment, seq: int) -> bool:
    """Apply RFC 9293 §3.5.3 to a reset from `flow`. It passes if the capture does not show the window of `peer`."""
    if flow.syn_frame and not peer.syn_frame and not flow.has_sent_ack:
        return True  # it answers an ACK of an earlier connection (RFC 9293 §3.5.1)
    if not peer.has_sent_ack:
        is_syn_sent: bool = peer.syn_frame > 0 and not flow.syn_frame and segment.flags & ACK != 0
        return not is_syn_sent or 1 <= peer.unwrap_seq(segment.ack) <= 1 + peer.syn_length
    is_scale_unknown: bool = peer.window_scale == ABSENT and not peer.window_in_syn
    window = peer.window << MAX_WINDOW_SCALE if is_scale_unknown else peer.get_scaled_window()
    # Stacks also accept the sequence number of a FIN that they have acknowledged.
    return flow.snd_una - 1 <= seq <= max(flow.snd_max, flow.snd_una + window)
