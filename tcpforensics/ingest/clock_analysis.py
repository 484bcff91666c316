"""Tells a clock step, two clocks and a file out of time order apart, by the order that TCP itself imposes.

A direction's sequence numbers and ACK numbers advance with time, and an ACK follows its data. A step violates the first
rule, a second clock violates the other for a whole direction, and a file that is merely unsorted violates neither.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

from tcpforensics.capture.clock_offsets import ClockOffsets
from tcpforensics.capture.four_tuple import FourTuple, reverse_tuple
from tcpforensics.capture.serial_numbers import HALF32, MASK32

NS_PER_SECOND = 1_000_000_000
MIN_OFFSET_NS = 50_000_000  # the tracker's reorder buffer absorbs less
MIN_SAMPLE_COUNT = 3
MIN_EARLY_DIRECTION_SHARE = 0.25  # two clocks affect one direction of each connection; a step affects few


class Advance(NamedTuple):
    """The first packet to reach the sequence or ACK number `number`."""

    number: int
    time_ns: int
    interface_id: int


class AckDelays(NamedTuple):
    """The times from one direction's data to its ACKs."""

    delays_ns: list[int]
    interface_ids: tuple[int, int]  # of the data and of the ACKs


class DirectionSamples:
    def __init__(self) -> None:
        self.data: list[Advance] = []
        self.acks: list[Advance] = []
        self.copy_delays_ns: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # by (lower, higher) interface
        self._first_copies: dict[Hashable, tuple[int, int]] = {}

    def add_data(self, end: int, packet_id: Hashable, time_ns: int, interface_id: int) -> None:
        _append_advance(self.data, end, time_ns, interface_id)
        first_id, first_ns = self._first_copies.setdefault(packet_id, (interface_id, time_ns))
        if first_id < interface_id:
            self.copy_delays_ns[first_id, interface_id].append(time_ns - first_ns)
        elif first_id > interface_id:
            self.copy_delays_ns[interface_id, first_id].append(first_ns - time_ns)

    def add_ack(self, ack: int, time_ns: int, interface_id: int) -> None:
        _append_advance(self.acks, ack, time_ns, interface_id)


