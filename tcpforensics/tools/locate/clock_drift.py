"""Estimates the drift of the second capture's clock relative to the first's."""

import numpy as np

from tcpforensics.tools.locate.connection_match import ConnectionMatch
from tcpforensics.tools.locate.one_way_transit import OneWayTransit, compute_delay_envelopes

DRIFT_BINS = 16  # few enough that most bins have an unqueued packet; enough for a median slope
MIN_DRIFT_DURATION_S = 1.0  # over a shorter duration, jitter exceeds any drift
MAX_DRIFT = 0.005  # 10 times NTP's correction limit; a steeper slope is a growing queue


def estimate_clock_drift(matches: list[ConnectionMatch]) -> float | None:
    """Return the slope of the longest connection's most linear delay envelope, which is free of queueing delay."""
    transits = [t for t in _find_longest_connection(matches) if _get_matched_duration_s(t) >= MIN_DRIFT_DURATION_S]
    fits = [_fit_line(envelope) for transit in transits for envelope in compute_delay_envelopes(transit, DRIFT_BINS)]
    return min((fit for fit in fits if abs(fit[1]) < MAX_DRIFT), default=(0, None))[1]


def _find_longest_connection(matches: list[ConnectionMatch]) -> tuple[OneWayTransit, ...]:
    """Return the transits whose matched packets span the longest time. The connection's duration bounds that span."""
    longest: tuple[OneWayTransit, ...] = ()
    max_duration_s = MIN_DRIFT_DURATION_S
    for match in sorted(matches, key=_get_duration_s, reverse=True):
        if _get_duration_s(match) < max_duration_s:
            break
        transits = match.create_transits(1.0)
        if (duration_s := _get_matched_duration_s(*transits)) >= max_duration_s:
            longest, max_duration_s = transits, duration_s
    return longest


def _get_duration_s(match: ConnectionMatch) -> float:
    endpoint, peer = match.first, match.first_peer
    return max(endpoint.last_time, peer.last_time) - min(endpoint.first_time, peer.first_time)


def _get_matched_duration_s(*transits: OneWayTransit) -> float:
    """Return the time span of the matched packets, or 0 if there are fewer than `DRIFT_BINS`."""
    sources = [matches for transit in transits for matches in (transit.segments, transit.acks)]
    if sum(matches.count for matches in sources) < DRIFT_BINS:
        return 0.0
    return max(matches.end_time for matches in sources) - min(matches.start_time for matches in sources)


def _fit_line(envelope: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the normalised mean absolute residual and the Theil-Sen slope of `envelope`."""
    x, y = np.array(envelope).T
    earlier, later = np.nonzero(x[:, None] < x)
    if not len(earlier):
        return np.inf, np.inf
    slope = float(np.median((y[later] - y[earlier]) / (x[later] - x[earlier])))
    residuals = y - slope * x
    return float(np.mean(abs(residuals - np.median(residuals))) / np.ptp(x)), slope
