"""Reads one student's captures, logs and answer forms."""

import io
from collections import ChainMap
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.common.ranking import LargestFlows
from tcpforensics.errors import InputError, describe_input_error
from tcpforensics.grading.answer_form import FilledForm, read_form
from tcpforensics.grading.experiment import Evidence, Experiment, group_experiments
from tcpforensics.grading.logs import LoggedFlow, group_logged_flows, read_log
from tcpforensics.grading.rubric import Rubric
from tcpforensics.grading.submission_scanner import CAPTURE, FORM, HEADER_BYTES, SubmissionFile
from tcpforensics.metrics import Metrics
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tools.tables.frames import read_frames

MAX_FILES = 128  # per student; the complete lab has about 25 runs, each with a capture and two logs
MAX_FRAMES = 3_000_000  # per capture; 40 s at 100 Mbit/s is 500,000
MAX_FLOWS = 32  # per capture, largest first
IDENTITY_METRICS = ("src_port", "bytes", "duration_s")


@dataclass
class StudentWork:
    candidates: list[list[Evidence]]  # for each rubric; captures precede logs
    forms: list[FilledForm] = field(default_factory=list)
    open_errors: list[str] = field(default_factory=list)  # of files that may be sound work
    content_errors: list[str] = field(default_factory=list)  # of captures that opened, and hold nothing to grade


def read_work(files: Sequence[SubmissionFile], rubrics: Sequence[Rubric], query: Query) -> StudentWork:
    work = StudentWork([[] for _ in rubrics])
    if len(files) > MAX_FILES:
        work.open_errors.append(f"{len(files):,} files are more than the limit of {MAX_FILES} for one student")
        return work
    logged_flows: list[tuple[str, LoggedFlow]] = []
    for file in files:
        name = "/".join(file.parts)
        try:
            if file.path is None:
                raise InputError(file.error)
            if file.kind == CAPTURE:
                _add_capture(work, name, file.path, rubrics, query)
            elif file.kind == FORM:
                with Path(file.path).open("rb") as form:
                    work.forms.append(read_form(name, form.read(HEADER_BYTES)) or {})
            else:
                logged_flows += [(file.kind, flow) for flow in read_log(file.kind, name, file.path)]
        except InputError as error:
            work.open_errors.append(str(error))
        except OSError as error:
            work.open_errors.append(f"{file.parts[-1]}: {describe_input_error(error)}")
    for rubric, candidates in zip(rubrics, work.candidates, strict=True):
        candidates += group_logged_flows([flow for kind, flow in logged_flows if kind in rubric.logs])
        candidates[:] = _drop_copies(candidates)
    return work


def _drop_copies(candidates: list[Evidence]) -> list[Evidence]:
    """Keep the first of each transfer, so that one recording under several names cannot fill several runs."""
    originals: dict[tuple[object, ...], Evidence] = {}
    for candidate in candidates:
        originals.setdefault(tuple(candidate[name] for name in IDENTITY_METRICS), candidate)
    return list(originals.values())


def _add_capture(work: StudentWork, name: str, path: str, rubrics: Sequence[Rubric], query: Query) -> None:
    largest = LargestFlows[FlowResult](MAX_FLOWS)
    selections = [[LargestFlows[FlowResult](MAX_FLOWS) for _ in rubric.selectors] for rubric in rubrics]

    def add_flow(flow: FlowResult) -> None:
        largest.add(flow)
        for rubric, selected in zip(rubrics, selections, strict=True):
            for selector, flows in zip(rubric.selectors, selected, strict=True):
                if flow.bytes and selector.is_true(ChainMap(rubric.setup, Metrics(flow))):  # type: ignore[arg-type]
                    flows.add(flow)

    def check_size(*_: object) -> None:
        if scan.reader.get_statistics().frames > MAX_FRAMES:
            raise InputError(f"{name}: more than the limit of {MAX_FRAMES:,} frames for grading")

    with io.FileIO(path) as source:
        source.name = name  # used in error messages
        scan = Scan([source], replace(query, events=True, packets=True), add_flow, check_size)
        capture = scan.run()
    flows = largest.get_flows()
    if not (groups := group_experiments(flows)):
        cause = "no connection carried data; was the server running?" if flows else "there is no TCP connection in it"
        if query.has_filters and capture.connections:
            cause = f"no connection that carried data matches {query.format_filters()}"
        is_undecoded = capture.warnings and not capture.facts.tcp_packets
        errors = work.open_errors if is_undecoded else work.content_errors
        errors.append("; ".join([f"{name}: {cause}", *capture.warnings[:1]]))
        return
    build_experiment = partial(Experiment, name, capture, read_frames=partial(read_frames, [path], query))
    experiments = list(map(build_experiment, groups))
    for candidates, selected in zip(work.candidates, selections, strict=True):
        chosen = sorted(next(filter(None, (flows.get_flows() for flows in selected)), []), key=lambda flow: flow.id)
        for number, flow in enumerate(chosen, 1):
            candidates.append(experiment := build_experiment([flow]))
            experiment.update(flow_number=number, selected_flows=len(chosen))
        candidates += [] if chosen else experiments
