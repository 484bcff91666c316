# cython: language_level=3
"""Merges a flow's data packets and ACKs into a time series of sender state."""

from math import inf, nan

from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.tracking.recorder import ACK_COLUMNS, DATA_COLUMNS, PacketTables
from tcpforensics.tracking.sender.timer import RFC_MIN_RTO_S
from tcpforensics.tracking.timing import RttEstimator

STATE_COLUMNS = (
    "time", "frame", "in_flight_bytes", "rwnd_bytes", "rtt_ms", "srtt_ms",
    "cwnd_segments", "ssthresh_segments", "delivered_bytes",
    "rttvar_ms", "rto_ms", "phase", "cubic_w_max_segments", "cubic_k_s",
)  # fmt: skip
TIMER_COLUMNS = ("rttvar", "rto")
# Column indices of DATA_COLUMNS and ACK_COLUMNS.
FRAME_COLUMN = 0
SENDER_TIME_COLUMN = 2  # `sent` or `arrived`
IN_FLIGHT_COLUMN = 5
CWND_COLUMN = 6
RWND_COLUMN = 4
DELIVERED_COLUMN = 6
RTT_COLUMN = 7
SRTT_COLUMN = 8


class StepFunction(Native):
    """A step function of (time, value) pairs, read at non-decreasing times. NaN before the first step."""

    _steps: list[tuple[float, float]]
    _next_index: int
    _next_time: float
    _value: float

    def __init__(self, steps: list[tuple[float, float]]) -> None:
        self._steps, self._value = steps, nan
        self._next_time = steps[0][0] if steps else inf

    def get_value(self, time: float) -> float:
        while time >= self._next_time:
            self._value = self._steps[self._next_index][1]
            self._next_index += 1
            self._next_time = self._steps[self._next_index][0] if self._next_index < len(self._steps) else inf
        return self._value


class RowCursor(Native):
    """A cursor over table rows. `time` is the maximum time up to and including the next row."""

    time: float
    _table: FloatArray
    _width: int
    _offset: int

    def __init__(self, table: FloatArray, width: int) -> None:
        self._table, self._width = table, width
        self._offset, self.time = -width, -inf
        self.advance_row()

    def count_remaining(self) -> int:
        return (self._table.size - self._offset) // self._width

    def get(self, column: int) -> float:
        return self._table.get(self._offset + column)

    def advance_row(self) -> None:
        self._offset += self._width
        self.time = max(self.time, self.get(SENDER_TIME_COLUMN)) if self._offset < self._table.size else inf


class RtoModel(Native):
    """Replays RTT samples to give the sender's RTO before any backoff (RFC 6298 §2)."""

    rtt: RttEstimator
    _final_rto: float  # as the tracker estimated it, which may reveal a lowered minimum
    _has_rfc_minimum: bool

    def __init__(self, handshake_rtt: float, final_rto: float, has_rfc_minimum: bool) -> None:
        self.rtt, self._final_rto, self._has_rfc_minimum = RttEstimator(), final_rto, has_rfc_minimum
        self.add_sample(handshake_rtt)

    def add_sample(self, rtt: float) -> None:
        if rtt > 0:
            self.rtt.add_sample(rtt, True)
            if 4 * self.rtt.rttvar < self._final_rto - self.rtt.srtt:
                self.rtt.limit_rto(self._final_rto)

    def get_rto(self) -> float:
        """Return the RTO in seconds, or 0 before the first sample."""
        if not self.rtt.srtt:
            return 0.0
        return max(RFC_MIN_RTO_S, self.rtt.get_rfc_rto()) if self._has_rfc_minimum else self.rtt.get_linux_rto()

    def compute_table(self, tables: PacketTables) -> FloatArray:
        """Return a row of TIMER_COLUMNS for each ACK of `tables`."""
        table: FloatArray = FloatArray()
        acks: RowCursor = RowCursor(tables.acks, len(ACK_COLUMNS))
        for _ in range(acks.count_remaining()):
            self.add_sample(acks.get(RTT_COLUMN))
            table.append(self.rtt.rttvar)
            table.append(self.get_rto())
            acks.advance_row()
        return table


