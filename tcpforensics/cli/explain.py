"""`tcpforensics explain`."""

import click
from msgspec import to_builtins

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings, show_progress
from tcpforensics.common.outputs import check_destination, write_text
from tcpforensics.errors import InputError
from tcpforensics.export.serialization import encode_json_document
lazy from tcpforensics.tools.explain import ecn_explanation
lazy from tcpforensics.tools.explain.frame_explanation import explain_frame, format_frame_explanation
lazy from tcpforensics.tools.explain.loss_explanation import explain_loss
lazy from tcpforensics.tools.explain.loss_text import format_loss_explanation, format_loss_filter, format_no_loss


@click.command()
@add_capture_options
@click.option("--loss", type=click.IntRange(min=1), metavar="N", help="Which loss episode.  [default: 1]")
@click.option("--ecn", type=click.IntRange(min=1), metavar="N", help="Explain this response to an ECN mark instead.")
@click.option("--frame", type=click.IntRange(min=1), metavar="N", help="Explain this frame's labels instead.")
@click.option("--reverse", is_flag=True, help="Take the connection's other direction, the one that sent less.")
@click.option("--all", "everything", is_flag=True, help="List every duplicate ACK and retransmission of the episode.")
@add_output_options("text", "json")
def explain(
    capture_input: CaptureInput,
    loss: int | None,
    ecn: int | None,
    frame: int | None,
    reverse: bool,
    everything: bool,
    output_format: str,
    output: str,
) -> None:
    """Explain one loss frame by frame, or why a frame has its label.

    \b
    tcpforensics explain capture.pcap             the first loss of the largest flow
    tcpforensics explain capture.pcap --loss 3
    tcpforensics explain capture.pcap --ecn 1
    tcpforensics explain capture.pcap --frame 713
    """
    check_destination(output, capture_input.sources)
    if sum(option is not None for option in (loss, ecn, frame)) > 1:
        raise click.UsageError("give only one of --loss, --ecn and --frame")
    if frame is not None:
        write_text(output, _explain_frame(capture_input, frame, output_format))
        return
    capture, [flow] = capture_input.find_largest_flows(1)
    flow = flow.get_reverse_flow() if reverse else flow
    has_only_marks = 0 < ecn_explanation.count_ecn_episodes(flow) == len(flow.episodes)
    if ecn or (loss is None and has_only_marks and output_format == "text"):
        write_text(output, _explain_ecn(capture, flow, ecn or 1, output_format))
    else:
        write_text(output, _explain_loss(capture, flow, loss, everything, output_format))


def _explain_ecn(capture: Capture, flow: FlowResult, number: int, output_format: str) -> str | bytes:
    if number > (count := ecn_explanation.count_ecn_episodes(flow)):
        raise InputError(f"there is no ECN episode {number}; {flow.src} → {flow.dst} has {count or 'none'}")
    explanation = ecn_explanation.explain_ecn(capture, flow, number)
    if output_format == "json":
        wireshark_filter = ecn_explanation.format_ecn_filter(explanation)
        return encode_json_document({"ecn": {**to_builtins(explanation), "wireshark_filter": wireshark_filter}})
    return ecn_explanation.format_ecn_explanation(explanation)


def _explain_loss(
    capture: Capture, flow: FlowResult, number: int | None, show_all: bool, output_format: str
) -> str | bytes:
    explanation = explain_loss(capture, flow, number or 1)
    if explanation is None and number:
        count = sum(episode.number > 0 for episode in flow.episodes)
        raise InputError(f"there is no loss {number}; {flow.src} → {flow.dst} has {count or 'none'}")
    if output_format == "json":
        record = explanation and {**explanation.to_record(), "wireshark_filter": format_loss_filter(explanation)}
        return encode_json_document({"loss": record})
    return format_loss_explanation(explanation, show_all) if explanation else format_no_loss(capture, flow)


def _explain_frame(capture_input: CaptureInput, frame: int, output_format: str) -> str | bytes:
    with show_progress(capture_input.name) as progress:
        capture, explanation = explain_frame(capture_input.sources, capture_input.query, frame, progress)
    print_warnings(capture.warnings)
    if output_format == "json":
        return encode_json_document({"frame": explanation.to_record()})
    return format_frame_explanation(explanation)
