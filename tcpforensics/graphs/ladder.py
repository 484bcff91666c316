"""The ladder diagram: two hosts, time increasing downwards, and one arrow per packet."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common import units
from tcpforensics.errors import InputError
from tcpforensics.graphs import PlotOptions, drawing, theme, views
from tcpforensics.graphs.captions import (
    MAX_UNFILTERED_CAPTIONS,
    Caption,
    build_captions,
    build_detailed_caption,
    is_notable,
)
from tcpforensics.graphs.drawing import FIGURE_WIDTH, FONT_SIZE, SMALL_FONT, get_line_properties
from tcpforensics.graphs.loss_packets import LossPackets, select_loss_packets
from tcpforensics.graphs.model import PlotData
from tcpforensics.metrics.path_values import get_min_rtt_ms
from tcpforensics.timeseries import ladder_packets
from tcpforensics.timeseries.ladder_packets import IdleGap, LadderPacket, build_ladder_packets
from tcpforensics.tracking import event_kinds

type TimeToY = Callable[[float], float]  # maps a time to inches below the top

DEFAULT_PACKET_COUNT = 48  # without a requested time range
MAX_PACKETS = 5000  # with a requested time range
MAX_STALLS = 2  # the second stall shows that it repeats
MAX_RTTS_PER_DIAGRAM = 600  # the layout's RTT is at least the time range divided by this
MIN_WAIT_RTTS = 0.3
MAX_GAP_RTTS = 4  # longer gaps are compressed to this

# Inches
CLIENT_X, SERVER_X, BRACKET_MARGIN, LEADER_LENGTH = 4.25, 6.75, 1.3, 0.3
LINE_HEIGHT, HEADER_HEIGHT, FOOTER_HEIGHT, MIN_HEIGHT, HEIGHT_PER_RTT, MAX_HEIGHT = 0.165, 0.5, 0.75, 3.2, 1.3, 8.0
ARROW_SPACING, DETAILED_LABEL_HEIGHT, MAX_STEP_HEIGHT = 0.045, 0.32, 0.8
LOST_ARROW_FRACTION = 0.7  # of the distance between the hosts

DATA = theme.PlotStyle("data", theme.BLUE, "line")
PURE_ACK = theme.PlotStyle("ACK", theme.GREEN, "line", 0.9, dash="dash")
DUPLICATE_ACK = theme.PlotStyle("duplicate ACK", theme.PURPLE, "line", 1.0, dash="dot")
RETRANSMISSION = theme.PlotStyle("retransmission", theme.VERMILION, "line", 1.7)
CONTROL = theme.PlotStyle("SYN, FIN or reset", theme.BLACK, "line", 0.9)
WAIT = theme.PlotStyle("a host waits", theme.ORANGE, "line", 5.0)
LOST = theme.PlotStyle("lost", theme.VERMILION, "marks", 9, "x")
UNANSWERED = theme.PlotStyle("unacknowledged", theme.BLACK, "marks", 7, "circle-open")


def build_ladder_figure(plot_data: PlotData, options: PlotOptions, title: str, subtitle: str) -> Figure:
    if options.loss is not None and options.start is None and options.end is None:
        selection = select_loss_packets(plot_data, views.get_loss_episode(plot_data.flow, options.loss))
        if selection.packets:
            return _build_loss_figure(plot_data, selection, title, subtitle)
    packets, footnote = _select_packets(plot_data, options)
    base_rtt = (get_min_rtt_ms(plot_data.flow) or 0.0) / 1000
    start, end = min(packet.send_time for packet in packets), max(packet.arrival_time for packet in packets)
    duration = end - start
    rtt = max(base_rtt, duration / MAX_RTTS_PER_DIAGRAM) if base_rtt else duration / len(packets) or 1.0
    gaps = ladder_packets.find_idle_gaps(packets, MIN_WAIT_RTTS * rtt)
    captions = [build_captions([p for p in packets if p.from_client == side], start, rtt) for side in (True, False)]
    time_to_y = _build_time_scale(start, end, gaps, rtt, max(map(len, captions)))
    rows = [_layout_labels(side, time_to_y) for side in captions]
    plot_height = max(time_to_y(end), *rows[0], *rows[1])

    figure, axes = _draw_hosts(plot_data.flow, plot_height, title, subtitle)
    _draw_arrows(axes, packets, time_to_y)
    for side, heights in zip(captions, rows, strict=True):
        _draw_labels(axes, side, heights, time_to_y)
    _draw_waits(axes, gaps, time_to_y, rtt)
    if base_rtt:
        _draw_time_brackets(axes, packets, gaps, time_to_y)
    timing = "" if base_rtt else " The path's delay is unknown."
    _draw_legend(axes, packets, gaps, f"Times count from the first packet shown.{timing} {footnote}")
    return figure


def _build_loss_figure(plot_data: PlotData, selection: LossPackets, title: str, subtitle: str) -> Figure:
    """Draw only the packets that explain one loss episode, spaced by their order rather than their times."""
    packets = selection.packets
    times = sorted({time for packet in packets for time in (packet.send_time, packet.arrival_time)})
    steps = np.clip(np.diff(times) * MIN_HEIGHT / (times[-1] - times[0] or 1), DETAILED_LABEL_HEIGHT, MAX_STEP_HEIGHT)
    heights = [0.0, *np.cumsum(steps)]

    def time_to_y(time: float) -> float:
        return float(np.interp(time, times, heights))

    captions = [build_detailed_caption(p, times[0], plot_data.get_sack_blocks(p.frame)) for p in packets]
    sides = [[caption for caption in captions if caption.packet.from_client == side] for side in (True, False)]
    rows = [_layout_labels(side, time_to_y, DETAILED_LABEL_HEIGHT) for side in sides]
    figure, axes = _draw_hosts(plot_data.flow, max(heights[-1], *rows[0], *rows[1]), title, subtitle)
    _draw_arrows(axes, packets, time_to_y)
    for side, label_heights in zip(sides, rows, strict=True):
        _draw_labels(axes, side, label_heights, time_to_y)
    notes = ["Time is not to scale."]
    if selection.omitted_count:
        notes.append(f"Left out: {units.format_count(selection.omitted_count, 'packet')}.")
    if count := selection.omitted_retransmission_count:
        notes.append(f"The episode has {units.format_count(count, 'more retransmission')}.")
    _draw_legend(axes, packets, [], " ".join([*notes, "--from and --to show every packet."]))
    return figure


def _select_packets(plot_data: PlotData, options: PlotOptions) -> tuple[list[LadderPacket], str]:
    """Select the packets in the requested range; by default the first Nagle stalls, or else the initial packets."""
    flow = plot_data.flow
    if options.is_zoomed:
        view = views.select_view([flow], options)
        packets = build_ladder_packets(flow, plot_data.connection_events, view.start, view.end, MAX_PACKETS)
    else:
        packets = _select_stall_packets(plot_data) or _select_initial_packets(plot_data)
    if not packets:
        raise InputError(f"stream {flow.stream} has no packet in that period")
    footnote = f"Frames {packets[0].frame} to {packets[-1].frame}; --from, --to or --loss show others."
    return packets, footnote if len(packets) < plot_data.packet_count else ""


def _select_initial_packets(plot_data: PlotData) -> list[LadderPacket]:
    """Select the connection's first packets, ending at a change of direction so that no burst is split."""
    events = plot_data.connection_events
    packets = build_ladder_packets(plot_data.flow, events, -np.inf, np.inf, DEFAULT_PACKET_COUNT + 1)
    reversals = [index for index, (a, b) in enumerate(pairwise(packets), 1) if a.from_client != b.from_client]
    splits_burst = len(packets) > DEFAULT_PACKET_COUNT and reversals and reversals[-1] > DEFAULT_PACKET_COUNT // 2
    return packets[: reversals[-1] if splits_burst else DEFAULT_PACKET_COUNT]


