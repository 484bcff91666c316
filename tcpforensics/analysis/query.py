"""The options that select what is analysed, and their parser for the command line and the Python API."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from ipaddress import IPv4Network, IPv6Network, ip_network
from numbers import Integral

from tcpforensics.analysis.time_bounds import (
    MAX_LEAD_S,
    WallTime,
    convert_to_seconds,
    parse_time_bound,
    parse_time_zone,
)
from tcpforensics.capture.flags import MAX_WINDOW_SCALE
from tcpforensics.common.anonymizer import Anonymizer, load_anonymizer
from tcpforensics.common.source import Source, get_source_name
from tcpforensics.errors import InputError

type Host = IPv4Network | IPv6Network | str  # a string is a host name, in which `*` matches any text

MAX_PORT = 65535
MAX_STREAM = 2**63 - 1
SECONDS_PER_DAY = 86_400
HOST_NAME_PATTERN = r"(?a)(?=.*[a-z])[\w*.-]{1,253}"


@dataclass(frozen=True)
class Query:
    """Selects connections, and the detail to retain for each. A connection must match one value of each filter."""

    streams: tuple[int, ...] = ()
    hosts: tuple[Host, ...] = ()
    ports: tuple[int, ...] = ()
    excluded_hosts: tuple[Host, ...] = ()
    excluded_ports: tuple[int, ...] = ()
    causes: tuple[str, ...] = ()
    start: float | None = None  # seconds since the first frame; earlier packets supply only handshakes
    end: float | None = None
    wall_start: WallTime | None = None  # `resolve_times` converts these to `start` and `end`
    wall_end: WallTime | None = None
    window_scale: int | None = None  # assumed where the handshake is missing
    tunnel_ports: tuple[str, ...] = ()  # as PROTOCOL:PORT
    events: bool = False
    packets: bool = False
    transactions: bool = False
    show_paths: bool = False
    anonymizer: Anonymizer | None = None
    stop_on_interrupt: bool = False  # Ctrl-C stops reading without exiting

    @property
    def has_filters(self) -> bool:
        return bool(self.format_filters())

    @property
    def has_names(self) -> bool:
        return any(isinstance(host, str) for host in (*self.hosts, *self.excluded_hosts))

    @property
    def has_wall_times(self) -> bool:
        return self.wall_start is not None or self.wall_end is not None

    def format_filters(self) -> str:
        """Return the filters as command-line options. An anonymized query omits the hosts."""
        options: dict[str, Iterable[object]] = {
            "--stream": self.streams,
            "--host": map(self._format_host, self.hosts),
            "--port": self.ports,
            "--exclude-host": map(self._format_host, self.excluded_hosts),
            "--exclude-port": self.excluded_ports,
            "--cause": self.causes,
            "--from": [self.wall_start or _format_seconds(self.start)],
            "--to": [self.wall_end or _format_seconds(self.end)],
        }
        return " ".join(f"{name} {value}" for name, values in options.items() for value in values if value is not None)

    def format_source_name(self, source: Source) -> str:
        """Return the name of `source` for any output: printable, and a pseudonym if the query is anonymized."""
        name = get_source_name(source)
        return self.anonymizer.anonymize_file_name(name) if self.anonymizer and source != "-" else name

    def resolve_times(self, origin: float) -> Query:
        """Return this query with relative times only. `origin` is the Unix time of the first frame."""
        start, end = self.start, self.end
        if self.wall_end:
            end = convert_to_seconds(self.wall_end, origin, -MAX_LEAD_S)
        if self.wall_start:
            earliest = end - SECONDS_PER_DAY + 1 if self.wall_end and end is not None else -MAX_LEAD_S
            start = convert_to_seconds(self.wall_start, origin, earliest)
        _check_order(start, end)
        return replace(self, start=start, end=end, wall_start=None, wall_end=None)

    def _format_host(self, host: Host) -> str:
        if self.anonymizer:
            return "HOST"
        return str(host if isinstance(host, str) or host.num_addresses > 1 else host.network_address)


def parse_query(
    *,
    stream: object = None,
    host: object = None,
    port: object = None,
    exclude_host: object = None,
    exclude_port: object = None,
    cause: object = None,
    start: object = None,
    end: object = None,
    timezone: object = "UTC",
    window_scale: object = None,
    tunnel_ports: object = None,
    anonymize: bool = False,
) -> Query:
    """Raise `InputError` for any invalid value. Each filter takes None, one value, or an iterable of values."""
    zone = parse_time_zone(timezone)
    first, last = parse_time_bound(start, zone, "--from"), parse_time_bound(end, zone, "--to")
    if isinstance(first, datetime) and isinstance(last, datetime) and first.timestamp() >= last.timestamp():
        raise InputError(f"--from must be less than --to, got {first} and {last}")
    query = Query(
        streams=tuple(_parse_integer(value, MAX_STREAM, "--stream") for value in list_values(stream)),
        hosts=tuple(_parse_host(value, "--host") for value in list_values(host)),
        ports=tuple(_parse_integer(value, MAX_PORT, "--port") for value in list_values(port)),
        excluded_hosts=tuple(_parse_host(value, "--exclude-host") for value in list_values(exclude_host)),
        excluded_ports=tuple(_parse_integer(value, MAX_PORT, "--exclude-port") for value in list_values(exclude_port)),
        causes=tuple(str(value).strip().lower().replace("-", "_") for value in list_values(cause)),
        start=first if isinstance(first, float) else None,
        end=last if isinstance(last, float) else None,
        wall_start=None if isinstance(first, float) else first,
        wall_end=None if isinstance(last, float) else last,
        window_scale=None if window_scale is None else _parse_integer(window_scale, MAX_WINDOW_SCALE, "--wscale"),
        tunnel_ports=tuple(map(str, list_values(tunnel_ports))),
        anonymizer=load_anonymizer() if anonymize else None,
    )
    _check_order(query.start, query.end)
    return query


def list_values(value: object) -> list[object]:
    """Normalize an option that takes None, one value, a comma-separated string, or an iterable of these."""
    if isinstance(value, str):
        return [*value.split(",")]
    if isinstance(value, Iterable) and not isinstance(value, bytes | IPv4Network | IPv6Network):
        return [part for item in value for part in list_values(item)]
    return [] if value is None else [value]


def _format_seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.6f}".rstrip("0").removesuffix(".")


def _check_order(start: float | None, end: float | None) -> None:
    if start is not None and end is not None and start >= end:
        raise InputError(f"--from must be less than --to, got {start:g} s and {end:g} s")


def _parse_integer(value: object, maximum: int, option: str) -> int:
    is_decimal = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value)
    if (is_decimal or (isinstance(value, Integral) and not isinstance(value, bool))) and (
        0 <= (number := int(str(value))) <= maximum
    ):
        return number
    upper_bound = f" to {maximum}" if maximum < MAX_STREAM else ""
    raise InputError(f"{option} must be an integer from 0{upper_bound}, got {value!r}")


def _parse_host(value: object, option: str) -> Host:
    text = str(value).strip().strip("[]").lower()
    try:
        return ip_network(text, strict=False)
    except ValueError:
        if isinstance(value, str) and re.fullmatch(HOST_NAME_PATTERN, text):
            return text.removesuffix(".")
    hint = f"; give the port to {option.replace('host', 'port')}" if re.search(r"[^:]:\d+$", text) else ""
    raise InputError(f"{option} {value!r} is not an IP address, a CIDR block or a host name{hint}")
