"""Stability of the delivery rate."""

from itertools import pairwise

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.quantiles import compute_quantile
from tcpforensics.metrics.groups import STEADINESS
from tcpforensics.metrics.transfer_values import is_unidirectional

MIN_RATE_SAMPLES = 3  # one per second; fewer do not measure stability
LOW_RATE_QUANTILE = 0.1  # not the minimum, so that one stall of a busy host is ignored


@STEADINESS.register_metric("slow_second_bps")
def compute_p10_delivery_bps(flow: FlowResult) -> float | None:
    """The 10th percentile of the delivery rate per second, excluding the first and last second."""
    samples: list[tuple[float, int]] = []
    for time, delivered in flow.progress:
        if not samples or time >= samples[-1][0] + 1:
            samples.append((time, delivered))
    rates = [8 * (later - earlier) / (end - start) for (start, earlier), (end, later) in pairwise(samples[1:])]
    if len(rates) < MIN_RATE_SAMPLES or is_unidirectional(flow):
        return None
    return compute_quantile(rates, LOW_RATE_QUANTILE, LOW_RATE_QUANTILE)
