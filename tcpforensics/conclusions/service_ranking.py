"""The order in which reports list services."""

from collections.abc import Iterable, Sequence

from tcpforensics.conclusions.capture_evidence import ServiceSummary
from tcpforensics.conclusions.conclusion import Conclusion


def rank_services(services: Iterable[ServiceSummary], conclusions: Sequence[Conclusion]) -> list[ServiceSummary]:
    """Sort the endpoints of alarms first, then services with failures, then by the time with work outstanding."""
    alarming = [conclusion.endpoint for conclusion in conclusions if conclusion.is_alarm]

    def get_rank(service: ServiceSummary) -> tuple[int, bool, float]:
        index = alarming.index(service.endpoint) if service.endpoint in alarming else len(alarming)
        return index, not service.failed_count, -sum(service.seconds)

    return sorted(services, key=get_rank)
