"""Flow graphs, built by `figures.py`. This module defines the options and imports no plotting library."""

import os
from dataclasses import dataclass

from tcpforensics.errors import InputError

GRAPH_KINDS = ("overview", "stevens", "tcptrace", "throughput", "rtt", "window", "cwnd", "ladder")
PLOT_KINDS = (*GRAPH_KINDS, "waterfall")  # the waterfall shows a whole capture, not one flow
OVERLAY_KINDS = ("cwnd", "throughput", "rtt", "stevens")  # these can show several flows
IMAGE_FORMATS = ("png", "svg", "pdf")
MAX_FLOWS_PER_GRAPH = 8  # the size of the colour-blind-safe palette


def infer_image_format(path: str) -> str:
    """Return the image format for the extension of `path`; "png" for standard output."""
    image_format = "png" if path == "-" else os.path.splitext(path)[1].lower().removeprefix(".")
    if image_format not in IMAGE_FORMATS:
        raise InputError(f"{path}: the name must end in .png, .svg or .pdf, which sets the format")
    return image_format


@dataclass(frozen=True)
class PlotOptions:
    """`start` and `end` are seconds from the capture's first frame. They restrict the view, not the analysis."""

    start: float | None = None
    end: float | None = None
    loss: int | None = None  # 1-based loss episode to zoom to
    ss_log: str | os.PathLike[str] | None = None  # CSV of `ss -ti` samples, for the `cwnd` graph
    title: str | None = None
    by_round: bool = False  # cwnd against the round number instead of time

    @property
    def is_zoomed(self) -> bool:
        return (self.start, self.end, self.loss) != (None, None, None)

    def validate_kind(self, kind: str) -> None:
        if kind not in PLOT_KINDS:
            raise InputError(f"there is no graph called {kind!r}; choose from {', '.join(PLOT_KINDS)}")
        if self.ss_log is not None and kind != "cwnd":
            raise InputError("an ss log is drawn only on the cwnd graph; add --kind cwnd")
        if self.by_round and (kind != "cwnd" or self.ss_log is not None):
            raise InputError("--by-round applies only to --kind cwnd, and not with --ss-log")
        if self.loss is not None and kind == "waterfall":
            raise InputError("the waterfall has no loss episodes; narrow it with --from and --to instead of --loss")
