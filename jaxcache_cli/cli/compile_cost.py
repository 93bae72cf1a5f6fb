"""Prints what `inspect --lines`, `profile --memory` and `profile --against` have found."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..explainer.profile.comparison import FunctionChange, SavedRow, seconds_of
from ..units import format_size
from ..words import count, listing
from . import output

if TYPE_CHECKING:
    from ..explainer.profile.sums import FunctionSums, ProcessSums
    from ..ops.inspect import CountedLines
    from ..ops.profile.profile import Profile

_SHOWN_LINES = 15
_LINES_WITH_CALLS = 0.05
_SHOWN_SAMPLES = 8
_SHOWN_PROCESSES = 3
_HOW_MEASURED = (
    "HELD is how much more malloc had handed out after each program was lowered and compiled or loaded, summed over "
    "those that were alive at once. "
    "PEAK is the most that resident memory rose during one compile. Neither has a device's memory. A figure is unknown "
    "where threads overlapped, as they do in loading ahead (`--no-load-ahead`), or where the platform cannot tell."
)


def _say_what_is_left(rest: int, option: str) -> None:
    if rest:
        output.line(f"And {rest:,} more, which {option} shows.")


def show_lines(counted: CountedLines, everything: bool) -> None:
    total, shown = sum(line.operations for line in counted.lines), counted.lines[: None if everything else _SHOWN_LINES]
    output.line(f"{counted.function}: {count(total, 'operation')}", bold=True)
    rows = []
    for line in shown:
        rows.append((f"{line.operations:,}", f"{line.operations / total:.0%}", line.source or "unknown", line.function))
        for call in line.calls if everything or line.operations >= total * _LINES_WITH_CALLS else ():
            rows.append((f"{call.operations:,}", "", f"  {call.source}", f"  {call.function}"))
    if rows:
        output.table(rows, "rrff", header=("OPERATIONS", "SHARE", "LINE", "IN"))
    _say_what_is_left(len(counted.lines) - len(shown), "--all")
    if counted.changed:
        files = listing(list(map(os.path.basename, counted.changed)), ", ")
        output.note(f"The lines are as they were when this was compiled. {files} has changed since, or is not here.")


def _size(size: int | None) -> str:
    return "unknown" if size is None else format_size(size)


def _memory_row(row: FunctionSums) -> tuple[str, ...]:
    number = "unknown" if row.executables is None else f"{row.executables:,}"
    return str(row.named), number, _size(row.held_bytes), _size(row.peak_compile_bytes) if row.misses else "-"


def _show_samples(process: ProcessSums) -> None:
    samples = process.memory
    fullest = max(range(len(samples)), key=lambda index: samples[index].executables)
    spread = (round(step * (len(samples) - 1) / (_SHOWN_SAMPLES - 1)) for step in range(_SHOWN_SAMPLES))
    rows = [
        (
            f"{each.seconds:.1f}",
            f"{each.executables:,}",
            f"{each.mappings:,}" if each.mappings else "unknown",
            _size(each.resident_bytes),
        )
        for each in (samples[index] for index in sorted({fullest, *spread}))
    ]
    limit = f", which may have {process.most_mappings:,} mappings" if process.most_mappings else ""
    output.heading(f"Process {process.pid}, {process.name}{limit}")
    output.table(rows, "rrrr", header=("SECONDS", "EXECUTABLES", "MAPPINGS", "RESIDENT"))


def show_memory(profile: Profile, limit: int) -> None:
    made = (row for row in profile.functions if row.requests or row.executables)
    rows = sorted(
        made, key=lambda row: (-max(row.held_bytes or 0, row.peak_compile_bytes or 0), -(row.executables or 0))
    )
    if not rows:
        output.line("Nothing was compiled or loaded.")
        return
    output.line()
    output.table(list(map(_memory_row, rows[:limit])), "frrr", header=("FUNCTION", "EXECUTABLES", "HELD", "PEAK"))
    _say_what_is_left(len(rows[limit:]), "--limit")
    sampled = [process for process in profile.processes if process.memory]
    sampled.sort(key=lambda process: -max(each.executables for each in process.memory))
    for process in sampled[:_SHOWN_PROCESSES]:
        _show_samples(process)
    _say_what_is_left(len(sampled[_SHOWN_PROCESSES:]), "--json")
    output.line()
    output.line(_HOW_MEASURED)
    for finding in (each for each in profile.findings if each.kind == "executables-held"):
        output.line()
        output.line(f"[{finding.kind}] {finding.message}", hang=2)


def _difference(
    change: FunctionChange, value_of: Callable[[SavedRow], float | None], shown: Callable[[float], str]
) -> str:
    before, after = (value_of(row) if row else 0 for row in (change.was, change.now))
    if before is None or after is None:
        return "?"
    return (
        "="
        if shown(abs(after - before)) == shown(0)
        else f"{'+' if after > before else '-'}{shown(abs(after - before))}"
    )


def _change_row(change: FunctionChange) -> tuple[str, ...]:
    state = " new" if not change.was else "" if change.now else " gone"
    return (
        change.name,
        _difference(change, lambda row: row.get("operations") if row["variants"] else 0, "{:,}".format) + state,
        _difference(change, lambda row: row["variants"], "{:,}".format),
        _difference(change, seconds_of, "{:.2f}".format),
        _difference(change, lambda row: row.get("held_bytes"), format_size),
        _difference(change, lambda row: row.get("peak_compile_bytes"), format_size),
    )


def show_comparison(changes: Sequence[FunctionChange], limit: int) -> None:
    from ..ops.profile.saved import describe_grown_lines

    if not any(each.was and each.now for each in changes):
        output.line("The two runs share no function.")
    if not changes:
        return
    output.line()
    header = "FUNCTION", "OPERATIONS", "VARIANTS", "SECONDS", "HELD", "PEAK"
    output.table(list(map(_change_row, changes[:limit])), "frrrrr", header=header)
    _say_what_is_left(len(changes[limit:]), "--limit")
    has_compiled = {
        any(row.get("compile_seconds") for row in rows if row)
        for rows in zip(*((e.was, e.now) for e in changes), strict=True)
    }
    output.line(
        "? is unknown in one of the runs."
        + " Only one of them compiled, so their times differ by that too." * (len(has_compiled) > 1)
    )
    if grown := [each for each in changes[:limit] if each.grown_lines]:
        output.heading("Lines whose operations grew")
    for each in grown:
        output.line(f"{each.name}: {describe_grown_lines(each)}", hang=2)
