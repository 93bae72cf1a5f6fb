"""Draws a short table for a terminal that shows colour. Every cell is `Text`, so none is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_BAR = "█+"


def _cell(content: str) -> Text:
    text = Text(content)
    text.highlight_regex(_BAR, "cyan")
    return text


def draw(
    lines: Sequence[Sequence[str]], align: str, widths: Sequence[int], *, has_header: bool, indent: int, columns: int
) -> list[str]:
    """If `widths` do not fit in `columns`, the widest of the left-aligned columns are folded."""
    used = [index for index, size in enumerate(widths) if size]
    fits = indent + sum(widths[index] + 2 for index in used) - 2 <= columns
    table = Table(
        box=box.SIMPLE_HEAD, show_header=has_header, show_edge=False, padding=(0, 1, 0, 0), border_style="dim"
    )
    table.pad_edge = False
    for index in used:
        is_folded = not fits and align[index] == "l"
        table.add_column(
            Text(lines[0][index]),
            justify="right" if align[index] == "r" else "left",
            max_width=widths[index],
            no_wrap=not is_folded,
            overflow="fold" if is_folded else "ellipsis",
        )
    for row in lines[has_header:]:
        table.add_row(*(_cell(row[index]) for index in used))
    console = Console(width=columns)
    with console.capture() as captured:
        console.print(Padding.indent(table, indent))
    return [line.rstrip() for line in captured.get().splitlines()]
