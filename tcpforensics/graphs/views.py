"""Selects the time range of a graph."""

from collections.abc import Sequence

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.errors import InputError
from tcpforensics.graphs import PlotOptions
from tcpforensics.graphs.downsampling import PlotView
from tcpforensics.graphs.model import PlotData
from tcpforensics.metrics.transfer_values import get_connection_s, get_start_s
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT
from tcpforensics.tracking.records import RecoveryEpisode

MARGIN_FRACTION = 0.02  # of the time range, so that no marker overlaps an axis
MIN_VIEW_DURATION_S = 0.001  # a single packet still needs a nonzero axis range
MIN_ACTIVE_FRACTION = 0.5  # of the connection's lifetime; below it, leading and trailing idle time is trimmed
LOSS_MARGIN_RTTS = 0.4


def get_flow_view(flow: FlowResult, trim_idle: bool = True) -> PlotView:
    start, end = _get_lifetime(flow)
    active = [interval for interval in flow.timeline if interval.cause != "idle"]
    if trim_idle and active and 0 < active[-1].end - active[0].start < MIN_ACTIVE_FRACTION * (end - start):
        start, end = active[0].start, active[-1].end
    margin = max(MARGIN_FRACTION * (end - start), (MIN_VIEW_DURATION_S - (end - start)) / 2)
    return PlotView(start - margin, end + margin)


def get_episode_view(flow: FlowResult, episode: RecoveryEpisode) -> PlotView:
    """Return the view from the original transmission of the lost segment to the end of recovery."""
    start, end = min(episode.original_send_time, episode.start), episode.end
    rtt = max(episode.rtt, flow.attribution.link.base_rtt)
    margin = max(LOSS_MARGIN_RTTS * rtt, 2 * MARGIN_FRACTION * (end - start)) or MIN_VIEW_DURATION_S
    return PlotView(start - margin, end + margin)


def select_view(flows: Sequence[FlowResult], options: PlotOptions) -> PlotView:
    episode = None if options.loss is None else get_loss_episode(flows[0], options.loss)
    views = list(map(get_flow_view, flows)) if episode is None else [get_episode_view(flows[0], episode)]
    first, last = min(_get_lifetime(flow)[0] for flow in flows), max(_get_lifetime(flow)[1] for flow in flows)
    start = min(view.start for view in views) if options.start is None else options.start
    end = max(view.end for view in views) if options.end is None else options.end
    if start > last or end < first or start >= end:
        raise InputError(f"nothing to draw in that period: stream {flows[0].stream} runs from {first:g} to {last:g} s")
    if options.loss is None and options.start is None and options.end is not None:
        start = max(start, first - MARGIN_FRACTION * (end - first))  # the full flow's margin may far exceed the range
    if options.loss is None and options.end is None and options.start is not None:
        end = min(end, last + MARGIN_FRACTION * (last - start))
    return PlotView(start, max(end, start + MIN_VIEW_DURATION_S / 1000))


def get_loss_episode(flow: FlowResult, number: int) -> RecoveryEpisode:
    losses = [episode for episode in flow.episodes if episode.number]
    if not 1 <= number <= len(losses):
        reason = f"its losses are numbered 1 to {len(losses)}" if losses else "it has no retransmission after a loss"
        raise InputError(f"stream {flow.stream} has no loss {number}: {reason}")
    return losses[number - 1]


def find_cleanest_loss(flow: FlowResult) -> int:
    """Return the number of the episode nearest to the textbook's: one segment, three duplicate ACKs, no timeout."""

    def rank_episode(episode: RecoveryEpisode) -> tuple[float, ...]:
        is_irregular = episode.undone or not episode.finished or episode.kind != FAST_RETRANSMIT or episode.timeouts > 0
        is_early = not 0 < episode.third_duplicate_frame < episode.first_frame
        return is_irregular, episode.retransmitted_segments, is_early, not episode.original_frame

    losses = [episode for episode in flow.episodes if episode.number]
    return (min(losses, key=rank_episode) if losses else get_loss_episode(flow, 1)).number


def select_aligned_view(datasets: Sequence[PlotData], options: PlotOptions) -> PlotView:
    """Return the view of flows from several captures, in which each counts from its `time_origin`."""
    ends = [get_flow_view(plot_data.flow).end - plot_data.time_origin for plot_data in datasets]
    end = max(ends) if options.end is None else options.end
    start = -MARGIN_FRACTION * end if options.start is None else options.start
    if start >= min(end, max(ends)):
        raise InputError(f"nothing to draw in that period: the longest flow runs for {max(ends):.3g} s")
    return PlotView(start, end)


def _get_lifetime(flow: FlowResult) -> tuple[float, float]:
    return get_start_s(flow), get_start_s(flow) + get_connection_s(flow)
