"""All that is printed goes through here: results to stdout, the rest to stderr, and never a control character."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import IO, TYPE_CHECKING, Any

from ..advice import for_cache
from ..settings import STEP_SUMMARY_VARIABLE
from ..tables import Table
from ..words import printable, wrapped

if TYPE_CHECKING:
    from ..store.parallel import Progress

SCHEMA = 1
SOON_SECONDS = 0.3
"""The delay before a progress bar, for work that is usually quicker."""

_MIN_WIDTH = 40
_MAX_WIDTH = 120
_RICH_ROWS = 50
"""The most that Rich draws, since it is slow for each row."""
_width_in_logs: int | None = None
_unusual_cache: str | None = None
_capture: ContextVar[tuple[io.StringIO, int] | None] = ContextVar("capture", default=None)


def refer_to(place: str | None) -> None:
    """From now on, the commands that a message advises name this cache."""
    global _unusual_cache
    _unusual_cache = place


def with_cache(text: str) -> str:
    return for_cache(text, _unusual_cache)


def prepare() -> None:
    """Make sure that both streams exist, and can write any character."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (open until exit)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def write(data: str | bytes | memoryview) -> None:
    """Write to stdout as it is. A reader that has had enough, such as `head`, is no error."""
    try:
        if isinstance(data, str) and (capture := _capture.get()):
            capture[0].write(data)
            return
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


def width(stream: IO[str] | None = None, *, most: int = _MAX_WIDTH) -> int | None:
    """The columns to fill: None unless it is a terminal, or we are inside `width_in_logs`."""
    if capture := _capture.get():
        return capture[1]
    try:
        columns = os.get_terminal_size((stream or sys.stdout).fileno()).columns
    except (OSError, ValueError):
        given = os.environ.get("COLUMNS", "")
        if not (_width_in_logs and given.isdecimal()):
            return _width_in_logs
        columns = int(given)
    return max(_MIN_WIDTH, min(columns or 80, most))


@contextlib.contextmanager
def width_in_logs(columns: int) -> Iterator[None]:
    """Fit a pipe's output to this width too, for what is read in a CI job's log and not by `grep`."""
    global _width_in_logs
    _width_in_logs = columns
    try:
        yield
    finally:
        _width_in_logs = None


@contextlib.contextmanager
def captured(columns: int) -> Iterator[io.StringIO]:
    """Gather this thread's results as plain text of that width, and print none."""
    token = _capture.set((text := io.StringIO(), max(columns, _MIN_WIDTH)))
    try:
        yield text
    finally:
        _capture.reset(token)


def is_coloured() -> bool:
    return (
        not _capture.get()
        and sys.stdout.isatty()
        and not os.environ.get("NO_COLOR")
        and os.environ.get("TERM") != "dumb"
    )


def style(text: str, colour: str | None = None, *, bold: bool | None = None, dim: bool | None = None) -> str:
    if not (is_coloured() and (colour or bold or dim)):
        return text
    import typer  # Only now, since `run` does without it.

    return typer.style(text, fg=colour, bold=bold, dim=dim)


def line(
    text: str = "", colour: str | None = None, *, indent: int = 0, hang: int = 0, bold: bool | None = None
) -> None:
    text = with_cache(text)
    write(style(wrapped(text, " " * indent, " " * (indent + hang), width()), colour, bold=bold) + "\n")


def heading(text: str) -> None:
    write("\n")
    line(text, bold=True)


def labelled(rows: Iterable[tuple[str, str | None]]) -> None:
    """Print each value beside its label. Rows with no value are left out."""
    shown = [(printable(label), with_cache(value)) for label, value in rows if value]
    gutter = max((len(label) for label, _ in shown), default=0) + 2
    for label, value in shown:
        write(style(label, dim=True) + wrapped(value, " " * gutter, " " * gutter, width())[len(label) :] + "\n")


