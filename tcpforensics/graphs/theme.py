"""Styles shared by all graphs. The palette is Okabe-Ito, and no two markers differ only by colour."""

from typing import Literal, NamedTuple

from tcpforensics.common.units import CAUSE_LABELS
from tcpforensics.tracking import event_kinds

BLUE, SKY, GREEN, YELLOW = "#0072B2", "#56B4E9", "#009E73", "#F0E442"
ORANGE, VERMILION, PURPLE = "#E69F00", "#D55E00", "#CC79A7"
BLACK, GREY, SILVER, LIGHT_GREY = "#1A1A1A", "#666666", "#B0B0B0", "#E8E8E8"
FLOW_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, BLACK, GREY)


class PlotStyle(NamedTuple):
    label: str
    colour: str
    shape: Literal["line", "steps", "dots", "bars", "marks", "area"]
    size: float = 1.2  # line width or marker size, in points
    marker: str = "circle"  # Plotly symbol name
    dash: Literal["solid", "dash", "dot"] = "solid"


class FillStyle(NamedTuple):
    label: str
    colour: str
    hatch: str = ""


SEGMENT_DOTS = PlotStyle("segment sent", BLUE, "dots", 2.0)
SEGMENT_BARS = PlotStyle("segment sent", BLUE, "bars", 1.4)
ACK_LINE = PlotStyle("acknowledged", GREEN, "steps")
WINDOW_EDGE = PlotStyle("receive window's edge", ORANGE, "steps")
SACK_BLOCKS = PlotStyle("SACK block", PURPLE, "bars", 1.0)
CONTROL = PlotStyle("SYN or FIN", BLACK, "marks", 6, "diamond-open")
SENT_RATE = PlotStyle("sent", ORANGE, "line", 1.1)
DELIVERED_RATE = PlotStyle("delivered", BLUE, "line", 1.5)
RTT_SAMPLES = PlotStyle("RTT sample", SKY, "dots", 2.0)
SMOOTHED_RTT = PlotStyle("smoothed (SRTT)", BLUE, "steps")
IN_FLIGHT = PlotStyle("in flight", BLUE, "steps", 1.0)
FLIGHT_RANGE = PlotStyle("in flight, min to max", SKY, "area")
PEAK_FLIGHT = PlotStyle("max in flight", BLUE, "line", 1.2)
RECEIVE_WINDOW = PlotStyle("receive window", ORANGE, "steps", 3.0)
CWND = PlotStyle("cwnd", BLUE, "steps", 1.5)
CWND_LOWER_BOUND = PlotStyle("max in flight: cwnd is at least this", GREY, "steps", 1.2, dash="dot")
PACED_FLIGHT = PlotStyle("in flight: cwnd is at least this", BLUE, "steps", 1.0)
SSTHRESH = PlotStyle("ssthresh", VERMILION, "steps", 1.2, dash="dash")
SLOW_START_EXIT = PlotStyle("exit from slow start", BLACK, "marks", 7, "diamond-open")
CUBIC_CURVE = PlotStyle("CUBIC's curve; above it, cwnd is Reno-friendly", ORANGE, "line", 1.2)
W_MAX = PlotStyle("W_max", GREEN, "line", 1.2, dash="dot")
RTO = PlotStyle("RTO", VERMILION, "steps", 1.2, dash="dash")
RTT_VARIATION = PlotStyle("RTTVAR", GREEN, "steps", 1.0)
RFC_RTO = PlotStyle("SRTT + 4 RTTVAR", ORANGE, "steps", 1.0)
SS_LOG_STYLES = frozendict(
    cwnd=PlotStyle("cwnd logged by ss", BLACK, "marks", 3.5, "circle-open"),
    ssthresh=PlotStyle("ssthresh logged by ss", VERMILION, "marks", 3, "x-thin-open"),
    rtt_ms=PlotStyle("SRTT logged by ss", BLACK, "marks", 3.5, "circle-open"),
)
UPPER_REFERENCE = PlotStyle("", BLACK, "line", 0.9, dash="dash")
LOWER_REFERENCE = PlotStyle("", BLACK, "line", 1.1, dash="dot")

