"""All that is printed goes through here: results to stdout, the rest to stderr, and never a control character."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

from ..words import printable, wrapped

if TYPE_CHECKING:
    from ..store.parallel import Progress

SCHEMA = 1

_MIN_WIDTH = 40
_MAX_WIDTH = 120
_MIN_CELL = 12
_RICH_ROWS = 50
"""Rich is slow for each row, so a longer table stays plain."""
_width_in_logs: int | None = None


def prepare() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (open until exit)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def write(data: str | bytes | memoryview) -> None:
    """A reader that has had enough, such as `head`, is no error."""
    try:
        if isinstance(data, str):
            sys.stdout.write(data)
        else:
            _write_all(memoryview(data))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _write_all(data: memoryview) -> None:
    while data:
        data = data[sys.stdout.buffer.write(data[: 1 << 24]) :]


def width(stream: IO[str] | None = None) -> int | None:
    """None unless it is a terminal, or we are inside `width_in_logs`."""
    try:
        columns = os.get_terminal_size((stream or sys.stdout).fileno()).columns
    except (OSError, ValueError):
        return _width_in_logs
    return max(_MIN_WIDTH, min(columns or 80, _MAX_WIDTH))


@contextlib.contextmanager
def width_in_logs(columns: int) -> Iterator[None]:
    """For output that is read in a CI job's log, and not by `grep`."""
    global _width_in_logs
    _width_in_logs = columns
    try:
        yield
    finally:
        _width_in_logs = None


def is_coloured() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def style(text: str, colour: str | None = None, *, bold: bool | None = None, dim: bool | None = None) -> str:
    if not (is_coloured() and (colour or bold or dim)):
        return text
    import typer  # Only now, since `run` does without it.

    return typer.style(text, fg=colour, bold=bold, dim=dim)


def line(
    text: str = "", colour: str | None = None, *, indent: int = 0, hang: int = 0, bold: bool | None = None
) -> None:
    write(style(wrapped(text, " " * indent, " " * (indent + hang), width()), colour, bold=bold) + "\n")


def heading(text: str) -> None:
    write("\n")
    line(text, bold=True)


def labelled(rows: Iterable[tuple[str, str | None]]) -> None:
    """Rows with no value are left out."""
    shown = [(printable(label), value) for label, value in rows if value]
    gutter = max((len(label) for label, _ in shown), default=0) + 2
    for label, value in shown:
        write(style(label, dim=True) + wrapped(value, " " * gutter, " " * gutter, width())[len(label) :] + "\n")


def note(text: str | Exception | None) -> None:
    if text:
        with contextlib.suppress(OSError):
            print(wrapped(str(text), "", "  ", width(sys.stderr)), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], align: str, *, header: Sequence[str] | None = None, indent: int = 0) -> None:
    """`align` has a letter for each column: l, r, or f for those that are shortened to fit a terminal.

    The last may be b, for one that goes below its row if a terminal has no room for it.
    """
    lines = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    if not lines:
        return
    widths, columns, below = [max(map(len, column)) for column in zip(*lines, strict=True)], width(), []
    if align.endswith("b") and columns and _excess(widths, indent, columns) > 0:
        below = [row.pop() for row in lines][bool(header) :]
        align, widths = align[:-1], widths[:-1]
    if columns:
        _shorten(lines, align, widths, _excess(widths, indent, columns))
    # Rich may fold a row that is too wide, and what goes below would then lose its place.
    if columns and is_coloured() and len(rows) <= _RICH_ROWS and not (below and _excess(widths, indent, columns) > 0):
        from .rich_table import draw

        texts = draw(lines, align, widths, has_header=bool(header), indent=indent, columns=columns)
    else:
        texts = _aligned(lines, align, widths, has_header=bool(header), indent=indent)
    margin = " " * (indent + widths[0] + 2)
    for index, text in enumerate(below, len(texts) - len(below)):
        texts[index] += "\n" + style(wrapped(text, margin, margin + "  ", columns), "cyan")
    write("\n".join(texts) + "\n")


def _excess(widths: Sequence[int], indent: int, columns: int) -> int:
    return indent + sum(widths) + 2 * (len(widths) - 1) - columns


def _shorten(lines: list[list[str]], align: str, widths: list[int], excess: int) -> None:
    flexible = [index for index, how in enumerate(align) if how == "f"]
    for _ in range(excess if flexible else 0):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _MIN_CELL
    for index in flexible:
        room = widths[index]
        for row in lines:
            if len(cell := row[index]) > room:
                row[index] = f"{cell[: room - 2 - room // 2]}..{cell[-(room // 2) :]}"


def _aligned(lines: list[list[str]], align: str, widths: list[int], *, has_header: bool, indent: int) -> list[str]:
    layout = " " * indent + "  ".join(
        f"{{:{'>' if how == 'r' else '<'}{size}}}" for how, size in zip(align, widths, strict=True)
    )
    texts = [layout.format(*row).rstrip() for row in lines]
    if has_header:
        texts[0] = style(texts[0], bold=True)
    return texts


def bar(share: float, length: int = 20) -> str:
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    return block * max(round(share * length), share > 0)


def plain_data(value: Any) -> dict[str, Any]:
    """A dataclass's fields, less those that it hides from its repr."""
    import dataclasses

    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}


def to_json(value: Any = None, **fields: Any) -> str:
    import json

    return json.dumps({"schema": SCHEMA, **(plain_data(value) if value else {}), **fields}, default=plain_data) + "\n"


def emit(value: Any = None, **fields: Any) -> None:
    write(to_json(value, **fields))


@contextlib.contextmanager
def progress(description: str, *, after_seconds: float = 0) -> Iterator[Progress]:
    """A bar on a terminal. Rich is loaded only once there is progress to show."""
    import time

    with contextlib.ExitStack() as stack:
        display: Any = None
        is_wanted, due = sys.stderr.isatty(), time.monotonic() + after_seconds

        def report(done: int, total: int) -> None:
            nonlocal display, due
            if not is_wanted or time.monotonic() < due:
                return
            if display is None:
                from rich import console, progress

                # With no refresh thread, the process can still fork.
                columns = progress.TextColumn(description), progress.BarColumn(), progress.MofNCompleteColumn()
                display = progress.Progress(
                    *columns,
                    console=console.Console(stderr=True),
                    transient=True,
                    auto_refresh=False,
                    redirect_stdout=False,
                )
                stack.enter_context(display).add_task(description, total=total)
            display.update(display.task_ids[0], completed=done, total=total, refresh=True)
            due = time.monotonic() + 0.1

        yield report
