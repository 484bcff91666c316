"""Writes a flow's payload and reports the bytes missing from the capture."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.capture.spool import rewind_sources
from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.common.source import Progress, Source
from tcpforensics.common.units import format_count
from tcpforensics.errors import InputError
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tools.follow.stream_reassembler import StreamReassembler

ZEROS = bytes(1 << 16)  # gaps can span gigabytes, so they are filled in chunks


class PayloadSink(NamedTuple):
    """Callbacks that receive a flow's payload and gaps in sequence order."""

    write: Callable[[bytes], object]
    on_gap: Callable[[int, int, int, str], None] | None = None  # (offset, length, frame, cause)
    on_finish: Callable[[], None] = lambda: None
    gap_hint: str = ""  # warning suffix: how missing bytes are handled


def create_strict_sink(file: IO[bytes]) -> PayloadSink:
    """Return a sink that raises `InputError` at the first gap."""

    def on_gap(offset: int, length: int, frame: int, cause: str) -> None:
        reason = "the snap length cut" if cause == "snap_length" else "the capture lacks"
        raise InputError(
            f"the stream is incomplete: {reason} {format_count(length, 'byte')} at offset {offset}; --gaps lists the "
            "gaps, --fill writes zeros for them, and --skip-gaps leaves them out"
        )

    return PayloadSink(file.write, on_gap)


def create_raw_sink(file: IO[bytes]) -> PayloadSink:
    return PayloadSink(file.write, gap_hint="they are left out (--fill writes zeros, --gaps lists them)")


def create_zero_fill_sink(file: IO[bytes]) -> PayloadSink:
    def on_gap(offset: int, length: int, frame: int, cause: str) -> None:
        for bytes_written in range(0, length, len(ZEROS)):
            file.write(ZEROS[: length - bytes_written])

    return PayloadSink(file.write, on_gap, gap_hint="zeros stand in for them")


def create_gap_csv_sink(file: IO[bytes]) -> PayloadSink:
    def on_gap(offset: int, length: int, frame: int, cause: str) -> None:
        file.write(f"{offset},{length},{frame or ''},{cause}\n".encode())

    file.write(b"offset,length,frame,cause\n")
    return PayloadSink(lambda data: None, on_gap)


def create_terminal_sink(file: IO[bytes], encoding: str) -> PayloadSink:
    """Return a sink that escapes control characters and marks gaps inline."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pending_cr = ""  # a trailing CR that may start a CRLF

    def write(data: bytes, suffix: str = "") -> None:
        nonlocal pending_cr
        text = pending_cr + decoder.decode(data, bool(suffix))
        pending_cr = "\r" if text.endswith("\r") and not suffix else ""
        lines = text.removesuffix(pending_cr).replace("\r\n", "\n")
        escaped_text = re.sub(r"[^\t\n]+", lambda match: escape_unprintable(match[0]), lines)
        file.write((escaped_text + suffix).encode(encoding, "backslashreplace"))

    def on_gap(offset: int, length: int, frame: int, cause: str) -> None:
        write(b"", f"[{format_count(length, 'byte')} missing]")

    return PayloadSink(write, on_gap, lambda: write(b"", "\n"), "the text marks where")


def reassemble_flow(
    sources: Sequence[Source], query: Query, flow: FlowResult, sink: PayloadSink, progress: Progress | None = None
) -> StreamReassembler:
    """Run the second pass: `flow` comes from the first pass, and `sources` from `spool_sources`."""
    query = replace(query, streams=(flow.stream,), causes=(), stop_on_interrupt=False)
    scan = Scan(rewind_sources(sources), query, lambda flow: None, progress)
    start_seq = flow.track.data_start
    reassembler = StreamReassembler(start_seq, start_seq + flow.bytes, sink.write, sink.on_gap)
    scan.run(lambda: reassembler.read(scan.reader, scan.tracker, flow.id))
    sink.on_finish()
    return reassembler


def format_gap_warnings(flow: FlowResult, reassembler: StreamReassembler, sink: PayloadSink) -> list[str]:
    warnings, uncaptured, truncated, hint = [], reassembler.uncaptured, reassembler.truncated, sink.gap_hint
    if not flow.track.counters.syns:
        warnings.append("the flow's SYN was not read, so earlier bytes may be missing; offset 0 is the first captured")
    if uncaptured.count:
        locations = ", ".join(_format_gap(*gap) for gap in uncaptured.first_gaps)
        locations += ", …" if uncaptured.count > len(uncaptured.first_gaps) else ""
        gap_summary = f"{format_count(uncaptured.total_bytes, 'byte')} in {format_count(uncaptured.count, 'gap')}"
        warnings.append(f"the capture lacks {gap_summary}: {locations}; {hint}")
    if truncated.count:
        _, _, frame = truncated.first_gaps[0]
        amount = f"{format_count(truncated.total_bytes, 'byte')} off {format_count(truncated.count, 'segment')}"
        warnings.append(f"the snap length cut {amount}, from frame {frame} on (`tcpdump -s 0` keeps all); {hint}")
    return warnings


def _format_gap(offset: int, length: int, frame: int) -> str:
    return f"{length} at offset {offset} " + (f"(before frame {frame})" if frame else "(the end)")
