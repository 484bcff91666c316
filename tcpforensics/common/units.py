"""Formats values with three significant digits and a unit.

Thresholds such as 999.5 are where rounding to three digits reaches the next power of ten.
"""

from collections.abc import Callable, Sequence
from functools import cache
from time import gmtime, strftime

MAX_SECONDS = 600  # shown in seconds up to this value, as in Wireshark's time column
MAX_MINUTES = 120
CAUSE_LABELS = {
    "bottleneck_bandwidth": "full link",
    "packet_loss": "packet loss",
    "timeouts": "timeouts",
    "policer": "policer",
    "receive_window": "receive window",
    "receiver_application": "slow reader",
    "send_buffer": "send buffer",
    "sender_application": "application pauses",
    "slow_start": "slow start",
    "round_trips": "round trips",
    "nagle_delayed_ack": "Nagle and delayed ACKs",
    "mtu_black_hole": "MTU black hole",
    "connection_failed": "failed to connect",
    "undetermined": "undetermined",
    "idle": "idle",
}


def format_number(value: float) -> str:
    if abs(value) >= 99.95 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else f"{value:.2g}"


def _format_scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{format_number(value)} {unit}"
        value /= 1000
    return f"{format_number(value)} {units[-1]}"


def format_rate(bits_per_second: float) -> str:
    return _format_scaled(bits_per_second, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"))


def format_size(byte_count: float) -> str:
    return _format_scaled(round(byte_count), ("B", "kB", "MB", "GB", "TB"))


def format_duration(seconds: float) -> str:
    if abs(seconds) < 0.9995:
        return f"{format_number(round(1000 * seconds, 3))} ms"
    if seconds < MAX_SECONDS:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds / 60)} min" if seconds < MAX_MINUTES * 60 else f"{format_number(seconds / 3600)} h"


def format_milliseconds(value: float) -> str:
    return format_duration(value / 1000)


def format_utc_time(epoch: float) -> str:
    seconds, milliseconds = divmod(int(round(epoch * 1000, 3)), 1000)
    return f"{strftime('%T', gmtime(seconds))}.{milliseconds:03}"


def format_utc_range(start: float, end: float) -> str:
    """Format two Unix times to the second. The second date is omitted if it equals the first."""
    first, last = (strftime("%F %T", gmtime(epoch)) for epoch in (start, end))
    return f"{first} UTC" if first == last else f"{first} to {last.removeprefix(first.partition(' ')[0] + ' ')} UTC"


def format_share(fraction: float) -> str:
    percent = 100 * fraction
    if abs(percent) >= 9.95:
        return f"{percent:,.0f}%"
    return f"{percent:.2g}%" if abs(percent) >= 0.001 or not percent else "under 0.001%"


def format_count(count: float, singular: str, plural: str = "") -> str:
    return f"{format_number(count)} {singular if count == 1 else plural or singular + 's'}"


UNITS: dict[str, Callable[[float], str]] = {
    "rate": format_rate,
    "size": format_size,
    "time": format_duration,
    "ms": format_milliseconds,
    "share": format_share,
    "number": format_number,
}
_UNIT_BY_SUFFIX = {"bps": "rate", "bytes": "size", "s": "time", "ms": "ms", "share": "share"}
_IDENTIFIER_SUFFIXES = ("_port", "stream", "_frame")  # no thousands separators, so values can be pasted
_UNIT_OVERRIDES = {
    **dict.fromkeys(("loss_rate", "loss_rate_low", "loss_rate_high", "utilisation"), "share"),
    "seconds_without_limit": "time",
}


def get_unit(metric: str) -> str:
    """Return the key in `UNITS` implied by the name `metric`."""
    return _UNIT_OVERRIDES.get(metric) or _UNIT_BY_SUFFIX.get(metric.rpartition("_")[2], "number")


@cache
def get_metric_formatter(metric: str) -> Callable[[object], str]:
    """Return a function that formats any value of `metric` in the unit implied by its name."""
    number_formatter = str if metric.endswith(_IDENTIFIER_SUFFIXES) else UNITS[get_unit(metric)]
    labels = CAUSE_LABELS if metric.endswith("_limit") else {}

    def format_value(value: object) -> str:
        if isinstance(value, str):
            return labels.get(value, value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, int | float):
            return number_formatter(value)
        return "unknown" if value is None else str(value)

    return format_value


def format_metric(metric: str, value: object) -> str:
    return get_metric_formatter(metric)(value)
