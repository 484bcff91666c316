"""`tcpforensics plot`."""

import os
from collections.abc import Sequence
from dataclasses import replace

import click
lazy from matplotlib.figure import Figure

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.cli import common
from tcpforensics.cli.common import CaptureInput
from tcpforensics.common.outputs import check_destination, write_atomic
from tcpforensics.errors import InputError
from tcpforensics.graphs import MAX_FLOWS_PER_GRAPH, OVERLAY_KINDS, PLOT_KINDS, PlotOptions, infer_image_format
from tcpforensics.metrics.transfer_values import get_start_s
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.rule_engine.rules import RuleSet
lazy from tcpforensics.graphs.activities import ActivityCollector
lazy from tcpforensics.graphs.figures import build_flows_figure, render_figure
lazy from tcpforensics.graphs.model import PlotData
lazy from tcpforensics.graphs.sslog_figure import build_ss_log_figure
lazy from tcpforensics.graphs.views import find_cleanest_loss
lazy from tcpforensics.graphs.waterfall_figure import build_waterfall_figure

CLEANEST_LOSS = "cleanest"


def _parse_loss(value: str) -> int | str:
    if (text := value.strip().lower()) != CLEANEST_LOSS and not (text.isdecimal() and int(text)):
        raise ValueError(f"{value!r} is neither a number from 1 nor {CLEANEST_LOSS!r}")
    return int(text) if text.isdecimal() else text


@click.command()
@click.argument("captures", metavar="[CAPTURE]...", type=common.INPUT_PATH, nargs=-1)
@common.add_query_options
@common.join_option
@click.option(
    "-k",
    "--kind",
    type=click.Choice(PLOT_KINDS, case_sensitive=False),
    help="The graph.  [default: overview; tcptrace with --loss; cwnd with --ss-log, --by-round or several flows]",
)
@click.option("-o", "--output", metavar="FILE", required=True, help="Ends in .png, .svg or .pdf; - writes a PNG out.")
@click.option("--title", metavar="TEXT", help="Replace the graph's title.")
@click.option(
    "--loss", type=_parse_loss, metavar="N", help=f"Zoom in on this loss episode, or on the `{CLEANEST_LOSS}`."
)
@click.option(
    "--flows", "count", type=click.IntRange(1, MAX_FLOWS_PER_GRAPH), metavar="N", help="The N largest of each capture."
)
@click.option("--by-round", is_flag=True, help="cwnd: against the round number instead of time.")
@click.option("--reverse", is_flag=True, help="Draw the connection's other direction.")
@click.option("--ss-log", type=click.Path(exists=True, dir_okay=False), help="cwnd: draw this CSV log of `ss -ti`.")
def plot(
    captures: tuple[str, ...],
    query: Query,
    join: bool,
    kind: str | None,
    output: str,
    title: str | None,
    loss: int | str | None,
    count: int | None,
    by_round: bool,
    reverse: bool,
    ss_log: str | None,
) -> None:
    """Draw a graph of the largest flow or of --stream N, or a waterfall of all requests.

    The whole capture is analysed; --from and --to only narrow the view. Several captures share one graph.

    \b
    tcpforensics plot slow.pcap -o overview.png
    tcpforensics plot api.pcap --kind waterfall -o requests.png
    tcpforensics plot slow.pcap --kind ladder --loss cleanest -o loss.svg
    tcpforensics plot reno.pcap cubic.pcap --kind cwnd --title "Reno and CUBIC" -o cwnd.pdf
    tcpforensics plot --ss-log ss.csv -o cwnd.png
    """
    image_format = infer_image_format(output)
    groups = [captures] if join and captures else [(capture,) for capture in captures]
    inputs = [CaptureInput.from_arguments(group, query, join) for group in groups]
    flow_count = count or len(set(query.streams)) or 1
    kind = kind or (
        "cwnd" if ss_log or by_round or len(inputs) * flow_count > 1 else "tcptrace" if loss else "overview"
    )
    options = PlotOptions(query.start, query.end, 1 if isinstance(loss, str) else loss, ss_log, title, by_round)
    options.validate_kind(kind)
    _check_selection(kind, len(inputs), flow_count, options, query)
    paths = [*(source for item in inputs for source in item.sources), *filter(None, [ss_log])]
    check_destination(output, paths)
    if ss_log and not inputs:
        figure = build_ss_log_figure(ss_log, options, query.ports, count)
    elif kind == "waterfall":
        if count or reverse:
            raise click.UsageError("the waterfall shows every connection, so it takes neither --flows nor --reverse")
        figure = _plot_waterfall(inputs[0], options)
    else:
        datasets = _load_datasets(inputs, flow_count, reverse)
        if loss == CLEANEST_LOSS:
            options = replace(options, loss=find_cleanest_loss(datasets[0].flow))
        figure = build_flows_figure(kind, datasets, _resolve_period(options, query, datasets[0].capture))
    write_atomic(output, render_figure(figure, image_format), paths)


