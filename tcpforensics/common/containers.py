# cython: language_level=3
"""Containers that allocate no Python object per packet."""

from array import array
from collections.abc import Callable
from typing import Any

from tcpforensics.common.native import Float64View, Native, checks_its_bounds

INITIAL_CAPACITY = 8
ZERO_ARRAY = array("d", [0.0])
EMPTY_SLOTS: list[Any] = []  # shared, and never modified
EMPTY_VIEW: Any = memoryview(array("d"))


class RingBuffer(Native):
    """A random-access queue. Records are reused in their slots, so that memory order matches access order.

    `push` returns a record with stale values. A popped record stays valid until the next `push`.
    """

    size: int
    _slots: list[Any]
    _head: int
    _mask: int
    _factory: Callable[[], Any]

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._slots, self._mask, self._factory = EMPTY_SLOTS, -1, factory

    @checks_its_bounds
    def get(self, index: int) -> Any:
        if not 0 <= index < self.size:  # compiled code would dereference None unchecked
            raise IndexError
        return self._slots[(self._head + index) & self._mask]

    def push(self) -> Any:
        if self.size > self._mask:
            self._grow_slots()
        self.size += 1
        return self._get_or_create((self._head + self.size - 1) & self._mask)

    def pop(self) -> None:
        if not self.size:
            raise IndexError
        self.size -= 1
        self._head = (self._head + 1) & self._mask if self.size else 0

    def insert(self, index: int) -> Any:
        """Insert a record at `index` and return it, shifting the shorter side."""
        if 2 * index > self.size:
            self.push()
            for position in range(self.size - 1, index, -1):
                self._swap_with_next(position - 1)
            return self.get(index)
        if self.size > self._mask:
            self._grow_slots()
        self.size += 1
        self._head = (self._head - 1) & self._mask
        self._get_or_create(self._head)
        for position in range(index):
            self._swap_with_next(position)
        return self.get(index)

    def clear(self) -> None:
        self._slots, self._mask, self._head, self.size = EMPTY_SLOTS, -1, 0, 0

    @checks_its_bounds
    def _get_or_create(self, slot: int) -> Any:
        if self._slots[slot] is None:
            self._slots[slot] = self._factory()
        return self._slots[slot]

    def _swap_with_next(self, index: int) -> None:
        left, right = (self._head + index) & self._mask, (self._head + index + 1) & self._mask
        self._slots[left], self._slots[right] = self._slots[right], self._slots[left]

    def _grow_slots(self) -> None:
        slots: list[Any] = [None] * max(INITIAL_CAPACITY, 2 * self.size)
        for index in range(self.size):
            slots[index] = self.get(index)
        self._slots, self._head, self._mask = slots, 0, len(slots) - 1


class FloatArray(Native):
    """A growable array of doubles that NumPy can view without a copy. Integers are exact up to 2**53."""

    size: int
    _values: array[float]
    _view: Float64View
    _capacity: int

    def __init__(self, size: int = 0) -> None:
        self.size = self._capacity = size
        self._values = ZERO_ARRAY * size
        if size:
            self._view = memoryview(self._values)

    def get(self, index: int) -> float:
        if not 0 <= index < self.size:
            raise IndexError
        return self._view[index]

    def set_value(self, index: int, value: float) -> None:
        if not 0 <= index < self.size:
            raise IndexError
        self._view[index] = value

    def append(self, value: float) -> None:
        if self.size == self._capacity:
            self._grow_array()
        self._view[self.size] = value
        self.size += 1

    def values(self) -> Any:
        return memoryview(self._values)[: self.size]

    def _grow_array(self) -> None:
        increment = self._capacity // 8 + 256  # small: large arrays grow in place, and spare capacity is resident
        if self._capacity:
            self._view = EMPTY_VIEW  # an array cannot be resized while a view exists
        self._values += ZERO_ARRAY * increment
        self._view = memoryview(self._values)
        self._capacity += increment
