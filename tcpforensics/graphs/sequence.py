"""Time-sequence graphs (Stevens and tcptrace) and the callouts of one loss episode."""

from operator import itemgetter

import numpy as np

from tcpforensics.capture.flags import FIN, SYN
from tcpforensics.graphs import theme
from tcpforensics.graphs.downsampling import Float64Array, PlotView
from tcpforensics.graphs.model import Callout, Layer, Panel, PlotData, build_layer, find_frame_row, merge_layers
from tcpforensics.timeseries.packets import Columns, get_rwnd
from tcpforensics.tracking.event_kinds import DUPLICATE_ACK
from tcpforensics.tracking.records import RecoveryEpisode


def build_stevens_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build the Stevens panel, from the ACKs if the capture has no data packets."""
    data = plot_data.packets.data
    dots = build_layer(theme.SEGMENT_DOTS, data, itemgetter("seq"), view)
    segments = dots if len(data["seq"]) else _build_ack_layer(plot_data, view)
    markers = [plot_data.build_event_layer(kind, view) for kind in theme.EVENT_STYLES if kind != DUPLICATE_ACK]
    return Panel("Sequence number", "sequence", view, [segments, _build_control_layer(plot_data, view), *markers])


def build_tcptrace_panel(plot_data: PlotData, view: PlotView, centers_marks: bool = True) -> Panel:
    """With `centers_marks`, an event is marked in the middle of its segment, and otherwise at its start."""
    packets, sacks = plot_data.packets, plot_data.packets.sacks
    edge = build_layer(theme.WINDOW_EDGE, packets.acks, lambda rows: rows["ack"] + get_rwnd(rows), view)
    edge.sets_scale = False
    layers = [
        build_layer(theme.SACK_BLOCKS, sacks, itemgetter("left"), view, get_lengths=lambda r: r["right"] - r["left"]),
        edge,
        _build_ack_layer(plot_data, view),
        build_layer(theme.SEGMENT_BARS, packets.data, itemgetter("seq"), view, get_lengths=itemgetter("length")),
        _build_control_layer(plot_data, view),
    ]
    for kind in theme.EVENT_STYLES:
        layers.append(
            plot_data.build_event_layer(kind, view, lambda rows: rows["seq"] + rows["length"] // 2 * centers_marks)
        )
    return Panel("Sequence number", "sequence", view, layers)


def build_loss_callouts(plot_data: PlotData, episode: RecoveryEpisode) -> list[Callout]:
    """Build the callouts of `episode` in time order, from the lost segment to the end of recovery."""
    data, acks = plot_data.packets.data, plot_data.packets.acks
    hole_seq = (episode.missing_start + episode.missing_end) / 2
    missing = f"{episode.missing_end - episode.missing_start:,} bytes from\n{episode.missing_start:,}"
    steps = [
        (data, episode.original_frame, f"{missing}\n{'only seem lost' if episode.undone else 'are lost'}"),
        (acks, episode.first_duplicate_frame, "first\nduplicate ACK"),
        (acks, episode.third_duplicate_frame, "third\nduplicate ACK"),
        (data, episode.first_frame, theme.EVENT_STYLES[episode.kind].label),
        (acks, episode.last_frame if episode.finished else 0, "all is ACKed:\nrecovery ends"),
    ]
    callouts = []
    if not episode.original_frame and episode.original_send_time < episode.start:
        callouts.append(Callout(episode.original_send_time, hole_seq, f"{missing}\nare missing from\nthe capture"))
    for table, frame, text in steps:
        if (row := find_frame_row(table, frame)) is not None:
            seq = hole_seq if table is data else acks["ack"][row]
            callouts.append(Callout(table["time"][row], seq, f"{text}\nframe {frame}"))
    return sorted(callouts)


def _build_ack_layer(plot_data: PlotData, view: PlotView) -> Layer:
    """Build the cumulative ACK line from the handshake on. ACKs before any data come from `peer_control`."""
    acks, first_ack = plot_data.packets.acks, min(plot_data.packets.acks["time"][:1], default=np.inf)

    def get_early_acks(rows: Columns) -> Float64Array:
        return np.where((rows["ack"] > 0) & (rows["time"] < first_ack), rows["ack"], np.nan)

    early_acks = build_layer(theme.ACK_LINE, plot_data.packets.peer_control, get_early_acks, view)
    return merge_layers(early_acks, build_layer(theme.ACK_LINE, acks, itemgetter("ack"), view))


def _build_control_layer(plot_data: PlotData, view: PlotView) -> Layer:
    def get_syn_fin_seq(rows: Columns) -> Float64Array:
        return np.where(rows["flags"].astype(int) & (SYN | FIN), rows["seq"], np.nan)

    return build_layer(theme.CONTROL, plot_data.packets.control, get_syn_fin_seq, view)
