"""Reads and validates the TOML files of rules and rubrics, in any Unicode encoding and letter case."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

lazy from msgspec import ValidationError, convert
lazy from msgspec.inspect import type_info

from tcpforensics.errors import InputError
from tcpforensics.rule_engine.expressions import format_suggestion

MAX_FILE_BYTES = 256 * 1024
MAX_TABLE_DEPTH = 16
MAX_QUOTED_CHARS = 80
WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
DEEP_KEY = rf"(?m)^[ \t\[]*(?:(?:[\w-]++|\"[^\"\n]*+\"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_TABLE_DEPTH}}}"
TYPE_NAMES = frozendict(
    str="text in quotes", bool="true or false", int="an integer", float="a number", array="a list", object="a table"
)

type Document = dict[str, Any]


def get_builtin_directory(name: str) -> Path:
    """Return `rules/<name>` of the package. In a checkout, `rules` is a symlink to the top-level directory."""
    return (Path(__file__).parents[1] / "rules" / name).resolve()


def read_toml(path: Path) -> Document:
    """Parse the file at `path`, with all keys converted to lower case."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return parse_toml(data, str(path))


def parse_toml(data: bytes, location: str) -> Document:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{location}: larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
    # A TOML file starts with an ASCII character or a BOM, which holds in only one encoding.
    encodings = (name for name in WIDE_ENCODINGS if re.match("[\1-\177\ufeff]", data[:4].decode(name, "replace")))
    try:
        text = data.decode(next(encodings, "utf-8")).removeprefix("\ufeff")
        if re.search(DEEP_KEY, text):  # tomllib's run time is quadratic in a dotted key's length
            raise RecursionError
        document: Document = _lowercase_keys(tomllib.loads(text), location, 0)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{location}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        source_line = error.doc.split("\n")[error.lineno - 1][:MAX_QUOTED_CHARS]
        # The escapes reveal no-break spaces, curly quotes and bare CRs.
        raise InputError(f"{location}: not valid TOML: {error}: {source_line!a}") from None
    except ValueError as error:  # an integer with too many digits
        raise InputError(f"{location}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{location}: nests more than {MAX_TABLE_DEPTH} deep") from None
    return document


def _lowercase_keys(value: Any, location: str, depth: int) -> Any:
    if depth > MAX_TABLE_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        return [_lowercase_keys(item, location, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    table = {}
    for key, item in value.items():
        if key.lower() in table:
            raise InputError(f"{location}: the key {key!r} appears twice, in different letter case")
        table[key.lower()] = _lowercase_keys(item, location, depth + 1)
    return table


def convert_table[T](table: Document, schema: type[T], location: str) -> T:
    """Validate `table` against `schema`, a `msgspec.Struct` or a `TypedDict`. Unknown top-level keys are errors."""
    schema_info: Any = type_info(schema)
    check_keys(table, [field.encode_name for field in schema_info.fields], location)
    try:
        return convert(table, schema)
    except ValidationError as error:
        reason = re.sub(r"Object missing required field `(\w+)`", r"the key '\1' is missing", str(error))
        if match := re.fullmatch(r"Expected `(.+?)`(.*?)(?:, got `.+`)? - at `\$\.((\w+).*)`", reason):
            expected = " or ".join(TYPE_NAMES.get(name, name) for name in match[1].split(" | ") if name != "null")
            reason = f"{match[3]!r} must be {expected}{match[2]}, got {table[match[4]]!r:.{MAX_QUOTED_CHARS}}"
        raise InputError(f"{location}: {reason}") from None


def check_keys(table: Document, allowed: Collection[str], location: str) -> None:
    for key in table:
        if key not in allowed:
            hint = format_suggestion(key, allowed) or f"; the keys are {', '.join(allowed)}"
            raise InputError(f"{location}: unknown key {key!r}{hint}")


def check_format(document: Document, max_version: int, location: str) -> None:
    """Require a `format` from 1 to `max_version`, by default 1. Call it first, since the other keys depend on it."""
    if type(version := document.get("format", 1)) is not int or not 1 <= version <= max_version:
        raise InputError(f"{location}: format {version!r} is not supported; the newest is {max_version}")


def parse_choice(value: str, choices: Collection[str], location: str) -> str:
    """Return the element of `choices` that equals `value`, ignoring case."""
    if (normalized := value.strip().lower()) not in choices:
        hint = format_suggestion(normalized, choices) or f"; choose from {', '.join(choices)}"
        raise InputError(f"{location}: {value!r} is not known{hint}")
    return normalized
