"""The browser's list. It draws only the rows that are in view, since a function can have 100,000 entries."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ...ops.browse import Node
from ...units import SECOND_NS, format_age, format_seconds, format_size
from ...words import printable

KEPT, RECLAIMABLE = "█", "▒"
_NUMBERS_WIDTH = 46
"""All that a row has besides its name and its bars."""


def _bar_width(width: int) -> int:
    return max(4, width // 13)


def _cell(text: Text, width: int) -> Text:
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text


def _blocks(part: float, whole: float, width: int) -> int:
    return max(round(part / whole * width), 1) if part > 0 else 0


def column_titles(depth: int, width: int) -> Text:
    bar, name = _bar_width(width), ("PROJECT", "FUNCTION", "ENTRY")[depth]
    numbers = f"{'' if depth == 2 else 'ENTRIES':>12} {'SIZE':>8} {'':{bar}} {'COMPILE':>8} {'':{bar}} LAST USED"
    return Text.assemble("  ", _cell(Text(name), width - _NUMBERS_WIDTH - 2 * bar), numbers, style="bold", no_wrap=True)


class RowList(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", show=False),
        Binding("up,k", "move(-1)", show=False),
        Binding("pagedown,ctrl+d", "page(1)", show=False),
        Binding("pageup,ctrl+u", "page(-1)", show=False),
        Binding("home,g", "move(-1000000000)", show=False),
        Binding("end,G", "move(1000000000)", show=False),
        Binding("right,enter,l", "app.open", show=False),
        Binding("left,backspace,h", "app.go_back", show=False),
    ]

    class Moved(Message):
        """The cursor is on another row."""

    def __init__(self, marked: Collection[tuple[str, ...]]) -> None:
        super().__init__()
        self.rows: Sequence[Node] = []
        self.cursor, self.placeholder, self._marked = 0, "", marked
        self._largest = self._slowest = 0.0

    @property
    def current(self) -> Node | None:
        return self.rows[self.cursor] if self.rows else None

    def show(self, rows: Sequence[Node], cursor: int) -> None:
        self.rows, self.virtual_size = rows, Size(0, len(rows))
        self._largest = max((row.size for row in rows), default=0)
        self._slowest = max((row.seconds for row in rows), default=0)
        self._move_to(cursor)
        self.call_after_refresh(self._reveal)  # It can scroll only once it has its new size.

    def _move_to(self, cursor: int) -> None:
        self.cursor = max(0, min(cursor, len(self.rows) - 1))
        self._reveal()
        self.refresh()
        self.post_message(self.Moved())

    def _reveal(self) -> None:
        self.scroll_to_region(Region(0, self.cursor, 1, 1), animate=False, immediate=True)

    def action_move(self, rows: int) -> None:
        self._move_to(self.cursor + rows)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 1, 1))

    def on_click(self, event: events.Click) -> None:
        self._move_to(self.scroll_offset.y + event.y)

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y, self.size.width - 1
        if index < len(self.rows):
            text = self._line(self.rows[index], width, is_current=index == self.cursor)
        else:
            text = Text("" if index else f"  {self.placeholder}")
        return (
            Strip(text.render(self.app.console))
            .apply_style(self.rich_style)
            .adjust_cell_length(width + 1, self.rich_style)
        )

    def _line(self, row: Node, width: int, *, is_current: bool) -> Text:
        bar, is_marked = _bar_width(width), any(row.path[:depth] in self._marked for depth in (1, 2, 3))
        blocks = _blocks(row.size, self._largest, bar)
        free = _blocks(row.reclaimable_size, row.size, blocks)
        if blocks > 1 and row.reclaimable_size < row.size:
            free = min(free, blocks - 1)
        state = (
            ("pinned" if row.entries[0].pinned else row.reclaimable or "") if row.is_entry else f"{len(row.entries):,}"
        )
        name = Text.assemble((printable(row.name), "bold" if is_marked else ""), " ", (printable(row.detail), "dim"))
        start = Text.assemble("* " if is_marked else "  ", _cell(name, width - _NUMBERS_WIDTH - 2 * bar))
        if is_current:
            start = Text(start.plain, style="reverse")
        return Text.assemble(
            start,
            (f"{state:>12}", "magenta" if state == row.reclaimable else ""),
            f" {format_size(row.size):>8} ",
            (KEPT * (blocks - free), "cyan"),
            (f"{RECLAIMABLE * free:{bar - blocks + free}}" if bar > blocks - free else "", "magenta"),
            f" {format_seconds(row.seconds) if row.seconds else '-':>8} ",
            (f"{KEPT * _blocks(row.seconds, self._slowest, bar):{bar}}", "green"),
            f" {format_age((time.time_ns() - row.last_used_ns) / SECOND_NS)}",
        )
