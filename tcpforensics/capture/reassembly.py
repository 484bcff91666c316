"""IP fragment reassembly (RFC 791 §3.2, RFC 8200 §4.5) in bounded memory."""

from collections.abc import Hashable

MAX_PENDING_DATAGRAMS = 256  # fragments arrive back to back, so few datagrams are incomplete at once
MAX_FRAGMENTS = 256  # a maximum-size datagram over a 576-byte MTU has 119
REASSEMBLY_TIMEOUT_NS = 30 * 10**9  # Linux's ipfrag_time; a later fragment with the same ID starts a new datagram


class FragmentBuffer:
    def __init__(self, time_ns: int) -> None:
        self.first_time_ns = time_ns
        self.is_tcp = False
        self.total_len: int | None = None  # known from the last fragment
        self.wire_ends: dict[int, int] = {}  # start offset to end offset
        self.captured_ends: dict[int, int] = {}
        self.data = bytearray()

    def is_expired(self, time_ns: int) -> bool:
        return abs(time_ns - self.first_time_ns) > REASSEMBLY_TIMEOUT_NS or len(self.wire_ends) >= MAX_FRAGMENTS

    def add_fragment(self, offset: int, length: int, data: memoryview) -> None:
        self.wire_ends[offset] = offset + length
        self.captured_ends[offset] = offset + len(data)
        self.data += bytes(max(0, offset - len(self.data)))
        self.data[offset : offset + len(data)] = data


def get_contiguous_length(ends: dict[int, int]) -> int:
    contiguous_end = 0
    for start in sorted(ends):
        if start <= contiguous_end:
            contiguous_end = max(contiguous_end, ends[start])
    return contiguous_end


class FragmentReassembler:
    def __init__(self) -> None:
        self._pending: dict[Hashable, FragmentBuffer] = {}
        self.incomplete_tcp_count = 0  # TCP datagrams with a first fragment but others missing

    def add_fragment(
        self, key: Hashable, time_ns: int, offset: int, length: int, data: memoryview, is_last: bool, is_tcp: bool
    ) -> tuple[bytearray, int] | None:
        """Return the captured payload and its wire length if this fragment completes a datagram, else None."""
        datagram = self._pending.get(key)
        if datagram is None or datagram.is_expired(time_ns):
            self._pending.pop(key, None)
            if len(self._pending) >= MAX_PENDING_DATAGRAMS:
                del self._pending[next(iter(self._pending))]
            datagram = self._pending[key] = FragmentBuffer(time_ns)
        datagram.add_fragment(offset, length, data)
        if is_tcp and offset == 0 and not datagram.is_tcp:
            datagram.is_tcp = True
            self.incomplete_tcp_count += 1
        if is_last:
            datagram.total_len = offset + length
        if datagram.total_len is None or get_contiguous_length(datagram.wire_ends) < datagram.total_len:
            return None
        del self._pending[key]
        self.incomplete_tcp_count -= datagram.is_tcp
        captured_len = min(datagram.total_len, get_contiguous_length(datagram.captured_ends))
        return datagram.data[:captured_len], datagram.total_len
