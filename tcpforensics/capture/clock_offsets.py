"""The offsets between the clocks that stamped one capture."""

from dataclasses import dataclass, field

type Address = tuple[int, int]  # high and low half


@dataclass
class ClockOffsets:
    """Each offset is the number of nanoseconds to add to a timestamp."""

    by_interface: dict[int, int] = field(default_factory=dict)
    by_source: dict[Address, int] = field(default_factory=dict)  # if each direction has a clock, and no interface

    def get_span_ns(self) -> int:
        offsets = [0, *self.by_interface.values(), *self.by_source.values()]
        return max(offsets) - min(offsets)

    def get_offset(self, interface_id: int, src: Address, dst: Address, gap_ns: int) -> int:
        """`gap_ns` is the uncorrected timestamp minus the corrected time of the previous packet."""
        if not self.by_source:
            return self.by_interface.get(interface_id, 0)
        if src in self.by_source:
            return self.by_source[src]
        offset_ns = next(filter(None, self.by_source.values()))  # one of the two clocks is the reference
        if dst in self.by_source:
            return offset_ns - self.by_source[dst]
        return offset_ns if abs(gap_ns + offset_ns) < abs(gap_ns) else 0