def note(text: str | Exception | None) -> None:
    """Print to stderr, if there is anything to say."""
    if text:
        with contextlib.suppress(OSError):
            print(wrapped(with_cache(str(text)), "", "  ", width(sys.stderr)), file=sys.stderr, flush=True)


def interject(text: str) -> None:
    """Print a line on the terminal that a program is using, unless that has taken over the screen."""
    import termios

    with contextlib.suppress(OSError, termios.error):
        if termios.tcgetattr(sys.stderr)[3] & termios.ICANON:
            # Spaces that fill a line wrap only if the cursor is not at its start, so a progress bar stays whole.
            fresh_line = " " * os.get_terminal_size(sys.stderr.fileno()).columns + "\r"
            print(fresh_line + printable(text), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], align: str, *, header: Sequence[str] | None = None, indent: int = 0) -> None:
    """Print a `Table` that fits the terminal. If there is no room, a last column of b goes below its row.

    One of o is left out, sooner than a function's name is cut.
    """
    laid_out, columns, below = Table(rows, align, header=header, indent=indent), width(most=sys.maxsize), []
    if not laid_out.cells:
        return
    if align.endswith("b") and columns and laid_out.excess(columns) > 0:
        below = laid_out.pop_column()
    if align.endswith("o") and columns and laid_out.excess(columns) > laid_out.spare():
        laid_out.pop_column()
    if columns:
        laid_out.shorten(columns)
    # Rich may fold a row that is too wide, and what goes below would then lose its place.
    if columns and is_coloured() and len(rows) <= _RICH_ROWS and not (below and laid_out.excess(columns) > 0):
        texts = _drawn_by_rich(laid_out, columns)
    else:
        texts = laid_out.lines()
        texts[0] = style(texts[0], bold=bool(header))
    margin = " " * (indent + laid_out.widths[0] + 2)
    for index, text in enumerate(below, len(texts) - len(below)):
        texts[index] += "\n" + style(wrapped(text, margin, margin + "  ", columns), "cyan")
    write("\n".join(texts) + "\n")


def _drawn_by_rich(laid_out: Table, columns: int) -> list[str]:
    """Its lines in colour. If it does not fit in `columns`, the widest of the left-aligned columns are folded."""
    from rich import box, console, padding, table, text

    def cell(content: str) -> text.Text:
        made = text.Text(content)  # A string would be read as markup.
        made.highlight_regex("█+", "cyan")
        return made

    used = [index for index, size in enumerate(laid_out.widths) if size]
    fits = laid_out.indent + sum(laid_out.widths[index] + 2 for index in used) - 2 <= columns
    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), border_style="dim")
    drawn.show_header = laid_out.has_header
    for index in used:
        is_folded = not fits and laid_out.align[index] == "l"
        drawn.add_column(
            text.Text(laid_out.cells[0][index]),
            justify="right" if laid_out.align[index] == "r" else "left",
            max_width=laid_out.widths[index],
            no_wrap=not is_folded,
            overflow="fold" if is_folded else "ellipsis",
        )
    for row in laid_out.cells[laid_out.has_header :]:
        drawn.add_row(*(cell(row[index]) for index in used))
    terminal = console.Console(width=columns)
    with terminal.capture() as captured:
        terminal.print(padding.Padding.indent(drawn, laid_out.indent))
    return [line.rstrip() for line in captured.get().splitlines()]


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
    """Print one JSON object, with a dataclass's fields and these."""
    write(to_json(value, **fields))


def add_to_step_summary(markdown: Callable[[], str]) -> None:
    """Append to the page that GitHub Actions shows for a step. Elsewhere the text is not even made."""
    if not (path := os.environ.get(STEP_SUMMARY_VARIABLE)):
        return
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(markdown())
    except OSError as error:
        note(f"jaxcache: warning: cannot write {STEP_SUMMARY_VARIABLE}: {error.strerror}.")


@contextlib.contextmanager
def progress(description: str, *, after_seconds: float = 0) -> Iterator[Progress]:
    """Yield a function that shows a bar on a terminal. Rich is loaded only once there is progress to show."""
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