def _select_stall_packets(plot_data: PlotData) -> list[LadderPacket]:
    flow, rtt = plot_data.flow, plot_data.flow.attribution.link.base_rtt
    stalls = [interval.start for interval in flow.timeline if interval.cause == flow.limit == "nagle_delayed_ack"]
    if not stalls:
        return []
    start, end = stalls[0], [*stalls, np.inf][min(MAX_STALLS, len(stalls))]
    packets = build_ladder_packets(flow, plot_data.connection_events, start - rtt, end + rtt, DEFAULT_PACKET_COUNT)
    lead_time = flow.track.half_rtt.get_min_rtt() / 2 + rtt / 8  # offset to sender-side time, plus a margin
    return [packet for packet in packets if start - lead_time <= packet.send_time < end - lead_time]


def _build_time_scale(start: float, end: float, gaps: Sequence[IdleGap], rtt: float, label_count: int) -> TimeToY:
    times, offsets = [start], [0.0]
    for gap in gaps:
        offsets.append(offsets[-1] + gap.start - times[-1])
        offsets.append(offsets[-1] + min(gap.end - gap.start, MAX_GAP_RTTS * rtt))
        times += [gap.start, gap.end]
    offsets.append(offsets[-1] + end - times[-1])
    preferred_height = max(HEIGHT_PER_RTT * offsets[-1] / rtt, 1.5 * LINE_HEIGHT * label_count)
    plot_height = max(MIN_HEIGHT, min(MAX_HEIGHT, preferred_height))
    return lambda time: float(np.interp(time, [*times, end], offsets)) * plot_height / (offsets[-1] or 1)


