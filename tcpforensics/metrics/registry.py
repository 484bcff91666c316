"""The metric registry. A metric's public name ends in its unit; a share is from 0 to 1."""

from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult, Value
from tcpforensics.metrics.values import MetricValues

type Getter[V] = Callable[[FlowResult], V]


class Metric(NamedTuple):
    name: str
    description: str
    group: str  # the title of its section in listings
    compute: Getter[Value]
    return_type: object


METRICS: dict[str, Metric] = {}
_GETTERS: dict[str, Getter[Value]] = {}
Metrics = partial(MetricValues, _GETTERS)  # one flow's values by metric name


class MetricGroup(NamedTuple):
    title: str

    def add_metric(self, name: str, return_type: object, compute: Getter[Value] | str, description: str) -> None:
        """`compute` is a function of the flow, or the dotted path of one of its attributes."""
        getter: Getter[Any] = attrgetter(compute) if isinstance(compute, str) else compute
        METRICS[name], _GETTERS[name] = Metric(name, description, self.title, getter, return_type), getter

    def add_function(self, name: str, return_type: object, compute: Getter[Value]) -> None:
        """Add a function that its docstring describes. A compiled one takes no decorator and has no annotations."""
        self.add_metric(name, return_type, compute, " ".join((compute.__doc__ or "").split()))

    def register_metric[V: Value](self, name: str) -> Callable[[Getter[V]], Getter[V]]:
        """Return a decorator that adds a function as the metric `name`, described by its docstring."""

        def register_function(compute: Getter[V]) -> Getter[V]:
            self.add_function(name, compute.__annotations__["return"], compute)
            return compute

        return register_function


def cache_per_flow[T](compute: Getter[T]) -> Getter[T]:
    """Memoize `compute` in `flow.cache`. Use only for values that are read repeatedly or computed by a loop."""
    name = compute.__name__

    @wraps(compute)
    def get_cached(flow: FlowResult) -> T:
        cache = flow.cache
        if name not in cache:
            cache[name] = compute(flow)
        result: T = cache[name]
        return result

    return get_cached
