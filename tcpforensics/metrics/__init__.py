"""Flow metrics for rules, rubrics and reports. A metric that cannot be computed from the capture is None."""

from importlib import import_module

from tcpforensics.metrics.registry import METRICS, Metric, Metrics

__all__ = ["METRICS", "Metric", "Metrics"]

# Importing a module registers its metrics, so this is also the order of the columns of `--verbose`.
for _module in (
    "transfer",
    "path",
    "counts",
    "limit_changes",
    "hosts",
    "sender",
    "predictions",
    "handshake",
    "steadiness",
    "copies",
):
    import_module(f"{__name__}.{_module}")
