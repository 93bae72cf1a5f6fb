"""Lays out a table, as aligned lines or as Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .words import printable

_MIN_CELL, _MIN_PLACE = 12, 9
_NAMED = re.compile(r"(\S+) \((.+(?::|, line )\d+)\)")
_MARKDOWN_ROWS = 50


class Table:
    """Cells in columns. `align` has a letter for each column: l, r, or f for those that `shorten` may cut."""

    def __init__(
        self, rows: Sequence[Sequence[str]], align: str = "", *, header: Sequence[str] | None = None, indent: int = 0
    ) -> None:
        self.cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
        self.widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        self.align, self.has_header, self.indent = align, bool(header), indent

    def excess(self, columns: int) -> int:
        """By how much it is wider than `columns`."""
        return self.indent + sum(size + 2 for size in self.widths if size) - 2 - columns

    def pop_column(self) -> list[str]:
        """Remove the last column, and return what the rows had in it."""
        self.align, self.widths = self.align[:-1], self.widths[:-1]
        return [row.pop() for row in self.cells][self.has_header :]

    def spare(self) -> int:
        """By how much its first column can be cut, and keep each function's name and some of its place."""
        named = (_NAMED.fullmatch(row[0]) for row in self.cells)
        return max(self.widths[0] - max((len(each[1]) + 3 + _MIN_CELL for each in named if each), default=_MIN_CELL), 0)

    def shorten(self, columns: int) -> None:
        """Cut the middle out of the widest cells, until it fits or they would say nothing."""
        flexible = [index for index, how in enumerate(self.align) if how == "f"]
        for _ in range(self.excess(columns) if flexible else 0):
            widest = max(flexible, key=self.widths.__getitem__)
            self.widths[widest] -= self.widths[widest] > _MIN_CELL
        for index in flexible:
            room = self.widths[index]
            for row in self.cells:
                row[index] = _cut(row[index], room)

    def lines(self) -> list[str]:
        columns = enumerate(zip(self.align, self.widths, strict=True))
        layout = " " * self.indent + "  ".join(
            f"{{{index}:{'>' if how == 'r' else '<'}{size}}}" for index, (how, size) in columns if size
        )
        return [layout.format(*row).rstrip() for row in self.cells]

    def markdown(self, limit: int = _MARKDOWN_ROWS) -> str:
        """The header and the first rows, to follow a paragraph. Empty if there are no rows."""
        header, *rows = self.cells
        lines = [f"| {' | '.join(map(_escaped, row))} |\n" for row in [header, ["---"] * len(header), *rows[:limit]]]
        rest = f"\nAnd {len(rows) - limit} more.\n" if len(rows) > limit else ""
        return f"\n{''.join(lines)}{rest}" if rows else ""


def _cut(cell: str, room: int) -> str:
    """A cell less its middle. A function's place gives way before its name does."""
    if len(cell) > room and (named := _NAMED.fullmatch(cell)):
        name, place = named.groups()
        left = room - len(name) - 3
        return f"{name} ({_cut(place, left)})" if left >= _MIN_PLACE else _cut(name, room)
    return cell if len(cell) <= room else f"{cell[: room - 2 - room // 2]}..{cell[-(room // 2) :]}"


def seconds_cell(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds else "-"


def markdown_section(title: str, paragraph: str) -> str:
    return f"\n### {_escaped(title)}\n\n{_escaped(paragraph)}\n"


def _escaped(text: str) -> str:
    # Entities stay text in Markdown, in HTML and in a table's cell. An underscore inside a word means nothing.
    special = r"[\\`*\[\]<>&|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))
