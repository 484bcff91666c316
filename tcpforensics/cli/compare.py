"""`tcpforensics compare`."""

import sys
from functools import partial
from pathlib import Path

import click

from tcpforensics.analysis.query import Query
from tcpforensics.capture.directories import expand_paths
from tcpforensics.cli import EXIT_ERROR, common
from tcpforensics.common.outputs import open_atomic_text, write_atomic
from tcpforensics.errors import InputError
from tcpforensics.graphs import infer_image_format
lazy from tcpforensics.common.parallel import map_parallel
lazy from tcpforensics.graphs.figures import render_figure
lazy from tcpforensics.report.text.terminal_writer import TerminalWriter
lazy from tcpforensics.tools.compare.comparison import fit_series, read_comparison_row
lazy from tcpforensics.tools.compare.loss_plot import build_loss_figure
lazy from tcpforensics.tools.compare.service_changes import compare_outcomes
lazy from tcpforensics.tools.compare.text import format_comparison_csv, format_comparison_json, print_comparison


@click.command()
@common.captures_argument
@common.add_query_options
@common.add_output_options("text", "csv", "json")
@click.option("--plot", type=click.Path(), metavar="FILE", help="Draw rate against loss, to a .png, .svg or .pdf file.")
def compare(captures: tuple[str, ...], query: Query, output_format: str, output: str, plot: str | None) -> None:
    """Compare the captures before and after a fix, service by service, or the transfers of several runs.

    For two captures it tests whether response times, failures and conclusions differ by more than noise. For bulk
    transfers it lists the RTT, loss, rate, Mathis's prediction and verdict of each capture's largest flow.

    \b
    tcpforensics compare before.pcap after.pcap
    tcpforensics compare runs/ --plot mathis.png
    """
    image_format = None if plot is None else infer_image_format(plot)
    files = [file for path in captures for file in expand_paths([path])]
    common.check_outputs([output, plot] if plot else [output], files)
    on_disk = all(Path(capture).is_file() for capture in files)  # workers cannot read this process's pipes
    attempts = list(map_parallel(partial(read_comparison_row, query), files, None if on_disk else 1))
    rows = [attempt.row for attempt in attempts if attempt.row]
    outcomes = [attempt.outcome for attempt in attempts if attempt.outcome]
    changes = compare_outcomes(*outcomes) if len(attempts) == len(outcomes) == 2 else None
    if not rows and not changes:
        raise InputError(attempts[0].warnings[0])
    common.print_warnings(warning for attempt in attempts for warning in attempt.warnings)
    series = fit_series(rows)
    if output_format == "text":
        shows_runs = not changes or any(attempt.is_bulk for attempt in attempts)
        with open_atomic_text(output) as text:
            print_comparison(TerminalWriter(text), rows if shows_runs else [], series, changes)
    elif output_format == "csv":
        write_atomic(output, format_comparison_csv(rows, output != "-"))
    else:
        write_atomic(output, format_comparison_json(rows, series, changes))
    if plot and image_format:
        write_atomic(plot, render_figure(build_loss_figure(rows, series), image_format))
    if len(rows) < len(attempts) and not changes:
        sys.exit(EXIT_ERROR)