class ClockAnalysis:
    def __init__(self) -> None:
        self._directions: defaultdict[FourTuple, DirectionSamples] = defaultdict(DirectionSamples)

    def get_direction(self, four_tuple: FourTuple) -> DirectionSamples:
        return self._directions[four_tuple]

    def has_step(self, min_step_ns: int) -> bool:
        return any(
            earlier.time_ns - later.time_ns >= min_step_ns and earlier.interface_id == later.interface_id
            for direction in self._directions.values()
            for advances in (direction.data, direction.acks)
            for earlier, later in pairwise(advances)
        )

    def has_early_ack(self, min_step_ns: int) -> bool:
        """Return whether the clock steps back between some data and its ACK."""
        return any(min(samples.delays_ns) <= -min_step_ns for _, samples in self._measure_ack_delays())

    def find_offsets(self) -> ClockOffsets | None:
        return self._compare_copies() or self._compare_directions()

    def _compare_copies(self) -> ClockOffsets | None:
        """Transit between two interfaces changes sign with the direction; a clock offset does not."""
        delays_ns: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        direction_counts: defaultdict[tuple[int, int], int] = defaultdict(int)
        for direction in self._directions.values():
            for interface_ids, delays in direction.copy_delays_ns.items():
                delays_ns[interface_ids] += delays
                direction_counts[interface_ids] += 1
        offsets: dict[int, int] = {}
        for (lower, higher), delays in sorted(delays_ns.items()):
            is_offset = min(delays) >= MIN_OFFSET_NS or max(delays) <= -MIN_OFFSET_NS
            if is_offset and len(delays) >= MIN_SAMPLE_COUNT and direction_counts[lower, higher] > 1:
                offsets.setdefault(higher, offsets.get(lower, 0) - min(delays, key=abs))
        return ClockOffsets(by_interface=offsets) if offsets else None

    def _compare_directions(self) -> ClockOffsets | None:
        samples = dict(self._measure_ack_delays())
        early = {
            four_tuple: item
            for four_tuple, item in samples.items()
            if 2 * sum(delay_ns <= -MIN_OFFSET_NS for delay_ns in item.delays_ns) > len(item.delays_ns)
        }
        reverse = [samples[four_tuple] for four_tuple in map(reverse_tuple, early) if four_tuple in samples]
        sample_count = sum(len(item.delays_ns) for item in (*early.values(), *reverse))
        if sample_count < MIN_SAMPLE_COUNT or len(early) < MIN_EARLY_DIRECTION_SHARE * len(samples):
            return None
        lower_ns = -min(min(item.delays_ns) for item in early.values())
        upper_ns = min((min(item.delays_ns) for item in reverse), default=lower_ns)
        if upper_ns < lower_ns - MIN_OFFSET_NS:
            return None  # no constant offset explains both directions
        offset_ns = _select_offset(lower_ns, upper_ns)
        first_tuple, first_direction = next(iter(self._directions.items()))
        if all(item.interface_ids[0] != item.interface_ids[1] for item in early.values()):
            first_id = (first_direction.data + first_direction.acks or [Advance(0, 0, 0)])[0].interface_id
            offsets = _assign_offsets([item.interface_ids for item in early.values()], first_id, offset_ns)
            return ClockOffsets(by_interface=offsets) if offsets else None
        by_source = _assign_offsets([(src[:2], dst[:2]) for _, src, dst in early], first_tuple[1][:2], offset_ns)
        return ClockOffsets(by_source=by_source) if by_source else None

    def _measure_ack_delays(self) -> Iterator[tuple[FourTuple, AckDelays]]:
        for four_tuple, direction in self._directions.items():
            peer = self._directions.get(reverse_tuple(four_tuple))
            if peer is None or not peer.acks or not direction.data:
                continue
            shift = _unwrap_number(direction.data[0].number, peer.acks[0].number) - direction.data[0].number
            indexes = [bisect_left(peer.acks, (data.number + shift,)) for data in direction.data]
            pairs = [
                (data, peer.acks[index])
                for data, index in zip(direction.data, indexes, strict=True)
                if index < len(peer.acks) and (index or peer.acks[0].number == data.number + shift)
            ]
            if pairs:
                delays_ns = [ack.time_ns - data.time_ns for data, ack in pairs]
                yield four_tuple, AckDelays(delays_ns, (pairs[0][0].interface_id, pairs[0][1].interface_id))


def _unwrap_number(number: int, reference: int) -> int:
    return reference + ((number - reference + HALF32) & MASK32) - HALF32


def _append_advance(advances: list[Advance], number: int, time_ns: int, interface_id: int) -> None:
    number = _unwrap_number(number, advances[-1].number) if advances else number
    if not advances or number > advances[-1].number:
        advances.append(Advance(number, time_ns, interface_id))


def _select_offset(lower_ns: int, upper_ns: int) -> int:
    """Any offset between the bounds preserves the RTT. Clocks often differ by whole seconds, as TAI and UTC do."""
    middle_ns = (lower_ns + upper_ns) // 2
    whole_ns = round(middle_ns / NS_PER_SECOND) * NS_PER_SECOND
    return whole_ns if lower_ns <= whole_ns <= upper_ns else middle_ns


def _assign_offsets[Key](pairs: list[tuple[Key, Key]], reference: Key, offset_ns: int) -> dict[Key, int]:
    """Each of `pairs` is (ahead, behind). The clock of `reference` is kept. Return {} if a key has both clocks."""
    ahead, behind = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    if ahead & behind:
        return {}
    shift_ns = offset_ns if reference in ahead else 0
    return dict.fromkeys(ahead, shift_ns - offset_ns) | dict.fromkeys(behind, shift_ns)