class SenderStateIterator(Native):
    """Produces sender state rows. Set the public fields, then call `append_rows`. NaN means unknown."""

    delay: float  # one-way, from the sender to the capture point
    flight_observable: bool
    rtt_observable: bool
    initial_window: int  # segments; 0 if unknown
    cwnd_observable: StepFunction  # 1 while bytes in flight reflect cwnd
    cwnd_model: StepFunction | None  # overrides the observed cwnd
    recovery_cwnd: StepFunction  # overrides it during a recovery
    ssthresh: StepFunction
    phase: StepFunction
    cubic_w_max: StepFunction
    cubic_k: StepFunction

    _timer: RtoModel
    _data: RowCursor
    _acks: RowCursor
    _nan: float
    _cwnd: float
    _rwnd: float
    _srtt: float
    _delivered: float

    def __init__(self, tables: PacketTables, timer: RtoModel) -> None:
        self._data, self._acks = RowCursor(tables.data, len(DATA_COLUMNS)), RowCursor(tables.acks, len(ACK_COLUMNS))
        self.cwnd_observable = self.ssthresh = self.recovery_cwnd = StepFunction([])
        self.phase = self.cubic_w_max = self.cubic_k = self.ssthresh
        self._timer = timer
        self._nan = self._rwnd = nan

    def count_remaining(self) -> int:
        return self._data.count_remaining() + self._acks.count_remaining()

    def append_rows(self, rows: FloatArray, count: int) -> None:
        """Append the next `count` rows of STATE_COLUMNS to `rows`. An ACK precedes the data that it released."""
        data, acks = self._data, self._acks
        for _ in range(count):
            if acks.time <= data.time:
                self._rwnd, self._srtt = acks.get(RWND_COLUMN), acks.get(SRTT_COLUMN)
                self._delivered = acks.get(DELIVERED_COLUMN)
                self._timer.add_sample(acks.get(RTT_COLUMN))
                self._append_row(rows, acks, acks.get(RTT_COLUMN))
            else:
                self._cwnd = data.get(CWND_COLUMN)
                self._append_row(rows, data, 0.0)

    def _append_row(self, rows: FloatArray, cursor: RowCursor, rtt: float) -> None:
        ssthresh = self.ssthresh.get_value(cursor.time)
        rows.append(cursor.time - self.delay)
        rows.append(cursor.get(FRAME_COLUMN))
        rows.append(cursor.get(IN_FLIGHT_COLUMN) if self.flight_observable else self._nan)
        rows.append(self._rwnd if self._rwnd >= 0 else self._nan)
        rows.append(self._get_rtt_ms(rtt))
        rows.append(self._get_rtt_ms(self._srtt))
        rows.append(self._get_cwnd(cursor.time, ssthresh))
        rows.append(ssthresh)
        rows.append(self._delivered)
        rows.append(self._get_rtt_ms(self._timer.rtt.rttvar))
        rows.append(self._get_rtt_ms(self._timer.get_rto()))
        phase = self.phase.get_value(cursor.time)
        rows.append(phase if phase > 0 else 0.0)
        rows.append(self.cubic_w_max.get_value(cursor.time))
        rows.append(self.cubic_k.get_value(cursor.time))
        cursor.advance_row()

    def _get_rtt_ms(self, rtt: float) -> float:
        return 1000 * rtt if rtt > 0 and self.rtt_observable else self._nan

    def _get_cwnd(self, time: float, ssthresh: float) -> float:
        if self.cwnd_model is not None:
            cwnd = self.cwnd_model.get_value(time)
        else:
            cwnd = self._cwnd if self._cwnd > 0 and self.cwnd_observable.get_value(time) == 1 else self._nan
            recovery_cwnd = self.recovery_cwnd.get_value(time)
            cwnd = recovery_cwnd if recovery_cwnd > 0 and cwnd > 0 else cwnd
        is_first_flight: bool = self._delivered == 0 and ssthresh != ssthresh  # the initial window is not yet full
        return self.initial_window if self.initial_window and is_first_flight and cwnd > 0.5 else cwnd