def _layout_labels(captions: Sequence[Caption], time_to_y: TimeToY, spacing: float = LINE_HEIGHT) -> list[float]:
    """Put each label at its packet's height, but at least `spacing` below the previous label."""
    heights = (time_to_y(caption.packet.send_time) for caption in captions)
    return list(accumulate(heights, lambda previous, height: max(height, previous + spacing)))


def _get_arrow_style(packet: LadderPacket) -> theme.PlotStyle:
    if packet.is_retransmission:
        return RETRANSMISSION
    if packet.is_pure_ack:
        return DUPLICATE_ACK if event_kinds.DUPLICATE_ACK in packet.events else PURE_ACK
    return DATA if packet.length else CONTROL


def _draw_hosts(flow: FlowResult, plot_height: float, title: str, subtitle: str) -> tuple[Figure, Axes]:
    """Create the figure with both hosts' lifelines. Axes coordinates are inches."""
    figure = drawing.create_figure(plot_height + HEADER_HEIGHT + FOOTER_HEIGHT, title, subtitle)
    axes = figure.add_axes((0, 0, 1, (plot_height + HEADER_HEIGHT + FOOTER_HEIGHT) / figure.get_figheight()))
    axes.set(xlim=(0, FIGURE_WIDTH), ylim=(plot_height + FOOTER_HEIGHT, -HEADER_HEIGHT), autoscale_on=False)
    axes.set_axis_off()
    client, server = (flow.dst, flow.src) if flow.from_server else (flow.src, flow.dst)
    for x, name, align in ((CLIENT_X, f"client {client}", "right"), (SERVER_X, f"server {server}", "left")):
        axes.plot([x, x], [-0.15, plot_height + 0.1], color=theme.BLACK, linewidth=1.4)
        axes.text(x, -0.25, name, size=FONT_SIZE + 0.5, weight="bold", ha=align)
    return figure, axes


