"""Compares our labels with Wireshark's flags, frame by frame."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec import Struct, field

from tcpforensics.analysis.flow.flow_result import MAX_EVIDENCE_FRAMES
from tcpforensics.common.source import Progress
from tcpforensics.timeseries.packets import get_events
from tcpforensics.tools.crosscheck.reasons import LabelPair, get_disagreement_reason
from tcpforensics.tools.crosscheck.tshark import Tshark
from tcpforensics.tools.explain.labels import format_evidence
from tcpforensics.tools.explain.loss_explanation import EventRow, iter_event_rows
from tcpforensics.tools.frame_selection import FrameSelection
from tcpforensics.tracking.event_kinds import EVENT_NAMES, UNKNOWN_RETRANSMIT

RETRANSMISSION_LABELS = EVENT_NAMES[: UNKNOWN_RETRANSMIT + 1]
RETRANSMISSION_FLAGS = ("fast_retransmission", "spurious_retransmission", "retransmission")
OLD_SEQ_LABELS = ("out_of_order", "zero_window_probe", "keep_alive")  # the same names in both tools

# (our labels, Wireshark's flags). Per group, each tool contributes only the first name that the frame has.
EXCLUSIVE_LABEL_GROUPS = (
    ((*RETRANSMISSION_LABELS, *OLD_SEQ_LABELS), (*RETRANSMISSION_FLAGS, *OLD_SEQ_LABELS)),
    (("needless",), ("spurious_retransmission",)),
    (("duplicate_ack", "window_update"), ("duplicate_ack", "window_update")),
    (("zero_window",), ("zero_window",)),
    (("window_full",), ("window_full",)),
    (("capture_gap",), ("ack_lost_segment",)),
)
EQUIVALENT_LABELS = {
    ("retransmit_fast", "fast_retransmission"),
    ("needless", "spurious_retransmission"),
    ("capture_gap", "ack_lost_segment"),
    *((ours, "retransmission") for ours in RETRANSMISSION_LABELS if ours != "retransmit_fast"),
    *((ours, "spurious_retransmission") for ours in RETRANSMISSION_LABELS),  # this flag does not identify the trigger
}
AGREEMENT_ROWS = {
    "any retransmission": (RETRANSMISSION_LABELS, RETRANSMISSION_FLAGS),
    "fast retransmit": (("retransmit_fast",), ("fast_retransmission",)),
    "spurious retransmission": (("needless",), ("spurious_retransmission",)),
    "out of order": (("out_of_order",), ("out_of_order",)),
    "duplicate ACK": (("duplicate_ack",), ("duplicate_ack",)),
    "window update": (("window_update",), ("window_update",)),
    "window full": (("window_full",), ("window_full",)),
    "zero window": (("zero_window",), ("zero_window",)),
    "zero window probe": (("zero_window_probe",), ("zero_window_probe",)),
    "keep-alive": (("keep_alive",), ("keep_alive",)),
    "ACK of data not captured": (("capture_gap",), ("ack_lost_segment",)),
}


class LabelAgreement(Struct):
    label: str = field(name="label")
    both: int = field(name="both", default=0)  # frame counts
    only_ours: int = field(name="only_ours", default=0)
    only_wireshark: int = field(name="only_wireshark", default=0)


class LabelDisagreement(Struct):
    ours: str | None = field(name="ours")
    wireshark: str | None = field(name="wireshark")
    reason: str = field(name="why")
    evidence: str | None = field(name="evidence")  # our evidence for the first frame
    count: int = field(name="count", default=0)
    frames: list[int] = field(name="frames", default_factory=list)


class CrosscheckResult(NamedTuple):
    tshark: str
    frames: int
    agreement: list[LabelAgreement]
    disagreements: list[LabelDisagreement]  # by descending count

    def to_record(self) -> dict[str, object]:
        header = {"tshark": self.tshark, "frames": self.frames}
        return {**header, "agreement": self.agreement, "disagreements": self.disagreements}


def crosscheck_capture(selection: FrameSelection, tshark: Tshark, progress: Progress) -> CrosscheckResult:
    """Run `tshark` on a temporary copy of `selection`, so it need not handle compression or frame filters."""
    with TemporaryDirectory(prefix="tcpforensics-") as directory:
        path = Path(directory, "frames.pcapng")
        with path.open("wb") as file:
            selection.copy_frames(file, ())
        flags = tshark.read_flags(path, selection.frame_count, progress)
    if selection.frames is not None:
        flags = {int(selection.frames[frame - 1]): names for frame, names in flags.items()}
    labels: dict[int, dict[str, EventRow]] = defaultdict(dict)
    for event in iter_event_rows(get_events(selection.capture)):
        if selection.frames is None or event.frame >= selection.frames[0]:
            labels[event.frame][EVENT_NAMES[event.kind]] = event
    return CrosscheckResult(tshark.version, selection.frame_count, *compare_labels(labels, flags))


def compare_labels(
    labels: dict[int, dict[str, EventRow]], flags: dict[int, set[str]]
) -> tuple[list[LabelAgreement], list[LabelDisagreement]]:
    frames_by_labels: dict[tuple[frozenset[str], frozenset[str]], list[int]] = defaultdict(list)
    for frame in sorted(labels.keys() | flags.keys()):
        frames_by_labels[frozenset(labels.get(frame, ())), frozenset(flags.get(frame, ()))].append(frame)
    rows = [LabelAgreement(label) for label in AGREEMENT_ROWS]
    disagreements: dict[LabelPair, LabelDisagreement] = {}
    for (ours, theirs), frames in frames_by_labels.items():  # ordered by first frame
        for row in rows:
            _update_agreement(row, ours, theirs, len(frames))
        for pair in _find_differences(ours, theirs):
            evidence = format_evidence(labels[frames[0]][pair[0]]) if pair[0] else None
            entry = disagreements.setdefault(pair, LabelDisagreement(*pair, get_disagreement_reason(*pair), evidence))
            entry.count += len(frames)
            entry.frames = sorted(entry.frames + frames[:MAX_EVIDENCE_FRAMES])[:MAX_EVIDENCE_FRAMES]
    return rows, sorted(disagreements.values(), key=lambda entry: -entry.count)


def _update_agreement(row: LabelAgreement, ours: frozenset[str], theirs: frozenset[str], frame_count: int) -> None:
    our_names, their_names = AGREEMENT_ROWS[row.label]
    has_label, has_flag = not ours.isdisjoint(our_names), not theirs.isdisjoint(their_names)
    row.both += frame_count * (has_label and has_flag)
    row.only_ours += frame_count * (has_label and not has_flag)
    row.only_wireshark += frame_count * (has_flag and not has_label)


def _find_differences(ours: frozenset[str], theirs: frozenset[str]) -> list[LabelPair]:
    differences = []
    for our_names, their_names in EXCLUSIVE_LABEL_GROUPS:
        our_label = next((name for name in our_names if name in ours), None)
        their_flag = next((name for name in their_names if name in theirs), None)
        if our_label != their_flag and (our_label, their_flag) not in EQUIVALENT_LABELS:
            differences.append(("capture_duplicate" if "capture_duplicate" in ours else our_label, their_flag))
    return list(dict.fromkeys(differences))
