"""Metrics of devices at the capture point: translators, and drops between interfaces."""

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics.groups import PATH


def _get_drops(flow: FlowResult) -> list[tuple[int, str, str]]:
    return copies.get_drops(flow.is_first) if (copies := flow.entry.copies) else []


@PATH.register_metric("translated_fields")
def get_translated_fields(flow: FlowResult) -> str | None:
    """What differs between the connection's copies in the capture: addresses, ports or sequence numbers."""
    return " and ".join(sorted(copies.translated_fields)) or None if (copies := flow.entry.copies) else None


@PATH.register_metric("interface_drop_packets")
def count_interface_drops(flow: FlowResult) -> int:
    """Data packets seen on `drop_after_interface`, missing on `drop_before_interface`, and then retransmitted."""
    return drops[0][0] if (drops := _get_drops(flow)) else 0


@PATH.register_metric("drop_after_interface")
def get_drop_after_interface(flow: FlowResult) -> str | None:
    """The last captured interface that saw the packets which were dropped between two interfaces."""
    return drops[0][1] if (drops := _get_drops(flow)) else None


@PATH.register_metric("drop_before_interface")
def get_drop_before_interface(flow: FlowResult) -> str | None:
    """The first captured interface that lacks the packets which were dropped between two interfaces."""
    return drops[0][2] if (drops := _get_drops(flow)) else None
