# cython: language_level=3
"""The result for one direction of a finished connection, read by reports, graphs and graders."""

from operator import methodcaller
from typing import Any, Final, TypeAlias

from tcpforensics.analysis.flow.attribution import Attribution
from tcpforensics.analysis.flow.causes import CAUSE_NAMES, IDLE, LIMITS
from tcpforensics.analysis.flow.timeline import TimelineInterval
from tcpforensics.common.native import Native
from tcpforensics.tracking.application import is_server_side
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.connection_table import ConnectionEntry
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.records import RecoveryEpisode
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.sender_states import SENDING

Value: TypeAlias = "int | float | str | bool | None"
MAX_EVIDENCE_FRAMES: Final = 5  # annotated so that uncompiled modules can import it


class CauseInterval(Native):
    """A time interval of a flow, in seconds from the capture's first frame. `cause` is a limit or "idle"."""

    cause: str
    start: float
    end: float
    first_frame: int
    last_frame: int

    def __init__(self, cause: str, start: float, end: float, first_frame: int, last_frame: int) -> None:
        self.cause, self.start, self.end, self.first_frame, self.last_frame = cause, start, end, first_frame, last_frame

    def get_duration(self) -> float:
        return self.end - self.start

    def to_dict(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "start": self.start,
            "end": self.end,
            "first_frame": self.first_frame,
            "last_frame": self.last_frame,
        }


def format_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_server(entry: ConnectionEntry, flow: Flow, peer: Flow, is_first: bool) -> bool:
    return is_server_side(flow, peer, is_first, entry.first_port < entry.second_port)


def get_attribution(entry: ConnectionEntry, flow: Flow, peer: Flow, is_first: bool) -> Attribution:
    if not isinstance(flow.analysis_state, Attribution):
        flow.analysis_state = Attribution(is_server(entry, flow, peer, is_first))
    return flow.analysis_state


