"""Derives a run's metrics from `ss -ti` logs and iperf3's JSON, for the parts of a lab that ask for no capture."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil, inf
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from tcpforensics.analysis.flow import formulas
from tcpforensics.errors import InputError
from tcpforensics.grading.experiment import MIN_OVERLAP_SHARE, MIN_SIZE_RATIO, Evidence, compute_sharing_metrics
lazy from tcpforensics.graphs.sslog import read_ss_algorithms, read_ss_log

MAX_JSON_BYTES = 32 << 20
MAX_LOGGED_FLOWS = 32  # per file, largest first
SS_MSS = 1448  # the log has no such column; Ethernet with timestamps
CONTROL_LEAD_S = 2  # iperf3 opens its control connection this long before the data connection, at most
MAX_UNLOGGED_SHARE = 0.02  # of a flow's bytes; a log that starts later may never see the queue empty
MAX_FLAT_RTT_RATIO = 1.05  # largest over smallest sample; a FIFO that fills varies far more
UNIX_CLOCK = ""


@dataclass(frozen=True)
class LoggedFlow:
    file: str
    clock: str  # flows with the same clock have comparable times
    port: int
    progress: list[tuple[float, float]]
    rtts_ms: list[float]  # the sender's smoothed RTT
    base_rtt_ms: float | None
    algorithm: str | None
    retransmissions: int
    mss: int
    rto_ms: float | None = None

    @property
    def start(self) -> float:
        return self.progress[0][0]

    @property
    def end(self) -> float:
        return self.progress[-1][0]

    @property
    def byte_count(self) -> float:
        return self.progress[-1][1]


def read_log(kind: str, name: str, path: str) -> list[LoggedFlow]:
    flows = _read_ss_flows(name, path) if kind == "ss" else _read_iperf3_flows(name, path)
    flows = [flow for flow in flows if 0 < flow.end - flow.start < inf and 0 < flow.byte_count < inf]
    flows.sort(key=lambda flow: -flow.byte_count)
    if not flows:
        raise InputError(f"{name}: it logs no transfer")
    if not flows[0].rtts_ms:
        raise InputError(
            f"{name}: it holds no RTT; only the log of a sender on Linux or BSD can stand in for a capture"
        )
    return [flow for flow in flows[:MAX_LOGGED_FLOWS] if flow.byte_count >= MIN_SIZE_RATIO * flows[0].byte_count]


def group_logged_flows(flows: Sequence[LoggedFlow]) -> list[Evidence]:
    """Merge the two logs of one connection, and group the flows that ran at the same time."""
    sampled = {flow.port: flow for flow in flows if flow.clock != UNIX_CLOCK}
    reported = [_merge_logs(flow, sampled.get(flow.port)) for flow in flows if flow.clock == UNIX_CLOCK]
    reported_ports = {flow.port for flow in reported}
    groups: list[list[LoggedFlow]] = []
    merged = [*reported, *(flow for flow in flows if flow.port not in reported_ports)]
    for flow in sorted(merged, key=lambda flow: -flow.byte_count):
        if group := next((group for group in groups if _is_concurrent(group[0], flow)), None):
            group.append(flow)
        else:
            groups.append([flow])
    return list(map(_build_evidence, groups))


def _merge_logs(report: LoggedFlow, samples: LoggedFlow | None) -> LoggedFlow:
    if samples is None:
        return report
    rtts_ms, base_rtt_ms = samples.rtts_ms or report.rtts_ms, samples.base_rtt_ms or report.base_rtt_ms
    file = f"{report.file} and {samples.file}"
    return replace(report, file=file, rtts_ms=rtts_ms, base_rtt_ms=base_rtt_ms, rto_ms=samples.rto_ms)


def _is_concurrent(first: LoggedFlow, other: LoggedFlow) -> bool:
    overlap_s = min(first.end, other.end) - max(first.start, other.start)
    shorter_s = min(first.end - first.start, other.end - other.start)
    return first.clock == other.clock and first.port != other.port and overlap_s > MIN_OVERLAP_SHARE * shorter_s


def _build_evidence(flows: list[LoggedFlow]) -> Evidence:
    flow, evidence = flows[0], Evidence(" and ".join(dict.fromkeys(flow.file for flow in flows)))
    duration_s = flow.end - flow.start
    evidence.update(flows=len(flows), one_direction=False, src_port=flow.port, bytes=int(flow.byte_count), mss=flow.mss)
    evidence.update(duration_s=duration_s, goodput_bps=8 * (flow.byte_count - flow.progress[0][1]) / duration_s)
    evidence.update(congestion_control=flow.algorithm, rto_ms=flow.rto_ms)
    if rtts := flow.rtts_ms:
        base = flow.base_rtt_ms or (min(rtts) if max(rtts) <= MAX_FLAT_RTT_RATIO * min(rtts) else None)
        evidence.update(min_rtt_ms=base, median_rtt_ms=median(rtts), max_rtt_ms=max(rtts), srtt_ms=rtts[-1])
        if base:
            evidence.update(queue_delay_ms=median(rtts) - base, max_queue_ms=max(rtts) - base)
    count = flow.retransmissions  # the logs cannot tell a spurious retransmission from a loss
    transmissions = ceil(flow.byte_count / flow.mss) + count
    evidence.update(resends=count, lost_segments=count, random_losses=count, transmissions=transmissions)
    if 0 <= count < transmissions:
        low, high = formulas.compute_wilson_interval(count, transmissions)
        evidence.update(loss_rate=count / transmissions, loss_rate_low=low, loss_rate_high=high)
    if len(flows) > 1:
        earlier, later = sorted(flows[:2], key=lambda flow: flow.start)
        end = min(earlier.end, later.end)
        evidence.update(compute_sharing_metrics(earlier.progress, later.progress, earlier.start, later.start, end))
        evidence["other_congestion_control"] = flows[1].algorithm
    return evidence


def _read_ss_flows(name: str, path: str) -> list[LoggedFlow]:
    try:
        log, algorithms = read_ss_log(path), read_ss_algorithms(path)
    except InputError as error:
        raise InputError(str(error).replace(path, name)) from None
    flows, has_bytes = [], ~np.isnan(log["bytes_acked"])
    ports, row_counts = np.unique(log["lport"][has_bytes], return_counts=True)
    for port in ports[np.argsort(-row_counts)][: 2 * MAX_LOGGED_FLOWS].tolist():
        rows = has_bytes & (log["lport"] == port)
        times, acked = log["t"][rows], log["bytes_acked"][rows]
        is_nearby = (log["t"] >= times[0] - CONTROL_LEAD_S) & (log["t"] <= times[-1])
        sees_base_rtt = acked[0] <= MAX_UNLOGGED_SHARE * acked[-1] or (is_nearby & (log["lport"] != port)).any()
        retransmissions, rtos = _drop_unknown(log["retrans_total"][rows]), _drop_unknown(log["rto_ms"][rows])
        flow = LoggedFlow(
            file=name,
            clock=path,
            port=int(port),
            progress=list(zip(times.tolist(), acked.tolist(), strict=True)),
            rtts_ms=_drop_unknown(log["rtt_ms"][rows]),
            base_rtt_ms=min(_drop_unknown(log["rtt_ms"][is_nearby]), default=None) if sees_base_rtt else None,
            algorithm=algorithms.get(int(port)),
            retransmissions=int(max(retransmissions, default=0)),
            mss=SS_MSS,
            rto_ms=rtos[-1] if rtos else None,
        )
        flows.append(flow)
    return flows


def _drop_unknown(column: np.ndarray) -> list[float]:
    return list(column[column > 0].tolist())  # `ss` omits zeros, and NaN compares false


def _read_iperf3_flows(name: str, path: str) -> list[LoggedFlow]:
    if Path(path).stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{name}: iperf3's JSON may hold at most {MAX_JSON_BYTES >> 20} MiB")
    content, flows = Path(path).read_bytes(), list[LoggedFlow]()
    try:
        text, offset = content.decode(json.detect_encoding(content)), 0
        while (offset := text.find("{", offset)) >= 0:  # --logfile appends one document for each run
            document, offset = json.JSONDecoder().raw_decode(text, offset)
            flows += _parse_iperf3_run(name, document)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{name}: not as `iperf3 --json` writes it ({error!r:.100})") from None
    return flows


def _parse_iperf3_run(name: str, document: Any) -> Iterator[LoggedFlow]:
    start, end = document["start"], document["end"]
    for connection, totals in zip(start["connected"], end.get("streams", ()), strict=False):
        socket, sender, origin = connection["socket"], totals["sender"], float(start["timestamp"]["timesecs"])
        samples = [s for interval in document["intervals"] for s in interval["streams"] if s["socket"] == socket]
        sent = list(accumulate((float(sample["bytes"]) for sample in samples), initial=0.0))
        received = totals["receiver"]  # the sender's count includes what its socket buffer still holds
        seconds = [0.0, *accumulate(float(sample["seconds"]) for sample in samples)]
        byte_scale = (float(received["bytes"]) or sent[-1]) / (sent[-1] or 1)
        time_scale = (float(received["seconds"]) or seconds[-1]) / (seconds[-1] or 1)
        yield LoggedFlow(
            file=name,
            clock=UNIX_CLOCK,
            port=int(connection["local_port"]),
            progress=[(origin + time_scale * t, byte_scale * size) for t, size in zip(seconds, sent, strict=True)],
            rtts_ms=[float(sample["rtt"]) / 1000 for sample in samples if sample.get("rtt")],
            base_rtt_ms=None,  # its `min_rtt` is only the least of these samples, taken under load
            algorithm=str(end.get("sender_tcp_congestion", "")).lower() or None,
            retransmissions=int(sender.get("retransmits", 0)),
            mss=int(start.get("tcp_mss") or start.get("tcp_mss_default") or SS_MSS),
        )
