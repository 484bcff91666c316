# cython: language_level=3
"""Estimates the effective MSS, which gives the number of wire segments in an offloaded frame."""

from tcpforensics.common.native import Native

DEFAULT_MSS = 536  # RFC 9293 §3.7.1: every host accepts this size
MAX_OPTION_BYTES = 40
ETHERNET_MTU = 1500
# Most common first: the first match is used.
COMMON_MTUS = (1500, 9000, 9001, 1492, 1480, 1476, 1460, 1450, 1440, 1420, 1400, 1280, 8500, 8896, 4470)
MIN_EQUAL_SEGMENTS = 4  # consecutive and without PSH, which would mark the end of an application write


class MssEstimator(Native):
    mss: int  # payload bytes, excluding options
    is_confirmed: bool
    offloaded_frames: int  # frames with a payload above `mss`
    negotiated_mss: int  # 0 without a handshake
    _repeated_length: int
    _repeat_count: int

    def __init__(self) -> None:
        self.mss = DEFAULT_MSS

    def set_negotiated_mss(self, mss: int) -> None:
        self.mss = self.negotiated_mss = max(mss, 1)
        self.is_confirmed = True

    def lower_mss(self, mss: int) -> None:
        """Apply a path MTU. If the sender ignores it, its next full segment restores `mss`."""
        if DEFAULT_MSS <= 2 * mss < 2 * self.mss:
            self.mss = mss

    def count_segments(self, length: int) -> int:
        return 1 if length <= self.mss else (length + self.mss - 1) // self.mss

    def update(self, length: int, header_bytes: int, has_psh: bool) -> int:
        """Update `mss` from a payload of `length` bytes, and return its number of wire segments."""
        if length == self.mss:
            self._repeat_count = 0
            return 1
        if length < self.mss:
            self._on_short_segment(length, has_psh)
            return 1
        self._repeat_count = 0
        if self.negotiated_mss and length % self.negotiated_mss == 0:
            self.mss = self.negotiated_mss
        elif self.negotiated_mss and length <= self.negotiated_mss + MAX_OPTION_BYTES:
            self.mss = length  # not every stack deducts its options
        elif not self.negotiated_mss and (not self.is_confirmed or length % self.mss):
            self._infer_mss(length, header_bytes)
        self.offloaded_frames += length > self.mss
        return self.count_segments(length)

    def _on_short_segment(self, length: int, has_psh: bool) -> None:
        """Lower `mss` if the path MTU or per-segment options allow less than the negotiated value."""
        if has_psh or 2 * length < DEFAULT_MSS:
            return
        self._repeat_count = self._repeat_count + 1 if length == self._repeated_length else 1
        self._repeated_length = length
        if self._repeat_count >= MIN_EQUAL_SEGMENTS:
            self.mss, self.is_confirmed = length, True

    def _infer_mss(self, length: int, header_bytes: int) -> None:
        for mtu in COMMON_MTUS:
            payload: int = mtu - header_bytes
            if payload > 0 and length % payload == 0 and (not self.is_confirmed or length == payload):
                self.mss, self.is_confirmed = payload, True
                return
        if length + header_bytes <= ETHERNET_MTU:
            self.mss = length
        elif not self.is_confirmed:
            self.mss = max(DEFAULT_MSS, ETHERNET_MTU - header_bytes)
