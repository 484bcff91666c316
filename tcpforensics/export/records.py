"""The JSON records of a capture and its summary. `docs/formats.md` describes the fields."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode

from tcpforensics.analysis.capture import CaptureMetadata
from tcpforensics.conclusions.capture_summary import CaptureSummary, FlowTotals
from tcpforensics.conclusions.shared_bottleneck import SharedLink

Record = dict[str, Any]

MAX_LISTED_SERVERS = 20


def build_capture_record(capture: CaptureMetadata) -> Record:
    statistics = capture.facts
    return {
        "frames": statistics.frames,
        "tcp_packets": statistics.tcp_packets,
        "connections": capture.connections,
        "duplicates": capture.duplicates,
        "warnings": capture.warnings,
        "first_epoch": statistics.first_time_ns / 1e9 if statistics.frames else None,
        "duration_s": (statistics.last_time_ns - statistics.first_time_ns) / 1e9,
        "skipped": statistics.skipped,
        "interface_drops": statistics.interface_drops,
        "interrupted": capture.interrupted,
    }


def build_summary_record(summary: CaptureSummary) -> Record:
    servers = summary.rank_faulty_servers(MAX_LISTED_SERVERS)
    return {
        "flows": summary.flows,
        "bytes": summary.bytes,
        "troubled_flows": summary.faulty_count,
        "causes": [{"limit": limit, **_build_totals_record(totals)} for limit, totals in summary.rank_causes()],
        "servers": [{"server": name, "limit": limit, **_build_totals_record(total)} for name, total, limit in servers],
        "shared_links": list(map(_build_link_record, summary.shared_links)),
    }


def _build_totals_record(totals: FlowTotals) -> Record:
    return {"flows": totals.flows, "seconds": totals.seconds, "bytes": totals.bytes}


def _build_link_record(link: SharedLink) -> Record:
    flows = [
        {"stream": flow.stream, "src": flow.src, "dst": flow.dst, "goodput_bps": flow.goodput_bps, "share": flow.share}
        for flow in link.flows
    ]
    losses = {"loss_events": link.loss_events, "joint_loss_events": link.joint_loss_events}
    return {"start": link.start, "end": link.end, "flows": flows, "jain_index": link.jain_index, **losses}


def encode_open_object(header: Record, key: str, items: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `header` as an unclosed JSON object whose last member `key` lists the encoded `items`, one per line."""
    prefix = encode({**header, key: []}).removesuffix(b"]}")
    for item in items:
        yield (prefix or b",") + b"\n" + item
        prefix = b""
    yield prefix + b"\n]"
