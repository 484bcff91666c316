# cython: language_level=3
"""Collects the evidence of every connection and lookup of one capture, in bounded memory."""

from heapq import heappush, heappushpop

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.thresholds import MIN_TRANSFER_BYTES
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.native import Native
from tcpforensics.conclusions.capture_evidence import (
    MAX_DELAYED_CONNECTIONS,
    QueueSample,
    select_delayed_connections,
    select_transfers,
)
from tcpforensics.conclusions.service_counters import ServiceCounters

MAX_SERVICES = 4096  # further ones are counted together; as many again are admitted if they have a failure
MAX_DESCRIBED_FLOWS = 4  # for each cause: the flows that are kept for their metrics
MIN_QUEUED_RTT_S = 0.12  # no queue that delays work noticeably fits into a shorter RTT


class EvidenceCollector(Native):
    file: str
    services: dict[object, ServiceCounters]
    worst_flows: dict[str, list[tuple[float, int, FlowResult]]]  # by cause; heaps
    transfers: list[QueueSample]
    delayed_connections: list[QueueSample]

    def __init__(self, file: str) -> None:
        self.file, self.services, self.worst_flows, self.transfers, self.delayed_connections = file, {}, {}, [], []

    def add_connection(self, result: ConnectionResult) -> None:
        entry, origin = result.entry, result.connection.settings.clock.origin_ns * 1e-9
        if result.is_client_first:
            key = (entry.second_high, entry.second_low, entry.second_port)
        else:
            key = (entry.first_high, entry.first_low, entry.first_port)
        service: ServiceCounters | None = self.services.get(key)
        if service is None:
            service = self.add_service(key, result.get_endpoint(result.server), result.has_failed)
        service.add_connection(result, origin)
        if result.evidence:
            service.add_evidence(result, origin, self.file)
            self._keep_worst_flows(result)
        self._sample_queue(result, origin)

    def add_service(self, key: object, endpoint: str | None, has_failed: bool) -> ServiceCounters:
        """Return the counters for `key`, or else those for all services beyond the limit."""
        if key not in self.services and len(self.services) >= MAX_SERVICES * (1 + has_failed):
            key = endpoint = None
        if key not in self.services:
            self.services[key] = ServiceCounters(endpoint)
        return self.services[key]

    def _keep_worst_flows(self, result: ConnectionResult) -> None:
        for item in result.evidence:
            evidence: Evidence = item
            if evidence.flow is not None:
                heap = self.worst_flows.setdefault(evidence.cause, [])
                candidate = (evidence.lost_s, -evidence.flow.track.recorder.flow_id, evidence.flow)
                if len(heap) < MAX_DESCRIBED_FLOWS:
                    heappush(heap, candidate)
                else:
                    heappushpop(heap, candidate)

    def _sample_queue(self, result: ConnectionResult, origin: float) -> None:
        largest: FlowResult | None = None
        mean_rtt = 0.0
        for item in result.flows:
            flow: FlowResult = item
            if flow.track.sender is not None and flow.track.sender.rtt.stats.count:
                mean_rtt = max(mean_rtt, flow.track.sender.rtt.stats.get_mean())
            if largest is None or flow.bytes > largest.bytes:
                largest = flow
        if mean_rtt < MIN_QUEUED_RTT_S or largest is None or result.transactions is None:
            return
        counters, link = largest.track.counters, largest.attribution.link
        is_transfer: bool = largest.bytes >= MIN_TRANSFER_BYTES
        if is_transfer and largest.track.sender is not None and largest.track.sender.rtt.stats.count:
            mean_rtt = largest.track.sender.rtt.stats.get_mean()
        exchange_count = (
            result.transactions.statistics.answered_count
            + (result.client.syn_frame > 0)
            + (result.transactions.tls is not None)
        )
        sample = QueueSample(
            result.get_endpoint(result.server), result.get_endpoint(result.client), result.connection.stream,
            result.transactions.first_request_frame, origin + result.start, origin + counters.last_data_time,
            largest.bytes, largest.track is result.client, result.base_rtt, mean_rtt, exchange_count,
            link.rate if link.is_exact else 0.0, largest.attribution.peak_rate, self.file,
        )  # fmt: skip
        if is_transfer:
            self.transfers.append(sample)
        self.delayed_connections.append(sample)
        if len(self.delayed_connections) >= 2 * MAX_DELAYED_CONNECTIONS:
            self.transfers = select_transfers(self.transfers)
            self.delayed_connections = select_delayed_connections(self.delayed_connections)
