# cython: language_level=3
"""Writes columns of fixed-point numbers and labels as rows of text, without a Python object for each cell."""

from tcpforensics.common.native import Int64View, Native, checks_its_bounds

NULL_VALUE = -(2**62)
MAX_NUMBER_BYTES = 21  # a sign, 19 digits and a decimal point
ASCII_ZERO = 0x30
ASCII_POINT = 0x2E
ASCII_MINUS = 0x2D


class CellColumn(Native):
    """Each of `values` is an index into `labels` or, if that is empty, a number times 10 ** `decimals`."""

    prefix: bytes  # precedes each cell
    values: Int64View
    labels: list[bytes]
    decimals: int
    min_decimals: int  # trailing zeros are dropped down to this count

    def __init__(self, prefix: bytes, values: Int64View, labels: list[bytes], decimals: int, min_decimals: int) -> None:
        self.prefix, self.values, self.labels = prefix, values, labels
        self.decimals, self.min_decimals = decimals, min_decimals


class CellEncoder(Native):
    _null: bytes
    _suffix: bytes
    _buffer: bytearray

    def __init__(self, null: bytes, suffix: bytes) -> None:
        """`null` is the text of `NULL_VALUE`, and `suffix` ends each row."""
        self._null, self._suffix, self._buffer = null, suffix, bytearray()

    def encode_rows(self, columns: list[CellColumn], row_count: int) -> memoryview:
        """The result is valid until the next call."""
        max_row_bytes: int = len(self._suffix)
        for item in columns:
            max_cell_bytes: int = max(MAX_NUMBER_BYTES, len(self._null))
            for label in item.labels:
                max_cell_bytes = max(max_cell_bytes, len(label))
            max_row_bytes += len(item.prefix) + max_cell_bytes
        if len(self._buffer) < row_count * max_row_bytes:
            self._buffer = bytearray(row_count * max_row_bytes)
        buffer: bytearray = self._buffer
        offset: int = 0
        for row in range(row_count):
            for item in columns:
                column: CellColumn = item
                value: int = column.values[row]
                offset = _write_text(buffer, offset, column.prefix)
                if column.labels:
                    offset = _write_text(buffer, offset, column.labels[value])
                elif value <= NULL_VALUE:
                    offset = _write_text(buffer, offset, self._null)
                else:
                    offset = _write_number(buffer, offset, value, column.decimals, column.min_decimals)
            offset = _write_text(buffer, offset, self._suffix)
        return memoryview(buffer)[:offset]


@checks_its_bounds
def _write_text(buffer: bytearray, offset: int, text: bytes) -> int:
    """Return the offset after `text`. `encode_rows` has reserved the space, as it has for `_write_number`."""
    size: int = len(text)
    for index in range(size):
        buffer[offset + index] = text[index]
    return offset + size


@checks_its_bounds
def _write_number(buffer: bytearray, offset: int, value: int, decimals: int, min_decimals: int) -> int:
    if value < 0:
        buffer[offset] = ASCII_MINUS
        offset, value = offset + 1, -value
    while decimals > min_decimals and value % 10 == 0:
        value, decimals = value // 10, decimals - 1
    digit_count: int = 1
    power: int = 1
    while power <= value // 10:
        digit_count, power = digit_count + 1, power * 10
    end: int = offset + (max(digit_count, decimals + 1) + 1 if decimals else digit_count)
    point_index: int = end - 1 - decimals if decimals else -1
    index: int = end
    while index > offset:
        index -= 1
        if index == point_index:
            buffer[index] = ASCII_POINT
        else:
            buffer[index] = ASCII_ZERO + value % 10
            value //= 10
    return end
