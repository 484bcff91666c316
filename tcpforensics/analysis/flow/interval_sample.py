# cython: language_level=3
"""Samples a long flow's intervals in bounded memory."""

from tcpforensics.common.native import Native
from tcpforensics.tracking.sender.intervals import SenderInterval

BLOCK_INTERVALS = 256  # consecutive, so that a block shows cwnd's growth
MAX_BLOCKS = 12  # above this, every second block is dropped


class IntervalSample(Native):
    """Evenly spaced blocks of consecutive intervals, starting with the flow's first."""

    blocks: list[list[SenderInterval]]
    _block_count: int  # including dropped blocks
    _stride: int

    def __init__(self) -> None:
        self.blocks, self._stride = [], 1

    def add_batch(self, intervals: list[SenderInterval]) -> None:
        for start in range(0, len(intervals), BLOCK_INTERVALS):
            if not self._block_count % self._stride:
                if len(self.blocks) >= MAX_BLOCKS:
                    self.blocks, self._stride = self.blocks[::2], 2 * self._stride
                self.blocks.append(intervals[start : start + BLOCK_INTERVALS])
            self._block_count += 1
