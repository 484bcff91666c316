"""The episodes table: loss recoveries and ECN-triggered cwnd reductions."""

from collections.abc import Iterator

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.export.tables import FLOW_KEY, Category, Column, Table
from tcpforensics.tracking.event_kinds import EVENT_NAMES

EPISODES = Table(
    "episodes",
    *FLOW_KEY,
    Column("episode", int | None, "", "The episode's number in its flow; null for an ECN-triggered reduction."),
    Column("trigger", Category, "", "The event that began the episode."),
    Column("start_s", float, "s", "The start, relative to the first frame."),
    Column("end_s", float | None, "s", "The end; null if the capture ends first."),
    Column("first_frame", int, "", "The frame that began the episode."),
    Column("last_frame", int | None, "", "The frame that ended the episode."),
    Column("resent_segments", int, "segments", "Retransmissions."),
    Column("needless_segments", int, "segments", "Spurious retransmissions."),
    Column("timeouts", int, "", "RTO expirations."),
    Column("undone", bool, "", "Whether the ACKs showed that nothing was lost."),
    Column("cwnd_before", float | None, "segments", "The estimated cwnd before the episode."),
    Column("cwnd_after", float | None, "segments", "The estimated cwnd after the episode."),
)


def iter_episode_rows(flow: FlowResult) -> Iterator[tuple[object, ...]]:
    for episode in flow.episodes:
        key = flow.stream, flow.src, flow.dst, episode.number or None, EVENT_NAMES[episode.kind]
        end, last_frame = (episode.end, episode.last_frame) if episode.finished else (None, None)
        counts = episode.retransmitted_segments, episode.spurious_segments, episode.timeouts
        cwnds = episode.cwnd_before or None, episode.cwnd_after or None
        yield *key, episode.start, end, episode.first_frame, last_frame, *counts, episode.undone, *cwnds
