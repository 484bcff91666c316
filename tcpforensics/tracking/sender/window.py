# cython: language_level=3
"""The receive window as known to the sender."""

from tcpforensics.capture.flags import MAX_WINDOW_SCALE
from tcpforensics.common.native import Native

CLOSED_WINDOW_RATIO = 16  # an unscaled window this many times below its maximum is closed at any scale


class ReceiveWindow(Native):
    """Without a handshake, `window_scale` is the minimum at which all captured data fits in the window."""

    scale_known: bool
    window_scale: int
    advertised: int  # from the latest ACK; 0 before the first
    is_known: bool
    _max_advertised: int
    _ack: int

    def update(self, ack: int, advertised: int) -> None:
        self._ack, self.advertised, self.is_known = ack, advertised, True
        self._max_advertised = max(self._max_advertised, advertised)

    def get_size(self) -> int:
        return self.advertised << self.window_scale

    def compute_usable(self, end: int) -> int:
        # Compare with the maximum: data in flight may exceed a window that has just shrunk.
        while not self.scale_known and self._max_advertised and self.window_scale < MAX_WINDOW_SCALE:
            if end - self._ack <= (self._max_advertised + 1) << self.window_scale:
                break
            self.window_scale += 1
        return self._ack + self.get_size() - end

    def get_peak_ratio(self) -> float:
        return self.advertised / self._max_advertised if self._max_advertised else 0.0

    def is_closed(self, mss: int) -> bool:
        if not self.is_known or not self.advertised:
            return self.is_known
        if self.scale_known:
            return self.advertised < mss and 2 * self.advertised < self._max_advertised  # RFC 9293 §3.8.6.2.1
        return CLOSED_WINDOW_RATIO * self.advertised < self._max_advertised and self.get_size() < mss
