# cython: language_level=3
"""Copies a capture's frames to a pcapng file and adds packet comments."""

from array import array
from typing import IO

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.record import FrameRecord
from tcpforensics.capture.writer import PcapngWriter
from tcpforensics.common.native import Int64View, Native

COMMENT_PREFIX = "tcpforensics: "
BATCH_BYTES = 1 << 17  # amortises write calls and fits in the CPU cache


class FrameCopier(Native):
    """Drops existing comments that start with `COMMENT_PREFIX` and preserves others. Uses output frame numbers."""

    commented_frame_count: int
    _reader: CaptureReader
    _writer: PcapngWriter
    _frame_count: int
    _selection: Int64View
    _frames_read: int
    _pending_frame: int  # read but not yet written; still accepts comments
    _record: FrameRecord
    _comments: list[str]
    _metadata_blocks: list[tuple[bool, bytes]] | None

    def __init__(
        self,
        reader: CaptureReader,
        file: IO[bytes],
        frame_count: int,
        selected_frames: array[int],
        metadata_blocks: list[tuple[bool, bytes]] | None = None,
    ) -> None:
        """Copy `frame_count` frames: `selected_frames` (ascending input numbers), or the first ones if it is empty.

        `metadata_blocks` is the list that `reader` appends to. Each block keeps its position among the frames.
        """
        self._metadata_blocks = metadata_blocks
        self._reader, self._writer = reader, PcapngWriter(file, BATCH_BYTES)
        self._frame_count, self._selection = frame_count, selected_frames
        self._record, self._comments = FrameRecord(0, 0, b"", 0), []
        self._read_next_frame()

    def add_comment(self, frame: int, text: str) -> None:
        """Add `text` to `frame`. Calls must be in ascending `frame` order."""
        self._copy_frames_before(frame)
        self._comments.append(COMMENT_PREFIX + text)

    def finish_copy(self) -> None:
        self._copy_frames_before(self._frame_count + 1)
        if self._metadata_blocks is not None:
            self._reader.read_frame()  # names usually follow the last frame
            self._copy_metadata()
        self._writer.flush()

    def _copy_metadata(self) -> None:
        if self._metadata_blocks:
            for is_big_endian, block in self._metadata_blocks:
                self._writer.write_block(is_big_endian, block)
            self._metadata_blocks.clear()

    def _copy_frames_before(self, frame: int) -> None:
        while self._pending_frame < frame and self._pending_frame <= self._frame_count:
            if self._record.comments:
                foreign = [text for text in self._record.comments if not text.startswith(COMMENT_PREFIX)]
                self._record.comments = tuple(foreign)
            self._copy_metadata()
            self._writer.write(self._record, self._comments)
            if self._comments:
                self.commented_frame_count += 1
                self._comments = []
            self._read_next_frame()

    def _read_next_frame(self) -> None:
        self._pending_frame += 1
        if self._pending_frame > self._frame_count:
            return
        input_frame: int = self._selection[self._pending_frame - 1] if len(self._selection) else self._pending_frame
        while self._frames_read < input_frame and self._reader.read_frame():
            self._frames_read += 1
        if self._frames_read == input_frame:
            self._reader.fill_record(self._record)
        else:  # the file was truncated after the scan
            self._frame_count = self._pending_frame - 1
