"""The sender's state after each packet and ACK, as NumPy columns. Requires `Query.packets`."""

from collections.abc import Iterable, Iterator
from math import inf, nan, nextafter

from tcpforensics.analysis.flow import upstream_queue
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.containers import FloatArray
from tcpforensics.metrics.path_values import get_initial_window
from tcpforensics.metrics.sender import classify_congestion_control
from tcpforensics.timeseries import named_phases
from tcpforensics.timeseries.packets import (
    BATCH_ROWS,
    Columns,
    PacketColumns,
    concatenate_batches,
    get_cwnd_observability,
    view_columns,
)
from tcpforensics.timeseries.states import STATE_COLUMNS, TIMER_COLUMNS, RtoModel, SenderStateIterator, StepFunction
from tcpforensics.tracking.recorder import PacketTables


def build_state_series(flow: FlowResult) -> Columns:
    """Return the sender's state after each packet and ACK, in the sender's order. NaN means unknown.

    `time` is the sender's: capture times are shifted by half the RTT between the sender and the capture point.
    `phase` is an index into `PHASE_NAMES`.
    """
    states = create_state_iterator(flow)
    return concatenate_batches(_iter_state_batches(states), STATE_COLUMNS, states.count_remaining())


def build_timer_series(flow: FlowResult) -> Columns:
    """Return the ACK columns of `flow`, with the RTTVAR and the RTO after each ACK, in seconds."""
    table = _create_rto_model(flow).compute_table(flow.track.recorder.packet_tables or PacketTables())
    return PacketColumns(flow).acks | view_columns(table, TIMER_COLUMNS)


def get_state_columns(rows: FloatArray) -> Columns:
    """Return the `rows` from a `SenderStateIterator` as columns, with cwnd and ssthresh rounded to whole segments."""
    state = view_columns(rows, STATE_COLUMNS)
    return state | {name: state[name].round() for name in ("cwnd_segments", "ssthresh_segments")}


def create_state_iterator(flow: FlowResult) -> SenderStateIterator:
    """Return an iterator that produces the rows of `build_state_series` incrementally."""
    track, is_hidden = flow.track, upstream_queue.is_flight_hidden(flow)
    states = SenderStateIterator(track.recorder.packet_tables or PacketTables(), _create_rto_model(flow))
    states.delay = track.half_rtt.get_min_rtt() / 2
    states.flight_observable = not is_hidden and flow.peer.counters.packets > 0 and track.counters.data_packets > 0
    states.rtt_observable = not is_hidden and track.half_rtt.is_measured
    phases = named_phases.find_named_phases(flow)
    states.phase = _build_period_function((p.start, p.end, named_phases.PHASE_NAMES.index(p.name)) for p in phases)
    if classify_congestion_control(flow) == "bbr":  # paced, rarely cwnd-limited, and without a loss-based ssthresh
        return states
    states.initial_window = get_initial_window(flow) or 0
    if is_hidden:
        states.cwnd_model = _build_step_function(upstream_queue.model_cwnd(flow))
        return states
    states.cwnd_observable = StepFunction(get_cwnd_observability(flow))
    states.ssthresh = _build_step_function(named_phases.estimate_ssthresh(flow))
    if flow.episodes:
        epochs = named_phases.find_cubic_epochs(flow)
        states.recovery_cwnd = StepFunction(named_phases.get_recovery_cwnd(flow))
        states.cubic_w_max = _build_period_function((epoch.start, epoch.end, epoch.w_max) for epoch in epochs)
        states.cubic_k = _build_period_function((epoch.start, epoch.end, epoch.k_s) for epoch in epochs)
    return states


def has_rfc_minimum_rto(flow: FlowResult) -> bool:
    """Return whether a timeout has shown RFC 6298's minimum of one second."""
    traits = flow.track.sender.classifier.traits if flow.track.sender else None
    return traits is not None and traits.has_rfc_rto and traits.is_basic()


def _create_rto_model(flow: FlowResult) -> RtoModel:
    sender = flow.track.sender
    final_rto = sender.rtt.get_linux_rto() if sender else 0.0
    return RtoModel(flow.connection.handshake.rtt, final_rto, has_rfc_minimum_rto(flow))


def _iter_state_batches(states: SenderStateIterator) -> Iterator[Columns]:
    rows = FloatArray()
    while count := min(states.count_remaining(), BATCH_ROWS):
        rows.size = 0
        states.append_rows(rows, count)
        yield get_state_columns(rows)


def _build_step_function(steps: Iterable[tuple[float, float | None]]) -> StepFunction:
    return StepFunction([(time, value or nan) for time, value in steps])


def _build_period_function(periods: Iterable[tuple[float, float, float]]) -> StepFunction:
    """Return a function that has each value from its start to its end, both included, and is NaN elsewhere."""
    steps: list[tuple[float, float]] = []
    for start, end, value in periods:
        if steps and steps[-1][0] >= start:
            steps.pop()
        steps += [(start, float(value)), (nextafter(end, inf), nan)]
    return StepFunction(steps)
