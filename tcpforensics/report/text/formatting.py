"""Plain-text formatting shared by the reports and the tools."""

import re
import textwrap
from collections.abc import Iterable, Sequence

LINE_WIDTH = 100  # when the output is not fitted to a terminal
INDENT = 2
# No line break between a value and its unit, or inside a `command`.
NO_BREAK_PATTERN = re.compile(r"`[^`]{1,100}`|\d (?:[kMGT]?bit/s|[kMGT]?B|ms|s|min|h)\b")
NO_BREAK_SPACE = "\x00"


def format_byte_range(start: int, end: int) -> str:
    """Format [`start`, `end`) as an inclusive range. SACK right edges and ACK numbers are exclusive."""
    return f"bytes {start}–{end - 1}" if end - start > 1 else f"byte {start}"


def format_list(items: Sequence[object], max_count: int | None = None) -> str:
    """Join the first `max_count` of `items` with commas, and mark any omission with an ellipsis."""
    return ", ".join(map(str, items[:max_count])) + (", …" if max_count and len(items) > max_count else "")


def wrap_text(text: str, width: int, break_long_words: bool = True) -> list[str]:
    text = NO_BREAK_PATTERN.sub(lambda m: m[0].replace(" ", NO_BREAK_SPACE) if len(m[0]) < width else m[0], text)
    lines = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=break_long_words)
    return [line.replace(NO_BREAK_SPACE, " ") for line in lines]


def format_paragraphs(*texts: str) -> str:
    """Wrap and indent `texts`, starting each non-empty one on a new line."""
    return "\n".join(" " * INDENT + line for text in texts for line in wrap_text(text, LINE_WIDTH - INDENT))


def format_frame_filter(frames: Iterable[int | None]) -> str:
    """Return a display filter for `frames`. It uses `==` because Wireshark 3.6 changed the set syntax."""
    return " || ".join(f"frame.number == {frame}" for frame in sorted(set(filter(None, frames))))
