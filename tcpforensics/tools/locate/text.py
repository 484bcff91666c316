"""Formats a `LocateResult` as plain text."""

from tcpforensics.analysis.flow.flow_result import MAX_EVIDENCE_FRAMES
from tcpforensics.common.units import format_count, format_duration, format_milliseconds, format_share, format_size
from tcpforensics.conclusions.capture_evidence import group_by
from tcpforensics.report.text.formatting import format_frame_filter, format_list, format_paragraphs
from tcpforensics.tools.locate.comparison import LocateResult
from tcpforensics.tools.locate.connection_matcher import WEAK_EVIDENCE
from tcpforensics.tools.locate.field_changes import FieldChange
from tcpforensics.tools.locate.loss_locator import LocatedFlow
from tcpforensics.tools.locate.path_faults import PathFault

MAX_LISTED_FLOWS = 5  # about one screen
MAX_LISTED_STREAMS = 8  # about one line
MIN_REPORTED_DRIFT_PPM = 10  # two captures with one clock can show nearly this much drift
FIELD_LABELS = {
    "mss": "MSS",
    "window_scale": "window scale",
    "sack": "offer of SACK",
    "timestamps": "offer of timestamps",
    "fast_open": "Fast Open option",
    "ecn": "offer of ECN",
}
REWRITE_MESSAGES = {
    "sequence_numbers": "sequence numbers were shifted",
    "ip_id": "IP IDs were rewritten",
    "tsval": "timestamps were rewritten",
    "ecn_bits": "ECN bits were cleared",
}


def format_locate_result(names: tuple[str, str], result: LocateResult, list_all: bool) -> str:
    flows = sorted(result.flows, key=lambda flow: -flow.lost_between)
    listed = flows if list_all else flows[:MAX_LISTED_FLOWS]
    notes = [
        f"{format_count(len(streams), 'connection')} only in {point}: stream {format_list(streams, MAX_LISTED_STREAMS)}"
        for point, streams in (("A", result.only_in_a), ("B", result.only_in_b))
        if streams
    ]
    if omitted := flows[len(listed) :]:
        lost = format_count(sum(flow.lost_between for flow in omitted), "segment")
        notes.insert(0, f"{format_count(len(omitted), 'more flow')}, with {lost} lost between the points (--all)")
    header = "\n".join(filter(None, (f"A  {names[0]}", f"B  {names[1]}", _format_clock_offset(result))))
    groups = sorted(group_by(result.faults, _get_fault_key), key=len, reverse=True)
    faults = [_format_faults(group) for group in (groups if list_all else groups[:MAX_LISTED_FLOWS])]
    if omitted_count := len(groups) - len(faults):
        faults.append(f"{format_count(omitted_count, 'more fault')} (--all)")
    return "\n\n".join(filter(None, (header, *faults, *map(_format_flow, listed), "\n".join(notes))))


def _get_fault_key(fault: PathFault) -> tuple[str, str, bool, str]:
    server = min(fault.src, fault.dst, key=lambda endpoint: int(endpoint.rpartition(":")[2]))
    return fault.kind, fault.seen_in, fault.is_certain, server


def _format_faults(faults: list[PathFault]) -> str:
    """Describe `faults`, which share one `_get_fault_key`, by the first of them."""
    first, count = faults[0], sum(fault.count for fault in faults)
    here, there = first.seen_in, "B" if first.seen_in == "A" else "A"
    resets = format_count(count, "reset")
    passed = f"none over {first.max_passed_bytes:,} bytes passed" if first.max_passed_bytes else "no data passed"
    title, text = {
        "lost_syn": ("Lost SYNs", f"{format_count(count, 'SYN')} passed {here} and never reached {there}."),
        "lost_syn_ack": ("Lost SYN-ACKs", f"{format_count(count, 'SYN-ACK')} passed {here} and never reached {there}."),
        "size_dependent_loss": (
            "Loss by size",
            f"From frame {first.frames[0]} on, every segment of {first.min_lost_bytes or 0:,} bytes of data or more "
            f"was lost on the way from {here} to {there} ({count:,} in all), and {passed}. Check the MTU of each link "
            "and tunnel between the points.",
        ),
        "injected_reset": (
            "A reset from the path",
            f"{resets} reached {here} without passing {there}, so a device between the points is the sender.",
        ),
        "lost_reset": ("A lost reset", f"{resets} passed {here} and never reached {there}."),
    }[first.kind]
    caveat = f"This is not certain: {there} may have stopped by then, or its position on the path is unknown."
    if first.kind == "size_dependent_loss":
        caveat = "No small packet passed afterwards either, so it may be an outage."
    others = f" and {format_count(len(faults) - 1, 'more connection')}" if len(faults) > 1 else ""
    frames = sorted(frame for fault in faults for frame in fault.frames)[:MAX_EVIDENCE_FRAMES]
    body = format_paragraphs(text, "" if first.is_certain else caveat)
    return f"{title}: {first.src} → {first.dst}{others}\n{body}\n  In {here}: {format_frame_filter(frames)}"


