"""Relates frames to the conclusions that cite them."""

from collections.abc import Iterable

from tcpforensics.conclusions.conclusion import Conclusion


def list_cited_frames(conclusion: Conclusion) -> list[int]:
    """Return the frames of all waits, those of the longest first. `Conclusion.frames` holds only the first few."""
    return list(dict.fromkeys(frame for wait in conclusion.waits for frame in wait.frames if frame))


def find_citing_conclusions(conclusions: Iterable[Conclusion], frame: int) -> list[Conclusion]:
    return [conclusion for conclusion in conclusions if frame in list_cited_frames(conclusion)]
