"""Parses the values of --from and --to, and converts wall-clock times to seconds since a capture's first frame."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from numbers import Real
lazy from zoneinfo import ZoneInfo

from tcpforensics.errors import InputError

type WallTime = datetime | time  # its `tzinfo` is None only for the local zone

SECONDS_PER_UNIT = {"": 1, "s": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600}
MAX_RELATIVE_TIME_S = 1e8  # three years; a larger value is a Unix time
MAX_UNIX_TIME_S = 1e10  # the year 2286; a larger value is probably in milliseconds
MAX_LEAD_S = 3600  # a clock time up to this long before the first frame is not moved to the next day
DURATION_PATTERN = r"(?i)(\d+\.?\d*|\.\d+)\s*([a-z]*)"
ZONE_SUFFIX_PATTERN = r"(.*\d)\s+([A-Za-z][\w/+-]*)"
LOCAL_ZONE = "local"
EXAMPLES = "2.5, 300ms or 10min since the first frame, 14:02:37, or 2027-01-06T14:02:37+01:00"


def parse_time_zone(zone: object) -> tzinfo | None:
    """Parse UTC, an offset or an IANA name. Return None for the local zone."""
    if isinstance(zone, tzinfo):
        return zone
    name = str(zone).strip()
    if name.lower() in ("utc", "z", LOCAL_ZONE):
        return None if name.lower() == LOCAL_ZONE else UTC
    try:
        return time.fromisoformat(f"00:00{name}").tzinfo if name.startswith(("+", "-")) else ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise InputError(f"{name!r} is not a time zone, such as UTC, local, +01:00 or Europe/Berlin") from None


def parse_time_bound(value: object, zone: tzinfo | None, option: str) -> float | WallTime | None:
    """Return seconds since the first frame, or a wall-clock time. `zone` applies to a time that states none."""
    if value is None:
        return None
    try:
        bound = _parse_text(value.strip(), zone) if isinstance(value, str) else value
    except ValueError:
        bound = None
    if isinstance(bound, datetime | time):
        return bound if bound.tzinfo or isinstance(value, str) else bound.replace(tzinfo=zone)
    if isinstance(bound, timedelta):
        bound = bound.total_seconds()
    if isinstance(bound, Real) and not isinstance(bound, bool) and bound < MAX_UNIX_TIME_S and not bound < 0:
        seconds = float(bound)
        return seconds if seconds <= MAX_RELATIVE_TIME_S else datetime.fromtimestamp(seconds, UTC)
    raise InputError(f"{option} {value!r} is not a time, such as {EXAMPLES}")


def convert_to_seconds(bound: WallTime, origin: float, earliest: float) -> float:
    """Return `bound` relative to the Unix time `origin`. A clock time is its first occurrence from `earliest` on."""
    if isinstance(bound, datetime):
        return bound.timestamp() - origin
    first_date = datetime.fromtimestamp(origin + earliest, bound.tzinfo).date()
    offsets = (datetime.combine(first_date + timedelta(days), bound).timestamp() - origin for days in range(3))
    return next(offset for offset in offsets if offset >= earliest)


def _parse_text(text: str, zone: tzinfo | None) -> float | WallTime | None:
    if match := re.fullmatch(DURATION_PATTERN, text):
        unit = SECONDS_PER_UNIT.get(match[2].lower())
        return unit and float(match[1]) * unit
    if match := re.fullmatch(ZONE_SUFFIX_PATTERN, text):
        text, zone = match[1], parse_time_zone(match[2])
    text = re.sub(r"\s+(?=[+-])", "", text.upper())
    is_clock_time = re.match(r"\d\d?:", text)
    bound = time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", text)) if is_clock_time else datetime.fromisoformat(text)
    if isinstance(bound, datetime) and not date.min.year < bound.year < date.max.year:
        return None  # `timestamp` overflows
    return bound if bound.tzinfo else bound.replace(tzinfo=zone)
