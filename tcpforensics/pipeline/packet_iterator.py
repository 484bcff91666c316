# cython: language_level=3
"""Drives a scan's tracker one packet at a time and exposes each packet's flow."""

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.segment import Segment
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.tracker import ConnectionTracker


class PacketIterator(Native):
    """Iterates over packets that belong to a flow, within the query's time range. Use in the scan's `read` callback."""

    flow: Flow
    time: float  # seconds since the first frame; monotonic
    segment: Segment
    _reader: CaptureReader
    _tracker: ConnectionTracker

    def __init__(self, reader: CaptureReader, tracker: ConnectionTracker) -> None:
        self._reader, self._tracker, self.segment = reader, tracker, reader.segment

    def next_packet(self) -> bool:
        tracker = self._tracker
        while self._reader.read_segment():
            tracker.process_segment(self.segment)
            self.time = max(self.time, tracker.settings.clock.to_seconds(self.segment.time_ns))
            if tracker.flow is not None and self.time >= tracker.settings.start_s:
                self.flow = tracker.flow
                return True
        return False

    def get_peer(self) -> Flow | None:
        """Return the reverse flow, or None if the current packet finalized the connection."""
        entry = self._tracker.entry
        return None if entry is None or entry.connection is None else entry.connection.get_peer(self.flow)

    def seek_frame(self, frame: int) -> bool:
        """Advance to `frame`. Return False if it belongs to no flow."""
        while self.next_packet():
            if self.segment.frame == frame or (self.segment.frame > frame and self._reader.sorter is None):
                return self.segment.frame == frame
        return False

    def collect_frames(self, frames: FloatArray) -> None:
        """Append to `frames` the frame numbers of connections whose events are recorded."""
        while self.next_packet():
            if self.flow.recorder.events is not None:
                frames.append(self.segment.frame)
