"""The frames of one connection as captured: no reordering, no clock correction and no inferred packets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow_ids import get_reverse_id
from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ABSENT, ACK, FIN, RST, SYN
from tcpforensics.common.source import Source
from tcpforensics.pipeline.packet_iterator import PacketIterator
from tcpforensics.pipeline.scan import Scan

SEQUENCE_SPACE = 1 << 32
IPV4_HEADER_BYTES, IPV6_HEADER_BYTES = 20, 40


class Frame(NamedTuple):
    number: int
    time_ns: int  # since the file's first frame
    from_sender: bool
    seq: int  # relative, like `ack` and `sacks`
    ack: int
    seq_raw: int
    ack_raw: int
    flags: int
    window: int  # scaled, if the scale is known
    window_raw: int
    payload_bytes: int
    header_bytes: int  # of TCP; includes IP options and extension headers, which are rare
    sacks: tuple[tuple[int, int], ...]

    @property
    def end(self) -> int:
        """The sequence number after the payload."""
        return self.seq + bool(self.flags & SYN) + self.payload_bytes

    @property
    def is_pure_ack(self) -> bool:
        return not self.payload_bytes and self.flags & (SYN | FIN | RST | ACK) == ACK


class SequenceUnwrapper:
    """Converts one direction's raw numbers to relative ones. As in Wireshark, the first byte after the SYN is 1."""

    def __init__(self) -> None:
        self._origin: int | None = None
        self._latest = 0

    def to_relative(self, raw: int, is_syn: bool = False) -> int:
        if self._origin is None:
            self._origin = raw - (not is_syn)
        half_space = SEQUENCE_SPACE // 2
        self._latest += (raw - self._origin - self._latest + half_space) % SEQUENCE_SPACE - half_space
        return self._latest


def read_frames(sources: Sequence[Source], query: Query, flow: FlowResult) -> list[Frame]:
    """Read `sources` again, and return the frames of both directions of `flow`, which came from the same `query`."""
    scan = Scan(sources, replace(query, events=False, packets=False), lambda _: None)
    flow_ids = (get_reverse_id(flow.id), flow.id)  # indexed by `from_sender`, like the next two
    shifts = [0 if track.window_scale == ABSENT else track.window_scale for track in (flow.peer, flow.track)]
    unwrappers = (SequenceUnwrapper(), SequenceUnwrapper())
    frames: list[Frame] = []

    def collect_frames() -> None:
        packets = PacketIterator(scan.reader, scan.tracker)
        while packets.next_packet():
            segment, flow_id = packets.segment, packets.flow.recorder.flow_id
            if flow_id not in flow_ids or not segment.is_tcp:
                continue
            from_sender, is_syn = flow_id == flow.id, bool(segment.flags & SYN)
            to_peer_relative = unwrappers[not from_sender].to_relative
            edges = ((segment.get_sack_left(i), segment.get_sack_right(i)) for i in range(segment.sack_count))
            frame = Frame(
                number=segment.frame,
                time_ns=segment.time_ns - scan.reader.first_time_ns,
                from_sender=from_sender,
                seq=unwrappers[from_sender].to_relative(segment.seq, is_syn),
                ack=to_peer_relative(segment.ack) if segment.flags & ACK else 0,
                seq_raw=segment.seq,
                ack_raw=segment.ack,
                flags=segment.flags,
                window=segment.window << (0 if is_syn else shifts[from_sender]),  # RFC 7323 §2.2
                window_raw=segment.window,
                payload_bytes=segment.payload_len,
                header_bytes=segment.ip_header_bytes - (IPV6_HEADER_BYTES if segment.is_ipv6 else IPV4_HEADER_BYTES),
                sacks=tuple((to_peer_relative(left), to_peer_relative(right)) for left, right in edges),
            )
            frames.append(frame)

    scan.run(collect_frames)
    return frames
