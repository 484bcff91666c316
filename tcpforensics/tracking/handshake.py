# cython: language_level=3
"""Tracks the options negotiated in the handshake, and its half RTTs, which locate the capture point."""

from tcpforensics.capture.flags import ABSENT, ACK, AE, CWR, ECE
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.sender.sender import Sender

TIMESTAMP_OPTION_BYTES = 12  # in every segment, padding included (RFC 7323 appendix A)
ACE_SHIFT = 6  # AE, CWR and ECE form a 3-bit counter of congestion marks (RFC 9768 §3.2.2)
ACE_MASK = 7
INITIAL_ACE = 5


class HandshakeTracker(Native):
    rtt: float  # 0 unless both half RTTs were sampled
    completion_time: float  # capture time of the final ACK
    classic_ecn: bool
    accurate_ecn: bool
    ecn_echo_frame: int  # the latest packet that reported a congestion mark
    _has_syn_ack: bool
    _even_flow_ace: int  # the latest ACE counter of each direction, by flow ID; ABSENT if unknown
    _odd_flow_ace: int
    _syn_ack_delay: float

    def __init__(self) -> None:
        self.completion_time = self._syn_ack_delay = UNSET_TIME
        self.classic_ecn = True  # assumed until a SYN-ACK is seen

    def on_syn(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        flow.on_syn(segment, time)
        if segment.flags & ACK:
            self._negotiate_ecn(flow, peer)
            if flow.syn_frame == segment.frame:
                self._syn_ack_delay = self._sample_half_rtt(peer, flow, segment, time)
        self._negotiate_options(flow, peer)
        self._negotiate_options(peer, flow)

    def on_ack(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        """Complete the handshake on the first ACK of a SYN-ACK."""
        if not peer.syn_flags & ACK:
            return
        self.completion_time = time
        ack_delay = self._sample_half_rtt(peer, flow, segment, time)
        if self._syn_ack_delay < UNSET_TIME and ack_delay < UNSET_TIME:
            self.rtt = self._syn_ack_delay + ack_delay

    def detect_ecn_echo(self, flow: Flow, peer: Flow, segment: Segment) -> bool:
        """Return whether `segment` reports a congestion mark: by ECE, or by an increment of the ACE counter."""
        if segment.flags & AE and self.classic_ecn and not self._has_syn_ack:  # only Accurate ECN uses this bit
            self.classic_ecn, self.accurate_ecn = False, True
            self._even_flow_ace = self._odd_flow_ace = ABSENT
        is_echo: bool = self.classic_ecn and segment.flags & ECE != 0
        if self.accurate_ecn:
            is_echo = self._update_ace(flow, peer, segment)
        if is_echo:
            self.ecn_echo_frame = segment.frame
        return is_echo

    def start_intervals(self, sender: Sender, flow: Flow, peer: Flow, frame: int, time: float) -> None:
        """Start recording the intervals of `flow` at the first SYN, in the sender's time base."""
        if not (flow.counters.syns and peer.counters.syns and self.completion_time <= time):
            sender.intervals.start_recording(frame, time, time, time)
            return
        delay = flow.half_rtt.get_min_rtt() if flow.syn_flags & ACK else 0.0
        established = min(self.completion_time + delay, time)
        open_time = min(min(flow.syn_time, peer.syn_time) + delay, established)
        retry_duration = max(flow.last_syn_time - flow.syn_time, peer.last_syn_time - peer.syn_time)
        last_syn_time = min(open_time + retry_duration, established)
        sender.intervals.start_recording(min(flow.syn_frame, peer.syn_frame), open_time, last_syn_time, established)

    def _negotiate_ecn(self, server: Flow, client: Flow) -> None:
        """Read the ECN mode from the SYN-ACK (RFC 3168 §6.1.1, RFC 9768 §3.1.1). All three bits mean a reflection."""
        reply = server.syn_flags & (AE | CWR | ECE)
        is_offered: bool = not client.syn_frame or client.syn_flags & AE != 0
        self.classic_ecn, self._has_syn_ack = reply == ECE, True
        self.accurate_ecn = is_offered and reply & (AE | CWR) != 0 and reply != AE | CWR | ECE
        self._even_flow_ace = self._odd_flow_ace = INITIAL_ACE

    def _update_ace(self, flow: Flow, peer: Flow, segment: Segment) -> bool:
        """Store the ACE counter of `segment`, and return whether it has changed."""
        ack = peer.unwrap_seq(segment.ack)
        # RFC 9768 §3.2.2.1: the ACK of the SYN-ACK holds that packet's ECN field instead.
        if ack < peer.snd_una or (self._has_syn_ack and ack <= 1 and not segment.sack_count):
            return False
        ace: int = segment.flags >> ACE_SHIFT & ACE_MASK
        previous: int = self._odd_flow_ace if flow.recorder.flow_id & 1 else self._even_flow_ace
        if flow.recorder.flow_id & 1:
            self._odd_flow_ace = ace
        else:
            self._even_flow_ace = ace
        return previous != ABSENT and ace != previous

    def _sample_half_rtt(self, syn_sender: Flow, responder: Flow, segment: Segment, time: float) -> float:
        """Karn's algorithm: a retransmitted SYN gives no sample unless TSecr identifies the copy (RFC 6298 §3)."""
        is_echoed: bool = segment.tsecr != ABSENT and segment.tsecr == syn_sender.last_syn_tsval
        syn_time = syn_sender.last_syn_time
        if not syn_sender.syn_frame or time < syn_time or (syn_sender.counters.syns > 1 and not is_echoed):
            return UNSET_TIME
        return time - syn_time if responder.half_rtt.add_sample(syn_time, time) else UNSET_TIME

    def _negotiate_options(self, flow: Flow, peer: Flow) -> None:
        if _omits_window_scale(flow) or _omits_window_scale(peer):
            flow.window_scale = 0  # RFC 7323 §2.2: both SYNs must carry the option
        elif flow.syn_frame and flow.advertised_window_scale != ABSENT and (peer.syn_frame or flow.syn_flags & ACK):
            flow.window_scale = flow.advertised_window_scale
        if peer.syn_frame and peer.advertised_mss != ABSENT and flow.snd_max <= 1 + flow.syn_length:
            mss = peer.advertised_mss
            if flow.syn_frame and flow.advertised_mss != ABSENT:
                mss = min(mss, flow.advertised_mss)
            has_timestamps: bool = peer.uses_timestamps and (flow.uses_timestamps or not flow.syn_frame)
            option_bytes: int = TIMESTAMP_OPTION_BYTES if has_timestamps else 0  # RFC 9293 §3.7.1
            flow.mss_estimator.set_negotiated_mss(mss - option_bytes)


def _omits_window_scale(flow: Flow) -> bool:
    return flow.syn_frame > 0 and flow.advertised_window_scale == ABSENT and not flow.syn_options_truncated
