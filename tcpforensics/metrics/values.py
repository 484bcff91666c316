# cython: language_level=3
"""A flow's metrics by name. Compiled, since every rule reads it."""

from typing import Any

from tcpforensics.common.native import Native


class MetricValues(Native):
    """Computes a metric on each access: the expensive ones cache themselves. Construct it with `metrics.Metrics`."""

    _getters: dict[str, Any]
    _flow: object

    def __init__(self, getters: dict[str, Any], flow: object) -> None:
        self._getters, self._flow = getters, flow

    def __getitem__(self, name: str) -> Any:
        return self._getters[name](self._flow)
