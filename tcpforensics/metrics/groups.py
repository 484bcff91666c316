"""The sections of metric listings, in display order."""

from tcpforensics.metrics.registry import METRICS, Metric, MetricGroup

GROUPS = (
    TRANSFER := MetricGroup("The transfer and its time"),
    HOSTS := MetricGroup("Hosts and changes of cause"),
    PATH := MetricGroup("The path"),
    SENDER := MetricGroup("The sender"),
    HANDSHAKE := MetricGroup("The handshake"),
    MODELS := MetricGroup("Models and fixes"),
    COUNTS := MetricGroup("Counts"),
    STEADINESS := MetricGroup("Steadiness"),
)


def group_metrics() -> dict[str, list[Metric]]:
    return {group.title: [metric for metric in METRICS.values() if metric.group == group.title] for group in GROUPS}