def _format_clock_offset(result: LocateResult) -> str:
    offset, drift = result.clock_offset_s, result.clock_drift_ppm
    if offset is None:
        return ""
    text = f"B's clock is about {format_duration(abs(offset))} {'ahead of' if offset >= 0 else 'behind'} A's"
    if drift and abs(drift) >= MIN_REPORTED_DRIFT_PPM:
        text += f" and {'gains' if drift > 0 else 'loses'} {abs(drift):.0f} ppm"
    return f"{text}, if both directions take equally long."


def _format_flow(flow: LocatedFlow) -> str:
    up, down = ("B", "A") if flow.upstream == "B" else ("A", "B")
    title = f"{flow.src} → {flow.dst} · {format_size(flow.bytes)} · stream {flow.stream_a} in A, {flow.stream_b} in B"
    before, after = ("?" if lost is None else f"{lost:,}" for lost in (flow.lost_before, flow.lost_after))
    route = f"sender ──{before} lost──▶ {up} ──{flow.lost_between:,} lost──▶ {down} ──{after} lost──▶ receiver"
    changes = f"Changed on the way: {'; '.join(map(_format_change, flow.changes))}." if flow.changes else ""
    texts = (_format_loss(flow, up, down), _format_delay(flow), *_format_caveats(flow, up, down), changes)
    lines = [title, *([f"  {route}"] if flow.segments else []), format_paragraphs(*texts)]
    if flow.lost_frames:
        lines.append(f"  First lost, in {up}: {format_frame_filter(flow.lost_frames)}")
    return "\n".join(filter(None, lines))


def _format_loss(flow: LocatedFlow, up: str, down: str) -> str:
    classified = flow.segments - flow.undecided
    if not classified:
        return "" if flow.segments else "It carried no data."
    if not flow.lost_between:
        return f"Of {format_count(classified, 'segment')} that passed {up}, none was lost on the way to {down}."
    lost = f"{flow.lost_between:,} ({format_share(flow.lost_between / classified)})"
    return f"Of {format_count(classified, 'segment')} that passed {up}, {lost} never reached {down}."


def _format_delay(flow: LocatedFlow) -> str:
    sentences = []
    if flow.rtt_between_ms is not None:
        hops = f", over {format_count(flow.hops, 'router')}" if flow.hops else ""
        sentences.append(f"The path between A and B adds {format_milliseconds(flow.rtt_between_ms)} to the RTT{hops}.")
    if flow.queue_median_ms is not None and flow.queue_max_ms is not None:
        median, maximum = format_milliseconds(flow.queue_median_ms), format_milliseconds(flow.queue_max_ms)
        sentences.append(f"Queues there held its data for {median} more (median), and {maximum} at most.")
    if flow.ecn_marks:
        sentences.append(f"They marked {format_count(flow.ecn_marks, 'packet')} with ECN.")
    return " ".join(sentences)


def _format_caveats(flow: LocatedFlow, up: str, down: str) -> list[str]:
    caveats = {
        "Nothing shows which point is nearer the sender; A is assumed.": flow.upstream is None,
        f"Capture {down} missed {format_count(flow.missed_by_capture, 'segment')} that did arrive; they are not "
        "counted. A few of those counted as lost may be its drops too.": flow.missed_by_capture,
        f"Capture {up} missed packets too, so a few losses between the points may be counted as before {up}, or not at "
        "all.": flow.upstream_drops,
        f"Left out: {format_count(flow.undecided, 'segment')} due at {down} before that capture began or after it "
        "ended.": flow.undecided,
        "No sequence number or timestamp is common to the captures, so this connection was matched by its ports, "
        "sizes, IP IDs and timing. Across a proxy these figures mean nothing.": flow.matched_by in WEAK_EVIDENCE,
    }
    return [text for text, applies in caveats.items() if applies]


def _format_change(change: FieldChange) -> str:
    if change.name in REWRITE_MESSAGES:
        return f"the {change.role}'s {REWRITE_MESSAGES[change.name]}"
    if change.after is None or change.after is False:
        outcome = "was removed"
    elif change.before is None or change.before is False:
        outcome = "was added"
    else:
        outcome = f"{change.before} became {change.after}"
    return f"the {change.role}'s {FIELD_LABELS.get(change.name, change.name)} {outcome}"
