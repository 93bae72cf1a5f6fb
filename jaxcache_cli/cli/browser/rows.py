"""The browser's list. It draws only the rows that are in view, since a function can have 100,000 entries."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from rich.text import Text
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ...keys.names import hash_of
from ...ops.browse import Node
from ...units import SECOND_NS, format_age, format_seconds, format_size
from ...words import printable

KEPT, RECLAIMABLE = "█", "▒"
_NUMBERS_WIDTH = 30
"""All that a row has besides its name, its state and its bars."""


def _cell(text: Text, width: int) -> Text:
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text


def _blocks(part: float, whole: float, width: int) -> int:
    return max(round(part / whole * width), 1) if part > 0 else 0


def _state(row: Node) -> str:
    if not row.is_entry:
        return f"{len(row.entries):,}"
    return "pinned" if row.entries[0].pinned else row.reclaimable or ""


def searched_text(row: Node) -> str:
    """The text of a row that the filter looks in."""
    return (
        f"{hash_of(row.path[-1])} {row.detail} {_state(row)}" if row.is_entry else f"{row.name} {row.detail}"
    ).lower()


class RowList(ScrollView):
    class Moved(Message):
        """The cursor is on another row."""

    def __init__(self, marked: Collection[tuple[str, ...]]) -> None:
        super().__init__()
        self.rows: Sequence[Node] = []
        self.cursor, self.placeholder, self._marked = 0, "", marked
        self._largest = self._slowest = 0.0
        self._state_width = 0

    @property
    def current(self) -> Node | None:
        return self.rows[self.cursor] if self.rows else None

    def show(self, rows: Sequence[Node], cursor: int) -> None:
        self.rows, self.virtual_size = rows, Size(0, len(rows))
        self._largest = max((row.size for row in rows), default=0)
        self._slowest = max((row.seconds for row in rows), default=0)
        has_entries = bool(rows and rows[0].is_entry)
        self._state_width = max(map(len, map(_state, rows)), default=0) if has_entries else len("ENTRIES")
        self._move_to(cursor)
        self.call_after_refresh(self._reveal)  # It can scroll only once it has its new size.

    def _move_to(self, cursor: int) -> None:
        self.cursor = max(0, min(cursor, len(self.rows) - 1))
        self._reveal()
        self.refresh()
        self.post_message(self.Moved())

    def _reveal(self) -> None:
        self.scroll_to_region(Region(0, self.cursor, 1, 1), animate=False, immediate=True)

    def move(self, rows: int) -> None:
        self._move_to(self.cursor + rows)

    def _widths(self, width: int) -> tuple[int, int]:
        """Those of the name, and of each bar."""
        bar = max(4, (width - 30) // 10 + 1)
        return width - _NUMBERS_WIDTH - self._state_width - 2 * bar, bar

    def titles(self, depth: int, width: int) -> Text:
        (name, bar), state = self._widths(width - 2), ("" if depth == 2 else "ENTRIES").rjust(self._state_width)
        numbers = f" {state} {'SIZE':>8} {'':{bar}} {'COMPILE':>8} {'':{bar}} USED"
        return Text.assemble("  ", _cell(Text(("PROJECT", "FUNCTION", "ENTRY")[depth]), name), numbers, style="bold")

    def on_click(self, event: events.Click) -> None:
        self._move_to(self.scroll_offset.y + event.y)

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y, self.size.width
        if index < len(self.rows):
            text = self._line(self.rows[index], width - 2, is_current=index == self.cursor)
        else:
            text = Text("" if index else f"  {self.placeholder}")
        return (
            Strip(text.render(self.app.console)).apply_style(self.rich_style).adjust_cell_length(width, self.rich_style)
        )

    def _line(self, row: Node, width: int, *, is_current: bool) -> Text:
        (name_width, bar), state = self._widths(width), _state(row)
        is_marked = any(row.path[:depth] in self._marked for depth in (1, 2, 3))
        blocks = _blocks(row.size, self._largest, bar)
        free = _blocks(row.reclaimable_size, row.size, blocks)
        if blocks > 1 and row.reclaimable_size < row.size:
            free = min(free, blocks - 1)
        detail, room = printable(row.detail).removesuffix(", ..."), name_width - len(row.name) - 1
        if len(detail) > room > 1:
            detail = f"…{detail[1 - room :]}"  # A path, a source and a signature all say most at their end.
        name = Text.assemble((printable(row.name), "bold" if is_marked else ""), " ", (detail, "dim"))
        start = Text.assemble("* " if is_marked else "  ", _cell(name, name_width))
        age = format_age((time.time_ns() - row.last_used_ns) / SECOND_NS)
        if is_current:
            start = Text(start.plain, style="reverse")
        return Text.assemble(
            start,
            (f" {state:>{self._state_width}}", "magenta" if state == row.reclaimable else ""),
            f" {format_size(row.size):>8} ",
            (KEPT * (blocks - free), "cyan"),
            (f"{RECLAIMABLE * free:{bar - blocks + free}}" if bar > blocks - free else "", "magenta"),
            f" {format_seconds(row.seconds) if row.seconds else '-':>8} ",
            (f"{KEPT * _blocks(row.seconds, self._slowest, bar):{bar}}", "green"),
            f" {age.removesuffix(' ago').removeprefix('just ')}",
        )
