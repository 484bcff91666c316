"""Per-student feedback: self-contained HTML with embedded graphs, no scripts and no other student's name."""

from base64 import b64encode
from collections.abc import Iterator, Sequence

from jinja2 import Environment, PackageLoader
lazy from matplotlib.figure import Figure

from tcpforensics.errors import InputError
from tcpforensics.grading.evaluation import GradedRun
from tcpforensics.grading.experiment import Experiment
from tcpforensics.grading.loss_table import summarize_loss_runs
from tcpforensics.grading.results import SubmissionResult, format_points
from tcpforensics.graphs import PlotOptions
from tcpforensics.tools.tables.text import format_rows
lazy from tcpforensics.graphs.figures import build_figure, render_figure
lazy from tcpforensics.tools.compare.loss_plot import build_loss_figure

ZOOMED_GRAPH_KINDS = ("ladder", "tcptrace")  # zoomed to the loss episode in the answer key
ENVIRONMENT = Environment(loader=PackageLoader("tcpforensics", "grading"), autoescape=True, trim_blocks=True)
ENVIRONMENT.filters |= {"points": format_points, "cells": format_rows}


def render_feedback_page(title: str, result: SubmissionResult, graded: Sequence[GradedRun]) -> str:
    summary = summarize_loss_runs(graded) if result.loss_table else None
    loss_graph = summary and _encode_figure(build_loss_figure(summary.rows, summary.series))
    runs = [(entry.result, _render_graphs(entry)) for entry in graded]
    template = ENVIRONMENT.get_template("feedback.html.jinja")
    return template.render(title=title, result=result, runs=runs, loss_graph=loss_graph)


def _render_graphs(entry: GradedRun) -> Iterator[tuple[str, str, str]]:
    """Yield (kind, base64 PNG, error message) for each graph of the rubric."""
    if not isinstance(experiment := entry.evidence, Experiment):
        return
    losses = entry.result.losses
    for kind in entry.rubric.graphs:
        options = PlotOptions(loss=losses[-1]["number"] if losses and kind in ZOOMED_GRAPH_KINDS else None)
        try:
            png_base64 = _encode_figure(build_figure(kind, experiment.capture, experiment.flows, options))
        except InputError as error:
            yield kind, "", str(error)
        else:
            yield kind, png_base64, ""


def _encode_figure(figure: Figure) -> str:
    return b64encode(render_figure(figure, "png")).decode()
