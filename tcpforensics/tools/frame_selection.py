"""Scans a capture for events, then copies the frames that the query selects."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.capture.frame_copier import FrameCopier
from tcpforensics.capture.layers import PENDING_FRAGMENT, get_layer_name
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.spool import rewind_sources
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.source import Progress, Source
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.packet_iterator import PacketIterator
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries.packets import view_columns
from tcpforensics.tracking.recorder import EVENT_COLUMNS

type FrameComment = tuple[int, str]  # (frame number, text)


@dataclass(frozen=True)
class FrameSelection:
    sources: Sequence[Source]
    capture: Capture
    frames: NDArray[np.int64] | None  # ascending; None selects all frames, including non-TCP
    conclusions: tuple[Conclusion, ...]

    @property
    def frame_count(self) -> int:
        return self.capture.facts.frames if self.frames is None else len(self.frames)

    @property
    def warnings(self) -> list[str]:
        fragments = self.capture.facts.skipped.get(get_layer_name(PENDING_FRAGMENT))
        if self.frames is None or not fragments:
            return []
        return ["the capture holds IP fragments, and of a fragmented segment only the last is copied"]

    def renumber_frames(self, frames: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map input `frames` to output frame numbers; unselected frames map to 0."""
        if self.frames is None:
            return frames
        input_frames = frames.astype(np.int64)
        indices = np.searchsorted(self.frames, input_frames)
        return np.where(self.frames.take(indices, mode="clip") == input_frames, indices + 1.0, 0.0)

    def copy_frames(self, file: IO[bytes], comments: Iterable[FrameComment], progress: Progress | None = None) -> int:
        """Write the selected frames to `file` as pcapng, ignoring frames appended after the scan.

        `comments` must be sorted by output frame number. Return the number of commented frames. TLS keys and
        resolved names are copied only with all frames, since they would disclose the connections that were left out.
        """
        selected_frames = array("q", b"" if self.frames is None else self.frames.tobytes())
        blocks: list[tuple[bool, bytes]] | None = [] if self.frames is None else None
        with closing(CaptureReader(rewind_sources(self.sources), progress, metadata_blocks=blocks)) as reader:
            copier = FrameCopier(reader, file, self.frame_count, selected_frames, blocks)
            for frame, text in comments:
                copier.add_comment(frame, text)
            copier.finish_copy()
        return copier.commented_frame_count


def select_frames(
    sources: Sequence[Source],
    query: Query,
    on_flow: Callable[[FlowResult], None],
    progress: Progress | None = None,
    rules: RuleSet | None = None,
) -> FrameSelection:
    """Scan `sources`, which must come from `spool_sources`, and select the frames that match `query`."""
    analyzer = CaptureAnalyzer("-", AnalysisRequest(replace(query, events=True)), rules or RuleSet(), [on_flow])
    if not query.has_filters:
        result = analyzer.run(sources, progress)
        return FrameSelection(sources, result.capture, None, result.conclusions)
    tracked_frames = FloatArray()

    def collect_frames(scan: Scan) -> None:
        PacketIterator(scan.reader, scan.tracker).collect_frames(tracked_frames)

    result = analyzer.run(sources, progress, collect_frames)
    capture = result.capture
    events = view_columns(capture.events, EVENT_COLUMNS)
    event_frames = events["frame"][events["time"] >= (query.start or -np.inf)]  # adds duplicates and ICMP errors
    frames = np.sort(np.concatenate([tracked_frames.values(), event_frames]), kind="stable")  # fast if nearly sorted
    return FrameSelection(sources, capture, frames[np.diff(frames, prepend=0) > 0].astype(np.int64), result.conclusions)
