"""Parses answers as students type them: a decimal comma, digit grouping, any unit of the right kind, any case."""

import re
import unicodedata

FORM_UNITS = frozendict(rate="bit/s", size="bytes", time="s", ms="ms", share="%", number="")  # assumed if none is typed
BOOLEANS = frozendict({
    **dict.fromkeys(("yes", "y", "true", "1", "да", "истина"), True),
    **dict.fromkeys(("no", "n", "false", "0", "none", "нет", "ложь"), False),
})  # fmt: skip
NUMBER_PATTERN = re.compile(
    r"(?:[~≈=#]|about|approx\.?|frame|no\.)?\s*(?P<sign>[-+−]?)(?P<digits>[.,]?\d(?:[\d.,'’ _]*\d)?)"
    r"(?:(?:e|\s*[x×*]\s*10\^)(?P<exponent>[-+]?\d{1,2}))?\s*(?P<unit>[^\d(]*?)\s*(?:\(.*\))?\.?",
    re.I,
)
RUSSIAN_UNITS = frozendict(
    мкс="us", мс="ms", сек="s", мин="min", байтов="byte", байта="byte", байт="byte", бит="bit",
    с="s", к="k", м="m", г="g", и="i", б="byte",
)  # fmt: skip
SECONDS_PATTERNS = (
    (r"s|secs?|seconds?", 1.0),
    (r"ms|msecs?|milliseconds?", 1e-3),
    (r"[uμ](s|secs?)|microseconds?", 1e-6),
    (r"mins?|minutes?", 60.0),
)
DATA_UNIT_PATTERN = re.compile(
    r"(?P<prefix>kilo|mega|giga|[kmg]i?)?(?P<base>bits?|bytes?|octets?|b)(?P<per_second>(p|/|per)(s|sec|second))?", re.I
)
COUNT_UNIT_PATTERN = re.compile(r"(segments?|packets?|frames?|rounds?|cycles?|flows?|mss|bytes?|[а-я]+)?", re.I)


def parse_boolean(text: str) -> bool | None:
    """Parse the first word, so that "No, it never did" is False."""
    return BOOLEANS.get(next(iter(re.findall(r"\w+", text.casefold())), ""))


def normalize_text(text: str) -> str:
    return re.sub(r"[\s\[\]\"'“”]", "", unicodedata.normalize("NFKC", text).casefold()).rstrip(".")


def parse_quantity(text: str, unit: str) -> list[float]:
    """Return each reading of `text` in `unit`, a key of `FORM_UNITS`: "1,460" has two, and nonsense has none."""
    match = NUMBER_PATTERN.fullmatch(unicodedata.normalize("NFKC", text).strip().lstrip("'"))
    if not match:
        return []
    scale = (-1 if match["sign"] in ("-", "−") else 1) * 10.0 ** int(match["exponent"] or 0)
    factors = _parse_unit(match["unit"].replace(" ", "") or FORM_UNITS[unit], unit)
    return [number * scale * factor for number in _parse_digits(match["digits"]) for factor in factors]


def _parse_digits(digits: str) -> list[float]:
    """Return the readings with a decimal point and with a decimal comma, where each is well formed."""
    readings = []
    for decimal, group in (".,", ",."):
        if re.fullmatch(rf"(\d*|[1-9]\d{{0,2}}([{group}'’ _]\d{{3}})+)([{decimal}]\d+)?", digits) and digits:
            readings.append(float(re.sub(rf"[{group}'’ _]", "", digits).replace(",", ".")))
    return list(dict.fromkeys(readings))


def _parse_unit(text: str, unit: str) -> list[float]:
    """Return the factors that may convert the typed unit `text` to `unit`."""
    if unit == "number":
        return [1.0] if COUNT_UNIT_PATTERN.fullmatch(text) else []
    if unit == "share":
        return [0.01] if text.lower() in ("%", "percent") else []
    text = re.sub("|".join(RUSSIAN_UNITS), lambda match: RUSSIAN_UNITS[match[0].lower()], text, flags=re.I)
    if unit in ("time", "ms"):
        per_second = 1000 if unit == "ms" else 1
        return [per_second * seconds for pattern, seconds in SECONDS_PATTERNS if re.fullmatch(pattern, text, re.I)]
    match = DATA_UNIT_PATTERN.fullmatch(text)
    if not match or bool(match["per_second"]) != (unit == "rate"):
        return []
    prefix, base = (match["prefix"] or "").lower(), match["base"]
    power = "kmg".index(prefix[0]) + 1 if prefix else 0
    if base.lower() != "b":
        bit_counts = [1 if base.lower().startswith("bit") else 8]
    elif unit == "size" or not (text.islower() or text.isupper()):
        bit_counts = [1 if base == "b" and unit == "rate" else 8]
    else:
        bit_counts = [1] if text.lower().endswith("ps") else [1, 8]  # "mb/s" does not say which
    radixes = [1024] if prefix.endswith("i") else [1000] if bit_counts == [1] or not prefix else [1000, 1024]
    return [bits * radix**power / (1 if unit == "rate" else 8) for bits in bit_counts for radix in radixes]