def _check_selection(kind: str, capture_count: int, flow_count: int, options: PlotOptions, query: Query) -> None:
    if not capture_count and not options.ss_log:
        raise click.UsageError("give a CAPTURE, or --ss-log FILE")
    if capture_count != 1 and (options.loss or query.has_wall_times):
        raise click.UsageError("--loss and clock times need one capture; --join reads several files as one")
    if capture_count > 1 and (options.ss_log or kind == "waterfall"):
        raise click.UsageError("--ss-log and the waterfall take one capture; --join reads several files as one")
    if options.by_round and capture_count * flow_count > 1:
        raise click.UsageError("--by-round draws one flow")
    if kind != "waterfall" and capture_count * flow_count > (MAX_FLOWS_PER_GRAPH if kind in OVERLAY_KINDS else 1):
        kinds = ", ".join(OVERLAY_KINDS)
        raise click.UsageError(f"only --kind {kinds} draw several flows or captures, and at most {MAX_FLOWS_PER_GRAPH}")


def _remove_period(query: Query) -> Query:
    return replace(query, start=None, end=None, wall_start=None, wall_end=None)


def _resolve_period(options: PlotOptions, query: Query, capture: Capture) -> PlotOptions:
    query = query.resolve_times(capture.facts.first_time_ns / 1e9)
    return replace(options, start=query.start, end=query.end)


def _plot_waterfall(capture_input: CaptureInput, options: PlotOptions) -> Figure:
    query = capture_input.query
    collector = ActivityCollector(query.start, query.end)
    request = AnalysisRequest(replace(_remove_period(query), transactions=True))
    analyzer = CaptureAnalyzer("-", request, RuleSet(), (), [collector.add_connection], [collector.add_lookup])
    with common.show_progress(capture_input.name) as progress:
        result = analyzer.run(capture_input.sources, progress)
    common.print_warnings(result.capture.warnings)
    if not collector.count and not result.summary.flows:
        raise InputError(capture_input.describe_empty_selection(result.capture))
    return build_waterfall_figure(collector, result, _resolve_period(options, query, result.capture))


def _load_datasets(inputs: Sequence[CaptureInput], count: int, reverse: bool) -> list[PlotData]:
    """Return `count` flows of each capture. Those of several captures are named by file, and aligned at their start."""
    names = [os.path.basename(item.name) for item in inputs]
    if len(set(names)) < len(names):
        names = [item.name for item in inputs]
    datasets = []
    for capture_input, name in zip(inputs, names, strict=True):
        capture, flows = _select_flows(
            replace(capture_input, query=_remove_period(capture_input.query)), count, reverse
        )
        if len(inputs) == 1:
            return [PlotData(capture, flow) for flow in flows]
        origin = min(map(get_start_s, flows))
        datasets += [PlotData(capture, flow, name + f", stream {flow.stream}" * (count > 1), origin) for flow in flows]
    return datasets


def _select_flows(capture_input: CaptureInput, count: int, reverse: bool) -> tuple[Capture, list[FlowResult]]:
    """Return the larger flow of each of the `count` largest connections, or its opposite if `reverse`."""
    capture, largest_flows = capture_input.find_largest_flows(2 * count)
    larger: dict[int, FlowResult] = {}
    for flow in largest_flows:
        larger.setdefault(flow.stream, flow)
    if missing := set(capture_input.query.streams) - capture.endpoints.keys():
        raise InputError(f"{capture_input.name}: no connection matches --stream {min(missing)}")
    flows = list(larger.values())[:count]
    if reverse:
        flows_by_id = {flow.id: flow for flow in largest_flows}
        flows = [flows_by_id.get(selected.id ^ 1) or selected.get_reverse_flow() for selected in flows]
    return capture, flows
