"""Styled text fitted to the terminal's width and encoding. Markup and escape sequences in text are not interpreted."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

lazy from rich.console import Console
lazy from rich.text import Text

from tcpforensics.common.outputs import escape_unencodable, escape_unprintable
from tcpforensics.report.text.formatting import LINE_WIDTH, wrap_text

MAX_WIDTH = 120  # longer lines are hard to read
MIN_WIDTH = 40

type TextSpan = tuple[str, str]  # (text, rich style)
type StyledText = str | TextSpan


class TerminalWriter:
    def __init__(self, file: TextIO | None = None, width: int | None = None) -> None:
        self._file = file or sys.stdout
        self._has_colour = self._file.isatty() or (self._file is sys.stdout and bool(os.environ.get("FORCE_COLOR")))
        self._encoding = getattr(self._file, "encoding", None) or "utf-8"
        self.width = width or min(MAX_WIDTH, max(MIN_WIDTH, shutil.get_terminal_size((LINE_WIDTH, 0)).columns))
        self._lines: list[list[TextSpan]] = []

    def add_line(self, *fragments: StyledText) -> None:
        self._lines.append([self._make_span(fragment) for fragment in fragments])

    def add_blank_line(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append([])

    def add_heading(self, left: Sequence[StyledText], right: str, indent: int = 0) -> None:
        """Add `left` with `right` right-aligned, wrapping `left` if both do not fit."""
        spans = [self._make_span(fragment) for fragment in left]
        free_width = self.width - indent - sum(len(text) for text, _ in spans) - len(self._sanitize_text(right))
        if free_width >= 2:
            self.add_line(" " * indent, *spans, (" " * free_width + right if right else "", "dim"))
            return
        self.add_paragraph("".join(text for text, _ in spans), indent, style=spans[0][1])
        free_width = self.width - sum(len(text) for text, _ in self._lines[-1]) - len(right)
        if right and free_width < 2:
            self._lines.append([])
            free_width = self.width - len(right)
        self._lines[-1].append(self._make_span((" " * free_width + right if right else "", "dim")))

    def add_paragraph(self, text: str, indent: int = 0, label: StyledText = "", style: str = "") -> None:
        """Add `text`, wrapped, with a hanging indent as wide as `label`."""
        prefix = self._make_span(label)
        free_width = max(MIN_WIDTH // 2, self.width - indent - len(prefix[0]))
        for index, row in enumerate(wrap_text(self._sanitize_text(text), free_width, break_long_words=False)):
            first = (" " * len(prefix[0]), "") if index else prefix
            self._lines.append([(" " * indent, ""), first, (row, style)])

    def add_items(
        self, items: Iterable[Sequence[StyledText] | str], indent: int = 0, label: StyledText = "", sep: str = " · "
    ) -> None:
        """Add `items` separated by `sep`, wrapping only between items."""
        prefix, separator = self._make_span(label), (self._sanitize_text(sep), "dim")
        margin = indent + len(prefix[0])
        row, column = [(" " * indent, ""), prefix], margin
        for item in items:
            spans = [self._make_span(fragment) for fragment in ([item] if isinstance(item, str) else item)]
            length = sum(len(text) for text, _ in spans)
            if column > margin and column + len(sep) + length > self.width:
                self._lines.append(row)
                row, column = [(" " * margin, "")], margin
            elif column > margin:
                row, column = [*row, separator], column + len(sep)
            row, column = [*row, *spans], column + length
        if column > margin:
            self._lines.append(row)

    def add_table(self, rows: Sequence[Sequence[StyledText]], align: str, indent: int = 0, wraps: bool = True) -> None:
        """Add a table with header `rows[0]`. `align` has "<" or ">" per column; with `wraps`, a final "<" wraps."""
        cells = [[self._make_span(fragment) for fragment in row] for row in rows]
        cells[0] = [(text, "dim") for text, _ in cells[0]]
        widths = [max(len(row[column][0]) for row in cells) for column in range(len(align))]
        margin = indent + sum(widths[:-1]) + 2 * len(widths[:-1])
        free_width = max(MIN_WIDTH // 2, self.width - margin)
        for *row, (last, style) in cells:
            padded = [(f"{text:{a}{width}}  ", s) for (text, s), a, width in zip(row, align, widths, strict=False)]
            last = last.rjust(widths[-1]) if align[-1] == ">" else last
            first, *rest = (wraps and align[-1] == "<" and wrap_text(last, free_width)) or [last]
            self._lines.append([(" " * indent, ""), *padded, (first, style)])
            self._lines += [[(" " * margin, ""), (continuation, style)] for continuation in rest]

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if not self._has_colour:
            self._file.writelines("".join(text for text, _ in line).rstrip() + "\n" for line in lines)
            return
        text = Text.assemble(*(span for line in lines for span in (*line, ("\n", ""))))
        Console(file=self._file, highlight=False).print(text, end="", soft_wrap=True)

    def _make_span(self, fragment: StyledText) -> TextSpan:
        text, style = (fragment, "") if isinstance(fragment, str) else fragment
        return self._sanitize_text(text), style

    def _sanitize_text(self, text: str) -> str:
        return escape_unencodable(escape_unprintable(text), self._encoding)
