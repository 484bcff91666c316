"""Output safety: atomic writes, no overwriting of inputs, and escaping of untrusted strings."""

import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TextIO

from tcpforensics.common.source import Source, get_source_path
from tcpforensics.errors import InputError

type Destination = str | os.PathLike[str]
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")  # OWASP, "CSV Injection"
SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"
ASCII_TRANSLATION = str.maketrans({
    "→": "->", "·": "|", "×": "x", "÷": "/", "√": "sqrt ", "§": "section ", "–": "-", "—": "-", "…": "...",
    "─": "-", "▶": ">",
    **dict(zip(SPARKLINE_BLOCKS, "_.:-=+*#", strict=True)),
})  # fmt: skip


def escape_unprintable(text: str) -> str:
    """Escape the non-printable characters of `text`, so that it cannot inject terminal control sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_unencodable(text: str, encoding: str) -> str:
    """Unless `encoding` is Unicode, transliterate our symbols to ASCII and escape other unencodable characters."""
    if encoding.lower().startswith("utf"):
        return text
    return text.translate(ASCII_TRANSLATION).encode(encoding, "backslashreplace").decode(encoding)


def escape_csv_cell[Cell](value: Cell) -> Cell | str:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula. Numbers are unchanged."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def check_destination(path: Destination, inputs: Iterable[Source] = ()) -> None:
    """Raise `InputError` if `path` is not a valid file path or aliases one of `inputs`. Call before analysis."""
    if path == "-":
        return
    name = escape_unprintable(os.fspath(path))
    if not name or os.path.isdir(path):
        raise InputError(f"{name or 'the output'}: give the name of a file to write, not of a directory")
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise InputError(f"{name}: its directory does not exist")
    is_replaced = os.path.isfile(path) or not os.path.exists(path)  # a device or FIFO is written in place
    if not os.access(os.path.dirname(os.path.realpath(path)) if is_replaced else path, os.W_OK):
        raise InputError(f"{name}: cannot be written (no permission, or a read-only file system)")
    if os.path.isfile(path) and any(_is_same_file(path, source) for source in inputs):
        raise InputError(f"{name}: this file is an input, and is never overwritten; choose another name")


@contextmanager
def open_atomic(path: Destination, inputs: Iterable[Source] = (), max_mode: int = 0o777) -> Iterator[IO[bytes]]:
    """Open a binary file that is renamed to `path` only if the block succeeds. "-" is standard output.

    The file never has a permission that `max_mode` lacks.
    """
    if path == "-":
        yield sys.stdout.buffer
        return
    check_destination(path, inputs)
    if os.path.exists(path) and not os.path.isfile(path):  # never replace a device or FIFO
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    temporary_path = os.path.join(os.path.dirname(target), f".tcpforensics-{os.urandom(8).hex()}.part")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o666 & max_mode)) as file:
            with suppress(FileNotFoundError):  # preserve an existing file's mode
                os.chmod(temporary_path, stat.S_IMODE(os.stat(target).st_mode) & max_mode)
            yield file
        os.replace(temporary_path, target)
    except OSError as error:
        if error.filename not in (None, temporary_path):
            raise
        name = escape_unprintable(os.fspath(path))
        raise InputError(f"{name}: cannot be written ({error.strerror or error})") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


@contextmanager
def open_atomic_text(path: Destination, inputs: Iterable[Source] = ()) -> Iterator[TextIO]:
    """Text version of `open_atomic`. A file uses UTF-8; standard output keeps its encoding."""
    if path == "-":
        yield sys.stdout
        return
    with open_atomic(path, inputs) as file, io.TextIOWrapper(file, "utf-8", "backslashreplace") as text:
        yield text


def write_atomic(path: Destination, content: str | bytes, inputs: Iterable[Source] = ()) -> None:
    with open_atomic(path, inputs) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_text(path: Destination, text: str | bytes) -> None:
    """Write `text` and a newline. Bytes, such as JSON, are not re-encoded for standard output."""
    if isinstance(text, bytes):
        write_atomic(path, text + b"\n")
        return
    with open_atomic_text(path) as file:
        print(escape_unencodable(text, file.encoding), file=file)


def _is_same_file(path: Destination, source: Source) -> bool:
    try:
        if (source_path := get_source_path(source)) is not None:
            return os.path.samefile(path, source_path)
        file = sys.stdin if isinstance(source, str | os.PathLike) else source
        return os.path.samestat(os.stat(path), os.fstat(file.fileno()))
    except OSError, AttributeError, ValueError:  # missing, or without a file descriptor
        return False