def _draw_arrows(axes: Axes, packets: Sequence[LadderPacket], time_to_y: TimeToY) -> None:
    """Draw one arrow per packet. In a dense diagram, non-notable arrows are faint and drawn once if they overlap."""
    is_dense, drawn_rows = len(packets) > 2 * MAX_UNFILTERED_CAPTIONS, set()
    for packet in packets:
        style, fraction = _get_arrow_style(packet), LOST_ARROW_FRACTION if packet.lost or packet.unacked else 1
        source, target = (CLIENT_X, SERVER_X) if packet.from_client else (SERVER_X, CLIENT_X)
        top = time_to_y(packet.send_time)
        x, y = source + fraction * (target - source), top + fraction * (time_to_y(packet.arrival_time) - top)
        if is_dense and not is_notable(packet):
            if (row := (style, source, top // ARROW_SPACING)) not in drawn_rows:
                drawn_rows.add(row)
                axes.plot([source, x], [top, y], **get_line_properties(style._replace(size=0.6)), alpha=0.5)
            continue
        axes.plot([source, x], [top, y], **get_line_properties(style), zorder=3)
        if fraction < 1:
            axes.plot(x, y, **get_line_properties(LOST if packet.lost else UNANSWERED), zorder=4)
        else:
            head = {"arrowstyle": "-|>", "color": style.colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (x, y), (x - (x - source) / 50, y - (y - top) / 50), arrowprops=head, size=FONT_SIZE + 2)


def _draw_labels(axes: Axes, host_captions: Sequence[Caption], heights: Sequence[float], time_to_y: TimeToY) -> None:
    for (packet, text), height in zip(host_captions, heights, strict=True):
        host, outwards, align = (CLIENT_X, -1, "right") if packet.from_client else (SERVER_X, 1, "left")
        x = host + outwards * LEADER_LENGTH
        axes.plot([host, x - outwards * 0.04], [time_to_y(packet.send_time), height], color=theme.SILVER, linewidth=0.5)
        colour = theme.VERMILION if _get_arrow_style(packet) == RETRANSMISSION or packet.lost else theme.BLACK
        axes.text(x, height, text, size=FONT_SIZE - 1, ha=align, va="center", color=colour)


def _draw_waits(axes: Axes, gaps: Sequence[IdleGap], time_to_y: TimeToY, rtt: float) -> None:
    """Draw `gaps`, with labels between the lifelines, where no arrow is drawn during a gap."""
    for gap in gaps:
        x, inwards, align = (CLIENT_X, 1, "left") if gap.at_client else (SERVER_X, -1, "right")
        top, bottom = time_to_y(gap.start), time_to_y(gap.end)
        axes.plot([x, x], [top, bottom], **get_line_properties(WAIT), solid_capstyle="butt")
        if bottom - top >= LINE_HEIGHT:
            shortened = gap.end - gap.start > MAX_GAP_RTTS * rtt and bottom - top >= 2 * LINE_HEIGHT
            text = f"{gap.reason}: {units.format_duration(gap.seconds)}" + "\n(drawn shorter)" * shortened
            axes.text(x + inwards * 0.1, (top + bottom) / 2, text, size=SMALL_FONT, ha=align, va="center")


def _draw_time_brackets(axes: Axes, packets: list[LadderPacket], gaps: list[IdleGap], time_to_y: TimeToY) -> None:
    """Draw brackets in the margins for the sender's RTTs and for each transaction's response time."""
    transactions = ladder_packets.find_transactions(packets)
    at_client = bool(transactions) or not any(packet.length and not packet.from_client for packet in packets)
    for start, end in ladder_packets.find_round_trips(packets, at_client):
        inner_gaps = [gap for gap in gaps if start <= gap.start and gap.end <= end]
        lines = [f"RTT {units.format_duration(end - start - sum(gap.end - gap.start for gap in inner_gaps))}"]
        if inner_gaps:
            wait = inner_gaps[0].reason if inner_gaps[0].reason == "delayed ACK" else "a wait"
            lines += [f"+ {wait}", f"= {units.format_duration(end - start)}"]
        _draw_bracket(axes, at_client, time_to_y(start), time_to_y(end), lines)
    for start, end in transactions:
        lines = ["request", "to reply:", units.format_duration(end - start)]
        _draw_bracket(axes, False, time_to_y(start), time_to_y(end), lines)


def _draw_bracket(axes: Axes, on_left: bool, top: float, bottom: float, lines: list[str]) -> None:
    x, outwards, align = (BRACKET_MARGIN, -1, "right") if on_left else (FIGURE_WIDTH - BRACKET_MARGIN, 1, "left")
    if bottom - top >= LINE_HEIGHT * len(lines):
        bracket = {"arrowstyle": "<->", "color": theme.GREY, "linewidth": 0.9, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (x, top), (x, bottom), arrowprops=bracket, size=FONT_SIZE)
        axes.text(x + outwards * 0.08, (top + bottom) / 2, "\n".join(lines), size=SMALL_FONT, ha=align, va="center")


def _draw_legend(axes: Axes, packets: Sequence[LadderPacket], gaps: Sequence[IdleGap], footnote: str) -> None:
    styles = [*dict.fromkeys(map(_get_arrow_style, packets)), *([WAIT] if gaps else [])]
    styles += [LOST] * any(packet.lost for packet in packets)
    styles += [UNANSWERED] * any(packet.unacked and not packet.lost for packet in packets)
    entries: dict[str, Artist] = {style.label: Line2D([], [], **get_line_properties(style)) for style in styles}
    drawing.add_legend(axes, entries, f"# is the frame's number. {footnote}", loc="lower center", ncols=len(entries))