EVENT_STYLES = {
    event_kinds.DUPLICATE_ACK: PlotStyle("duplicate ACK", BLACK, "marks", 5, "line-ns-open"),
    event_kinds.ZERO_WINDOW: PlotStyle("zero window", VERMILION, "marks", 7, "x-thin-open"),
    event_kinds.ZERO_WINDOW_PROBE: PlotStyle("window probe", BLACK, "marks", 7, "triangle-up-open"),
    event_kinds.OUT_OF_ORDER: PlotStyle("out of order", PURPLE, "marks", 5, "triangle-right"),
    event_kinds.FAST_RETRANSMIT: PlotStyle("fast retransmit", VERMILION, "marks", 6, "triangle-down"),
    event_kinds.POST_RTO_RETRANSMIT: PlotStyle("post-RTO retransmit", VERMILION, "marks", 5, "square-open"),
    event_kinds.RTO_RETRANSMIT: PlotStyle("RTO retransmit", BLACK, "marks", 6, "square"),
    event_kinds.TAIL_LOSS_PROBE: PlotStyle("tail loss probe", ORANGE, "marks", 6, "diamond"),
    event_kinds.SYN_RETRANSMIT: PlotStyle("SYN retransmit", VERMILION, "marks", 7, "cross"),
    event_kinds.PATH_MTU_RETRANSMIT: PlotStyle("path MTU retransmit", PURPLE, "marks", 6, "cross"),
    event_kinds.UNKNOWN_RETRANSMIT: PlotStyle("retransmit, cause unknown", VERMILION, "marks", 5, "circle"),
    event_kinds.SPURIOUS_RETRANSMIT: PlotStyle("spurious retransmit", BLACK, "marks", 10, "circle-open"),
    event_kinds.ECN_ECHO: PlotStyle("ECN echo", PURPLE, "marks", 7, "star"),
    event_kinds.RESET: PlotStyle("reset", BLACK, "marks", 8, "x"),
}

PHASE_FILLS = frozendict(
    slow_start=FillStyle("slow start", YELLOW),
    avoidance=FillStyle("congestion avoidance", SILVER),
    recovery=FillStyle("fast recovery", VERMILION),
    prr=FillStyle("fast recovery with PRR", VERMILION),
    ecn_reduction=FillStyle("reduction for ECN (CWR)", GREEN),
    timeout=FillStyle("timeout recovery", PURPLE, "/"),
    startup=FillStyle("Startup", YELLOW),
    drain=FillStyle("Drain", VERMILION),
    probe_bw=FillStyle("ProbeBW", SILVER),
    probe_rtt=FillStyle("ProbeRTT", GREEN),
)

# Causes share a colour by category: path loss, receiver, sender, request-response pattern.
_CAUSE_STYLES = frozendict(
    bottleneck_bandwidth=(SKY, ""),
    packet_loss=(VERMILION, ""),
    timeouts=(GREY, "/"),
    policer=(BLUE, "x"),
    receive_window=(ORANGE, ""),
    receiver_application=(ORANGE, "/"),
    send_buffer=(GREEN, ""),
    sender_application=(GREEN, "/"),
    slow_start=(YELLOW, ""),
    round_trips=(PURPLE, ""),
    nagle_delayed_ack=(PURPLE, "/"),
    mtu_black_hole=(GREY, "x"),
    connection_failed=(GREY, ""),
    undetermined=(SILVER, "."),
    idle=(LIGHT_GREY, ""),
)
CAUSE_FILLS = {cause: FillStyle(CAUSE_LABELS[cause], *style) for cause, style in _CAUSE_STYLES.items()}

# No phase is vermilion, which marks the evidence.
WATERFALL_FILLS = frozendict(
    dns=FillStyle("DNS", YELLOW),
    connect=FillStyle("connect", ORANGE),
    tls=FillStyle("TLS", PURPLE),
    request=FillStyle("request", GREEN),
    wait=FillStyle("wait", SKY),
    transfer=FillStyle("transfer", BLUE),
)
COMPLETED_POINT = PlotStyle("completed", BLUE, "dots", 3.5)
EVIDENCE_POINT = PlotStyle("evidence", VERMILION, "marks", 6, "diamond")
FAILED_POINT = PlotStyle("failed", BLACK, "marks", 7, "x")
WATERFALL_POINTS = (COMPLETED_POINT, EVIDENCE_POINT, FAILED_POINT)
