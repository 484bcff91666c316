# cython: language_level=3
"""Collects the frames of the selected connections, with their duplicates and ICMP errors, and of DNS lookups."""

from collections.abc import Callable

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.segment import Segment
from tcpforensics.common.containers import FloatArray
from tcpforensics.protocols.message_types import DNS_MESSAGE
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.tracker import ConnectionTracker


def collect_related_frames(
    reader: CaptureReader, tracker: ConnectionTracker, frames: FloatArray, is_dns_selected: Callable[[Segment], bool]
) -> None:
    """Process all packets. A connection is selected if its events are recorded."""
    segment: Segment = reader.segment
    keys: set[int] = set()  # hashes of the selected 4-tuples; an ICMP error has the one that it quotes
    while reader.read_segment():
        tracker.process_segment(segment)
        flow: Flow | None = tracker.flow
        if flow is not None and flow.recorder.events is not None:
            keys.add(segment.hash_four_tuple())
            frames.append(segment.frame)
        elif (flow is None and segment.hash_four_tuple() in keys) or (
            segment.message_type == DNS_MESSAGE and is_dns_selected(segment)
        ):
            frames.append(segment.frame)