class FlowResult(Native):
    """A read-only view of a finalized flow. Only `limit`, `bytes` and `active_seconds` are computed eagerly."""

    entry: ConnectionEntry
    connection: Connection
    is_first: bool  # its sender is the endpoint that was captured first
    track: Flow
    peer: Flow
    attribution: Attribution
    limit: str
    bytes: int
    active_seconds: float  # excludes idle and listening time
    cache: dict[str, Any]  # memoized metric values
    _src: str | None
    _src_host: str | None
    _dst_host: str | None

    def __init__(self, entry: ConnectionEntry, connection: Connection, is_first: bool) -> None:
        self.entry, self.connection, self.is_first = entry, connection, is_first
        self.track = connection.first_flow if is_first else connection.second_flow
        self.peer = connection.get_peer(self.track)
        self.attribution = get_attribution(entry, self.track, self.peer, is_first)
        self.limit = LIMITS[self.attribution.limit]
        self.bytes = self.track.count_payload_bytes()
        self.active_seconds = self.attribution.timeline.get_active_seconds()
        self.cache = {}

    @property
    def id(self) -> int:
        """The value in the events' `flow` column. See `flow_ids.py`."""
        return self.track.recorder.flow_id

    @property
    def stream(self) -> int:
        return self.connection.stream

    @property
    def src_host(self) -> str:
        if self._src_host is None:
            self._src_host = self.entry.format_address(self.is_first)
        return self._src_host

    @property
    def dst_host(self) -> str:
        if self._dst_host is None:
            self._dst_host = self.entry.format_address(not self.is_first)
        return self._dst_host

    @property
    def src_port(self) -> int:
        return self.entry.first_port if self.is_first else self.entry.second_port

    @property
    def dst_port(self) -> int:
        return self.entry.second_port if self.is_first else self.entry.first_port

    @property
    def src(self) -> str:
        if self._src is None:
            self._src = format_endpoint(self.src_host, self.src_port)
        return self._src

    @property
    def dst(self) -> str:
        return format_endpoint(self.dst_host, self.dst_port)

    @property
    def from_server(self) -> bool:
        return is_server(self.entry, self.track, self.peer, self.is_first)

    @property
    def base_rtt(self) -> float:
        """The end-to-end base RTT; 0 if either half RTT is unmeasured or below the capture clock's resolution."""
        sender_side, receiver_side = self.track.half_rtt, self.peer.half_rtt
        is_measured: bool = sender_side.is_measured and receiver_side.is_measured
        return max(0.0, sender_side.min_rtt + receiver_side.min_rtt) if is_measured else 0.0

    @property
    def shares(self) -> dict[str, float]:
        """Each cause's share of `active_seconds`, largest first. The shares sum to 1."""
        if self.active_seconds <= 0:
            return {self.limit: 1.0}
        timeline = self.attribution.timeline
        durations = [
            (timeline.get_seconds(cause), LIMITS[cause]) for cause in range(IDLE) if timeline.get_seconds(cause) > 0
        ]
        return {name: seconds / self.active_seconds for seconds, name in sorted(durations, reverse=True)}

    @property
    def timeline(self) -> list[CauseInterval]:
        return [_to_cause_interval(interval) for interval in self.attribution.timeline.intervals]

    @property
    def progress(self) -> list[tuple[float, int]]:
        """(time, cumulative bytes delivered) pairs, at most about 500."""
        timeline = self.attribution.timeline
        if not timeline.intervals:
            return []
        end = timeline.intervals[len(timeline.intervals) - 1].end
        return [*timeline.get_progress(), (end, timeline.get_delivered())]

    @property
    def rounds(self) -> list[SenderInterval]:
        """The rounds of `interval_blocks`, in time order."""
        return [interval for block in self.interval_blocks for interval in block if interval.kind == SENDING]

    @property
    def interval_blocks(self) -> list[list[SenderInterval]]:
        """Runs of consecutive intervals: the whole flow, or evenly spaced parts of it beyond about 3,000."""
        sample = self.attribution.sample
        return [self.attribution.first_intervals] if sample is None else sample.blocks

    @property
    def episodes(self) -> list[RecoveryEpisode]:
        """Loss recovery episodes, numbered from 1, and ECN reductions, numbered 0."""
        return self.track.sender.episodes.stored if self.track.sender else []

    def get_share(self, cause: int) -> float:
        """Return the share of `active_seconds` attributed to `cause`."""
        if self.active_seconds > 0:
            return self.attribution.timeline.get_seconds(cause) / self.active_seconds
        return 1.0 if self.attribution.limit == cause else 0.0

    def count_own_events(self, kind: int) -> int:
        """Count the events of `kind`, in wire-sized segments."""
        return self.track.recorder.count_segments(kind)

    def count_peer_events(self, kind: int) -> int:
        return self.peer.recorder.count_segments(kind)

    def get_reverse_flow(self) -> FlowResult:
        """Return the connection's other direction, even if it carried no data."""
        if self.peer.count_payload_bytes():  # `finalize_flows` has finalized it
            return FlowResult(self.entry, self.connection, not self.is_first)
        return _finalize_flow(self.entry, self.connection, not self.is_first)

    def find_evidence_frames(self, evidence: str) -> list[int]:
        """Return the first frames for `evidence`: an event (own, else the peer's), a cause, or "handshake"."""
        if evidence == "handshake":
            return sorted(filter(None, (self.track.syn_frame, self.peer.syn_frame)))
        if evidence == "reset" and (reset := self.connection.application.reset) is not None:
            return [reset.frame]  # later ones only answer data that was in flight
        if evidence in EVENT_NAMES:
            kind = EVENT_NAMES.index(evidence)
            counter = self.track.recorder.get_counter(kind) or self.peer.recorder.get_counter(kind)
            return sorted(counter.example_frames) if counter else []
        intervals = [interval for interval in self.timeline if interval.cause == evidence]
        intervals.sort(key=methodcaller("get_duration"), reverse=True)
        return sorted({interval.first_frame for interval in intervals[:MAX_EVIDENCE_FRAMES]})


def finalize_flows(entry: ConnectionEntry, connection: Connection) -> list[FlowResult]:
    """Finish the attribution of each direction that carried data, or else of the client's, and return the results."""
    first, second = connection.first_flow, connection.second_flow
    flows = [_finalize_flow(entry, connection, True)] if first.count_payload_bytes() else []
    if second.count_payload_bytes():
        flows.append(_finalize_flow(entry, connection, False))
    return flows or [_finalize_flow(entry, connection, not is_server(entry, first, second, True))]


def _finalize_flow(entry: ConnectionEntry, connection: Connection, is_first: bool) -> FlowResult:
    flow: Flow = connection.first_flow if is_first else connection.second_flow
    peer: Flow = connection.get_peer(flow)
    get_attribution(entry, flow, peer, is_first).finalize_causes(flow, peer)
    return FlowResult(entry, connection, is_first)


def _to_cause_interval(interval: TimelineInterval) -> CauseInterval:
    return CauseInterval(
        CAUSE_NAMES[interval.cause], interval.start, interval.end, interval.first_frame, interval.last_frame
    )
