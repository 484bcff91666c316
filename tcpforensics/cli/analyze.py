"""`tcpforensics analyze`."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import click

from tcpforensics.analysis.query import Query
from tcpforensics.capture.directories import expand_paths
from tcpforensics.cli import EXIT_CHECK_FAILED, common
from tcpforensics.cli.common import CaptureInput, check_outputs, print_warnings, show_progress
from tcpforensics.common.outputs import escape_unprintable, open_atomic, open_atomic_text, write_atomic, write_text
from tcpforensics.common.source import Progress
from tcpforensics.conclusions.capture_summary import DEFAULT_TOP, SORT_KEYS, SummaryCollector
from tcpforensics.errors import InputError
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer, CaptureResult, Listener
from tcpforensics.pipeline.file_row import FileRow
from tcpforensics.report.text.capture_report import print_multi_file_report, print_report
from tcpforensics.rule_engine.rules import SEVERITIES, RuleSet
lazy from tcpforensics.export import documents
lazy from tcpforensics.graphs import figures
lazy from tcpforensics.pipeline.multi_file import FileResult, analyze_files
lazy from tcpforensics.pipeline.multi_file_totals import MultiFileTotals
lazy from tcpforensics.report.html.page import HtmlPage
lazy from tcpforensics.report.markdown import format_markdown, format_multi_file_markdown

REPORT_FORMATS = ("text", "markdown")


@click.command()
@common.captures_argument
@common.add_output_options("text", "markdown", "json", "csv", "parquet")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Also show N flows.")
@click.option("--all", "show_all", is_flag=True, help="Show every service and flow, as JSON and CSV do by default.")
@click.option("--sort", type=click.Choice(SORT_KEYS, case_sensitive=False), help="Rank the flows by this, worst first.")
@click.option("-v", "--verbose", is_flag=True, help="Add every conclusion, and every metric of the flows.")
@click.option("--html", type=click.Path(), metavar="FILE", help="Also write a page with graphs, which works offline.")
@click.option("--plots", type=click.Path(file_okay=False), metavar="DIR", help="Also draw the top flows.")
@click.option("--rules", type=click.Path(), multiple=True, metavar="DIR", help="Add or override rules from DIR.")
@click.option(
    "--fail-on",
    type=click.Choice(SEVERITIES[1:], case_sensitive=False),
    help="Exit with status 1 on a conclusion, verdict or finding of this severity or higher; 2 on a truncated file.",
)
@common.add_query_options
@common.join_option
@click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Files at a time. [default: one per core]")
@click.option("--scheduler", metavar="ADDRESS", help="Read the files on this Dask cluster, which must see them too.")
def analyze(
    captures: tuple[str, ...],
    output_format: str,
    output: str,
    top: int | None,
    show_all: bool,
    sort: str | None,
    verbose: bool,
    html: str | None,
    plots: str | None,
    rules: tuple[str, ...],
    fail_on: str | None,
    query: Query,
    join: bool,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    """Report what was slow or failed, why, and what to do next.

    CAPTURE is a pcap or pcapng file, compressed or not, or - for standard input. Several files, or a directory, are
    analyzed separately and summarized together.

    \b
    tcpforensics analyze capture.pcap
    tcpforensics analyze capture.pcap --host 10.0.0.5 --html report.html
    tcpforensics analyze captures/ --format csv -o flows.csv
    tcpdump -U -s 512 -w - | tcpforensics analyze -      (Ctrl-C prints the report)
    """
    if top and show_all:
        raise click.UsageError("give --top or --all, not both")
    lists_flows = bool(top or sort or rules or query.streams)
    only_top = output_format not in REPORT_FORMATS and bool(top or sort)
    shows_all = show_all or (only_top and not top)
    top = None if shows_all else top or DEFAULT_TOP
    encoder = None if output_format in REPORT_FORMATS else documents.create_encoder(output_format, verbose)
    request = AnalysisRequest(query, rules, top, sort or "trouble", only_top, verbose, fail_on, encoder)
    if join or not (scheduler or len(captures) > 1 or os.path.isdir(captures[0])):
        if scheduler:
            raise click.UsageError("--scheduler reads each file alone, so it cannot --join them")
        capture_input = CaptureInput.from_arguments(captures, query, join)
        result = _analyze_capture(capture_input, request, output, html, plots)
        _print_capture(capture_input, result, output_format, output, verbose, lists_flows, query.format_filters())
        if fail_on and result.capture.facts.is_incomplete:
            found = f"; up to there: {result.failure}" if result.failure else ""
            raise InputError(f"--fail-on cannot pass {capture_input.name}, which is truncated or corrupt{found}")
        failure = result.failure
    elif html or plots or "-" in captures:
        raise click.UsageError("--html, --plots and standard input need one capture; --join makes one of several files")
    else:
        failure = _analyze_files(captures, request, output_format, output, jobs, scheduler, lists_flows)
    if failure:
        click.echo(f"tcpforensics: --fail-on {fail_on}: {escape_unprintable(failure)}", err=True)
        sys.exit(EXIT_CHECK_FAILED)


def _analyze_capture(
    capture_input: CaptureInput, request: AnalysisRequest, output: str, html: str | None, plots: str | None
) -> CaptureResult:
    check_outputs([output, *filter(None, [html])], [*capture_input.sources, *expand_paths(request.rules)])
    needs_plots = bool(html or plots)
    query = replace(capture_input.query, events=needs_plots, packets=needs_plots, transactions=bool(html))
    request = replace(request, query=query)
    if plots:
        _check_plot_directory(plots)
    rules = RuleSet(request.rules)
    page = HtmlPage(rules) if html else None
    name = capture_input.sources[0] if len(capture_input.sources) == 1 else "-"  # hints must not name one joined file
    listeners: list[Listener] = [page.add_flow] if page else []
    # Only a bounded ranking retains its flows, so --all needs a second one for the graphs.
    plotted = None
    if plots and not request.top:
        plotted = SummaryCollector(rules, name, figures.MAX_PLOTTED_FLOWS, request.sort)
    listeners += [plotted.add] if plotted else []
    page_listeners = ([page.add_connection], [page.add_lookup]) if page else ([], [])
    analyzer = CaptureAnalyzer(name, request, rules, listeners, *page_listeners)
    with show_progress(capture_input.name) as progress:
        result = analyzer.run(capture_input.sources, progress)
    if html and page:
        write_atomic(html, page.render_html(result, capture_input.name), capture_input.sources)
    if plots:
        if plotted:
            plotted.build_summary()
        flows = (plotted or analyzer.collector).top_flows
        figures.write_plots(plots, result.capture, flows, capture_input.sources, rules)
        count, limit = result.summary.flows if plotted else len(flows), figures.MAX_PLOTTED_FLOWS
        if count > limit:
            print_warnings([f"--plots drew the first {limit} of {count:,} flows; --stream N draws any other"])
    return result


def _check_plot_directory(directory: str) -> None:
    ancestor = os.path.abspath(directory)
    while not os.path.exists(ancestor):
        ancestor = os.path.dirname(ancestor)
    if not os.path.isdir(ancestor) or not os.access(ancestor, os.W_OK):
        raise InputError(f"--plots {directory}: {ancestor} is not a writable directory")


def _print_capture(
    source: CaptureInput,
    result: CaptureResult,
    output_format: str,
    output: str,
    verbose: bool,
    lists_flows: bool,
    filters: str,
) -> None:
    if not (output_format == "text" and output == "-" and sys.stdout.isatty()):  # a terminal shows them in the report
        print_warnings(result.capture.warnings)
    if output_format == "text":
        with open_atomic_text(output) as text:
            print_report(source.name, result, verbose, text, lists_flows, filters)
    elif output_format == "markdown":
        write_text(output, format_markdown(source.name, result, filters))
    else:
        if not result.rows:
            print_warnings([source.describe_empty_selection(result.capture)])
        with open_atomic(output) as file:
            documents.write_capture(file, output_format, result, verbose)


def _analyze_files(
    paths: Sequence[str],
    request: AnalysisRequest,
    output_format: str,
    output: str,
    jobs: int | None,
    scheduler: str | None,
    lists_flows: bool,
) -> str:
    files = expand_paths(paths)
    check_outputs([output], [*files, *expand_paths(request.rules)])
    totals = MultiFileTotals(RuleSet(request.rules), request.query.causes)  # an invalid rule fails here, only once
    request = replace(request, rules=tuple(map(os.path.abspath, request.rules)))
    results = analyze_files(files, request, jobs, scheduler)
    with closing(results), show_progress(f"{len(files):,} files") as progress:
        file_results = _accumulate_results(results, totals, len(files), progress)
        if output_format in REPORT_FORMATS:
            for _ in file_results:
                pass
        else:
            with open_atomic(output) as file:
                documents.write_multi_file(file, output_format, file_results, request.verbose, totals.build_totals)
    if output_format in REPORT_FORMATS:
        summary, conclusions = totals.build_totals()
        if output_format == "markdown":
            write_text(output, format_multi_file_markdown(totals.rows, summary.evidence, conclusions))
        else:
            with open_atomic_text(output) as text:
                print_multi_file_report(totals.rows, summary, conclusions, request.verbose, text, lists_flows)
    _check_file_results(totals.rows, is_undecided=bool(request.fail_on) and not totals.failure)
    return totals.failure


def _accumulate_results(
    results: Iterable[FileResult], totals: MultiFileTotals, count: int, progress: Progress
) -> Iterator[FileResult]:
    for result in results:
        totals.add_result(result)
        progress(len(totals.rows), count)
        yield result


def _check_file_results(rows: Sequence[FileRow], is_undecided: bool) -> None:
    """Warn of files that were not read to their end. Raise if none was read, or if --fail-on `is_undecided`."""
    errors = [f"{row.name}: {row.error}" for row in rows if row.error]
    incomplete = [row.name for row in rows if row.is_incomplete]
    messages = [f"{len(errors):,} of {len(rows):,} files not read; {errors[0]}"] if errors else []
    if incomplete:
        messages.append(f"{len(incomplete):,} of {len(rows):,} files truncated or corrupt, first {incomplete[0]}")
    if len(errors) == len(rows) or (messages and is_undecided):
        raise InputError("; ".join(messages))
    print_warnings(messages)
