"""The transactions table: one row for each request and its response."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple, get_args, get_type_hints

from tcpforensics.analysis.connection.closes import get_outcome
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.connection.identification import get_protocol, get_server_name
from tcpforensics.analysis.query import Query
from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.export.tables import Category, Column, Table
from tcpforensics.protocols.http import parse_host, parse_method, parse_path
from tcpforensics.protocols.tls import parse_alert, parse_alpn, parse_version
from tcpforensics.tracking.transaction import Transaction

EPOCH_DECIMALS = 6  # a float64 holds no more


class TransactionRow(NamedTuple):
    stream: Annotated[int, "The connection's index, from 0."]
    client: Annotated[str, "The client's address and port."]
    server: Annotated[str, "The server's address and port."]
    name: Annotated[str | None, "The server's name, from HTTP Host, TLS SNI or DNS."]
    request_frame: Annotated[int, "The request's first frame."]
    response_frame: Annotated[int | None, "The response's first frame."]
    epoch: Annotated[float, "The Unix time of `request_frame`."]
    request_bytes: Annotated[int, "The request's TCP payload."]
    response_bytes: Annotated[int, "The response's TCP payload."]
    dns_ms: Annotated[float | None, "The lookup that the connect waited for; on a connection's first row."]
    connect_ms: Annotated[float | None, "From the first SYN to the handshake's ACK; on a connection's first row."]
    tls_ms: Annotated[float | None, "The TLS handshake; on a connection's first row."]
    wait_ms: Annotated[float | None, "From the request's last byte to the response's first, as captured."]
    server_ms: Annotated[float | None, "`wait_ms` less the path's share."]
    transfer_ms: Annotated[float | None, "From the response's first byte to its last."]
    outcome: Annotated[str, "`answered`, `unanswered`, `closed`, `reset`, or `incomplete`."]
    request_ms: Annotated[float, "From the request's first byte to its last."]
    total_ms: Annotated[float, "From the request's first byte to the response's last, a close, or the capture's end."]
    time_s: Annotated[float, "`epoch`, relative to the first frame."]
    protocol: Annotated[str | None, "HTTP/1, HTTP/2, SSH, WebSocket, or the TLS version."]
    method: Annotated[str | None, "The HTTP method."]
    status: Annotated[int | None, "The HTTP status."]
    tls_version: Annotated[str | None, "The version in the ServerHello."]
    alpn: Annotated[str | None, "The protocol in the ServerHello; TLS 1.3 encrypts it."]
    tls_alert: Annotated[str | None, "The connection's first TLS alert, unless it is encrypted."]
    path: Annotated[str | None, "The URL path without its query; only with `--show-paths`."]


def _build_column(name: str, annotation: object) -> Column:
    value_type, description = get_args(annotation)
    unit = suffix if (suffix := name.rpartition("_")[2]) in ("s", "ms", "bytes") else ""
    return Column(name, Category | None if value_type == str | None else value_type, unit, description)


TRANSACTIONS = Table(
    "transactions", *(_build_column(*item) for item in get_type_hints(TransactionRow, include_extras=True).items())
)


def iter_transaction_rows(result: ConnectionResult, query: Query) -> Iterator[TransactionRow]:
    """Yield the rows of one connection in time order. It must have been scanned with `query.transactions`."""
    tracker = result.transactions
    if tracker is None or not tracker.all_transactions:
        return
    origin, tls = result.connection.settings.clock.origin_ns / 1e9, tracker.tls
    client, server = result.get_endpoint(result.client), result.get_endpoint(result.server)
    name, protocol, hello = get_server_name(result), get_protocol(result), tls and tls.server_hello
    version, alpn = (parse_version(hello), _parse_printable_alpn(hello)) if hello else (None, None)
    alert = parse_alert(tls.alert) if tls and tls.alert else None
    connect_s = result.get_connect_time()
    setup = (
        _to_milliseconds(result.application.lookup_s) or None,
        _to_milliseconds(connect_s) if connect_s >= 0 else None,
        _to_milliseconds(tls.end - tls.start) if tls else None,
    )
    for item in tracker.all_transactions:
        start, head = item.request_start, item.request_head
        end = item.response_end if item.response_frame else result.get_give_up_time(start, result.now)
        yield TransactionRow(
            result.connection.stream, client, server, _get_request_name(head, result, query) or name,
            item.request_frame, item.response_frame or None, round(origin + start, EPOCH_DECIMALS),
            item.request_bytes, item.response_bytes, *setup, *_measure_response(item), get_outcome(result, item),
            _to_milliseconds(item.request_end - start), _to_milliseconds(max(end, item.request_end) - start),
            round(start, 9), protocol, parse_method(head) if head else None, item.status or None, version, alpn, alert,
            _get_path(head, query),
        )  # fmt: skip
        setup = (None, None, None)


def _measure_response(item: Transaction) -> tuple[float | None, float | None, float | None]:
    if not item.response_frame:
        return None, None, None
    wait_s, transfer_s = item.response_start - item.request_end, item.response_end - item.response_start
    return _to_milliseconds(wait_s), _to_milliseconds(item.server_s), _to_milliseconds(transfer_s)


def _get_request_name(head: bytes | None, result: ConnectionResult, query: Query) -> str | None:
    """Requests on one connection to a proxy can name different hosts. An anonymized row has the connection's name."""
    name = parse_host(head) if head and not query.anonymizer else None
    return None if name == result.get_host(result.server) else name


def _get_path(head: bytes | None, query: Query) -> str | None:
    path = parse_path(head) if head and query.show_paths else None
    if path and query.anonymizer:
        return query.anonymizer.anonymize_url_path(path)
    return path and escape_unprintable(path)


def _parse_printable_alpn(server_hello: bytes) -> str | None:
    return escape_unprintable(parse_alpn(server_hello) or "") or None


def _to_milliseconds(seconds: float) -> float:
    return round(1e9 * seconds) / 1e6 if seconds > 0 else 0.0  # several times faster than `round` with digits
