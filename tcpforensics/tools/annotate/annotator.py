"""Writes a capture's frames with conclusions, verdicts and event labels as packet comments."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import IO

import numpy as np

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.source import Progress
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.rule_engine.rules import Finding, RuleSet
from tcpforensics.timeseries.packets import iter_event_batches
from tcpforensics.tools.cited_frames import list_cited_frames
from tcpforensics.tools.explain.labels import format_evidence
from tcpforensics.tools.explain.loss_explanation import iter_event_rows
from tcpforensics.tools.frame_selection import FrameComment, FrameSelection
from tcpforensics.tracking.event_kinds import EVENT_NAMES

BATCH_EVENTS = 1 << 12  # keeps one batch's strings in the CPU cache
FRAME_KEY = itemgetter(0)  # sort key of a FrameComment
FRAME_COLUMNS = ("frame", "earlier_frame", "trigger_frame")

type CommentBatch = list[FrameComment]


class VerdictCollector:
    """Collects comments per flow: the verdict on the connection's first frame, findings on their evidence frames."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self.comments: CommentBatch = []

    def add(self, flow: FlowResult) -> None:
        diagnosis = self._rules.diagnose_flow(flow)
        first_frame = min(side.counters.first_frame for side in (flow.track, flow.peer) if side.counters.packets)
        verdict = f"verdict {flow.limit} for {flow.src} → {flow.dst}: {_format_finding(diagnosis.verdict)}"
        self.comments.append((first_frame, verdict))
        for finding in diagnosis.unsuppressed_findings:
            frame = min(finding.frames, default=first_frame)
            self.comments.append((frame, f"finding {finding.rule}: {_format_finding(finding)}"))


def write_annotated_capture(
    file: IO[bytes], selection: FrameSelection, verdicts: VerdictCollector, progress: Progress | None = None
) -> int:
    """Return the number of commented frames. Replace comments from an earlier run and preserve all others."""
    diagnoses = [*chain.from_iterable(map(_build_conclusion_comments, selection.conclusions)), *verdicts.comments]
    comments = _merge_comments(_renumber_comments(selection, diagnoses), _iter_label_batches(selection))
    return selection.copy_frames(file, chain.from_iterable(comments), progress)


def _build_conclusion_comments(conclusion: Conclusion) -> CommentBatch:
    """Put the whole text on the first frame of the longest wait, or else of the file, and the title on the others."""
    first_frame, *other_frames = list_cited_frames(conclusion) or [1]
    label = f"conclusion {conclusion.cause} ({conclusion.severity})"
    titles = [(frame, f"evidence for {label}: {conclusion.title}") for frame in other_frames]
    return [(first_frame, f"{label}: {_format_finding(conclusion)}"), *titles]


def _format_finding(finding: Finding | Conclusion) -> str:
    sentences = f"{finding.title.rstrip('.')}.", finding.message, finding.fix and f"Next: {finding.fix}"
    return " ".join(filter(None, sentences))


def _renumber_comments(selection: FrameSelection, comments: CommentBatch) -> CommentBatch:
    """Convert `comments` to output frame numbers. A comment on an unselected frame moves to frame 1."""
    frames = selection.renumber_frames(np.array([frame for frame, _ in comments], dtype=float))
    return sorted(((max(1, int(n)), text) for n, (_, text) in zip(frames, comments, strict=True)), key=FRAME_KEY)


def _iter_label_batches(selection: FrameSelection) -> Iterator[CommentBatch]:
    for batch in iter_event_batches(selection.capture, BATCH_EVENTS):
        batch |= {name: selection.renumber_frames(batch[name]) for name in FRAME_COLUMNS}
        yield [(e.frame, f"{EVENT_NAMES[e.kind]}: {format_evidence(e)}") for e in iter_event_rows(batch) if e.frame]


def _merge_comments(verdicts: CommentBatch, batches: Iterator[CommentBatch]) -> Iterator[CommentBatch]:
    """Merge `verdicts` and `batches` by frame. Within a frame, verdicts precede labels."""
    start_index = 0
    for labels in filter(None, batches):
        end_index = bisect_right(verdicts, FRAME_KEY(labels[-1]), key=FRAME_KEY)
        yield sorted(verdicts[start_index:end_index] + labels, key=FRAME_KEY)
        start_index = end_index
    yield verdicts[start_index:]
