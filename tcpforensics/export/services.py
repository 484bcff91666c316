"""The services table: all connections to one endpoint, or all lookups at one resolver."""

from tcpforensics.conclusions.capture_evidence import TIME_PARTS, ServiceSummary
from tcpforensics.export.records import Record
from tcpforensics.export.tables import Column, Table

SERVICES = Table(
    "services",
    Column("endpoint", str | None, "", "The address and port; null for the sum of the services beyond the limit."),
    Column("name", str | None, "", "The name that clients asked for."),
    Column("protocol", str | None, "", "DNS, HTTP/1, HTTP/2, SSH, WebSocket, or the TLS version."),
    Column("connections", int, "", "Connections, failed ones included."),
    Column("requests", int, "", "Requests, or DNS lookups."),
    Column("failed", int, "", "Failed connections and lookups, and HTTP 5xx responses."),
    Column("p50_ms", float | None, "ms", "The median time from a request's first byte to its response's last."),
    Column("p95_ms", float | None, "ms", "The 95th percentile of that time."),
    Column("max_ms", float | None, "ms", "The maximum of that time."),
    Column("min_rtt_ms", float | None, "ms", "The shortest RTT."),
    Column("bytes", int, "bytes", "The payload of both directions."),
    Column("retransmitted_share", float | None, "", "The share of the data segments that were retransmissions."),
    *(Column(f"{part}_s", float, "s", f"The time with work outstanding: {part}.") for part in TIME_PARTS),
)


def build_service_record(service: ServiceSummary) -> Record:
    longest = service.max_response_s if service.response_times else None
    times = service.get_percentile(0.5), service.get_percentile(0.95), longest, service.min_rtt_s
    values = (
        service.endpoint, service.name, service.protocol, service.connection_count, service.request_count,
        service.failed_count, *(None if seconds is None else 1000 * seconds for seconds in times), service.byte_count,
        service.retransmitted_count / service.segment_count if service.segment_count else None, *service.seconds,
    )  # fmt: skip
    return dict(zip(SERVICES.names, values, strict=True))
