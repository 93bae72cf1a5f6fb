"""`profile`, which shows where a run's time in JAX's compiler went."""

import enum
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..explainer.profile.comparison import compare
from ..explainer.profile.sums import PHASE_NAMES, FunctionSums, Sums, describe_hidden
from ..keys.names import SHORT_HASH, hash_of
from ..ops.find_run import find_run
from ..ops.output_files import check_writable, replacing
from ..ops.profile.profile import SHOWN_ROWS, Profile, build_profile, narrowed
from ..ops.profile.saved import earlier_functions
from ..ops.profile.timeline import chrome_trace
from ..ops.steps import describe_steps
from ..ops.why import build_report, describe_run
from ..tables import seconds_cell
from ..units import format_seconds
from ..words import count, ranks_named
from . import options, output
from .compile_cost import show_comparison, show_memory

_COLUMNS = 80
_BAR = 8


class ProfileGrouping(str, enum.Enum):
    function = "function"
    file = "file"
    test = "test"
    process = "process"


def profile(
    context: typer.Context,
    function: Annotated[
        str | None, typer.Argument(metavar="FUNCTION", help="Show its variants. A name, a glob, or FILE:LINE.")
    ] = None,
    run: options.RunId = None,
    by: Annotated[ProfileGrouping, typer.Option(help="What each row sums.")] = ProfileGrouping.function,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help=f"Show this many rows. Default: {SHOWN_ROWS}, or all with --json."),
    ] = None,
    memory: Annotated[bool, typer.Option("--memory", help="Show what executables hold, and compiles take.")] = False,
    against: Annotated[
        str | None, typer.Option(metavar="RUN|FILE", help="Show what changed since that run, or that saved --json.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the profile as one web page.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show where your last run's time in JAX's compiler went, and what would save some."""
    if html is not None and trace is not None and os.path.realpath(html) == os.path.realpath(trace):
        raise JaxCacheError(f"--html and --trace both name {html}. Give each a file of its own.")
    for path, what in ((html, "the page"), (trace, "the trace")):
        if path is not None:
            check_writable(path, what)
    if by is not ProfileGrouping.function and (memory or against is not None):
        raise JaxCacheError(f"{'--memory' if memory else '--against'} goes by function, and takes no --by {by.value}.")
    found = find_run(options.given_location(context), run)
    earlier = None if against is None else earlier_functions(options.given_location(context), against)
    # `narrowed` counts its own functions.
    is_counted = earlier is not None or (function is None and (as_json or html is not None))
    whole = build_profile(found, is_counted=is_counted)
    result = whole if function is None else narrowed(whole, found, function)
    changes = None if earlier is None else compare(earlier, whole.functions)
    if changes and function is not None:
        shown = {row.named for row in result.functions}
        changes = [each for each in changes if each.after and each.after.named in shown]
    if html is not None:
        from ..ops.profile.page import render_page

        with replacing(html) as file:
            file.write(render_page(result, found, build_report(found)))
    if trace is not None:
        with replacing(trace) as file:
            file.write(chrome_trace(result, found))
    if as_json:
        output.emit(_limited(result, limit), **({} if changes is None else {"comparison": changes[:limit]}))
    else:
        with output.width_in_logs(_COLUMNS):
            _show_head(result)
            rows = SHOWN_ROWS if limit is None else limit
            if changes is not None:
                show_comparison(changes, rows)
            if memory:
                show_memory(result, rows)
            if changes is None and not memory:
                _show(result, by, rows, is_narrowed=function is not None)
    for path in filter(None, (html, trace)):
        output.note(f"Wrote {path}.")


def _limited(result: Profile, limit: int | None) -> Profile:
    lists = {name: getattr(result, name)[:limit] for name in ("functions", "files", "tests", "processes")}
    return replace(result, **lists)


def _show_head(result: Profile) -> None:
    waited = f"{format_seconds(result.seconds)} for {count(result.requests, 'request')}{result.overlap}"
    output.labelled(
        [
            ("Run", describe_run(result.run, result.program, result.state, result.ranks)),
            ("Project", result.project),
            ("Waited", f"{waited}: {count(result.hits, 'hit')}, {count(result.misses, 'miss', 'misses')}"),
            ("Hidden", describe_hidden(result)),
            *describe_steps(result.interrupted, result.under_way),
            *(("Note", notice) for notice in result.notices),
        ]
    )


def _show(result: Profile, by: ProfileGrouping, limit: int, *, is_narrowed: bool) -> None:
    if not result.functions:
        output.line("Nothing was traced, compiled or loaded.")
        return
    if is_narrowed and by is ProfileGrouping.function:
        for row in result.functions[:limit]:
            _show_function(row, limit)
        _say_what_is_left(result.functions[limit:])
    else:
        output.line()
        _show_split(result)
        output.line()
        _show_groups(result, by, limit)
    _show_missing_ranks([row for row in result.functions[:limit] if row.missed_on_ranks])
    output.heading("Findings" if result.findings else "No findings.")
    for finding in result.findings[: max(limit, SHOWN_ROWS)]:
        output.line(f"[{finding.kind}] {finding.message}", hang=2)
    if rest := result.findings[max(limit, SHOWN_ROWS) :]:
        output.line(f"And {len(rest):,} more, which --limit shows.")


def _show_split(sums: Sums) -> None:
    rows = [
        (PHASE_NAMES[phase], format_seconds(seconds), f"{share:.0%}", output.bar(share, 40))
        for phase, seconds in sums.by_phase.items()
        for share in [seconds / (sums.seconds or 1)]
    ]
    output.table(rows, "lrrl")


def _show_groups(result: Profile, by: ProfileGrouping, limit: int) -> None:
    if by is ProfileGrouping.function:
        _show_sums("FUNCTION", [(str(row.named), row) for row in result.functions], limit)
    elif by is ProfileGrouping.file:
        _show_sums("FILE", [(_relative(row.file) if row.file else "unknown", row) for row in result.files], limit)
    elif by is ProfileGrouping.process:
        ranks = {row.index: f", rank {row.rank}" for row in result.processes if any(p.rank for p in result.processes)}
        labels = (f"{row.pid} {row.name}{ranks.get(row.index, '')}" for row in result.processes)
        _show_sums("PROCESS", list(zip(labels, result.processes, strict=True)), limit)
    elif result.tests:
        _show_sums("TEST", [(row.test, row) for row in result.tests], limit)
    else:
        output.line("None of it was inside a test of pytest's.")


def _show_missing_ranks(rows: Sequence[FunctionSums]) -> None:
    if rows:
        output.heading("Misses by rank")
    for row in rows:
        output.line(f"{row.named} missed on {ranks_named(row.missed_on_ranks)}.", hang=2)


def _relative(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _show_function(row: FunctionSums, limit: int) -> None:
    output.heading(str(row.named))
    counts = count(row.traces, "trace"), count(row.requests, "request"), count(row.variants, "variant")
    size = [] if row.operations is None else [count(row.operations, "operation")]
    output.line(", ".join([*counts, count(row.retraces, "retrace"), *size]))
    _show_split(row)
    output.labelled([("Hidden", describe_hidden(row))])
    if row.keys:
        output.line()
        variants = [(hash_of(each.key)[:SHORT_HASH], each) for each in row.keys]
        _show_sums("VARIANT", variants, limit, [each.signature for each in row.keys])


def _show_sums(title: str, rows: Sequence[tuple[str, Sums]], limit: int, inputs: Sequence[str] = ()) -> None:
    """The last column has bars or else `inputs`, which are never cut."""
    longest = max(sums.seconds for _, sums in rows) or 1
    hidden = ["HIDDEN"] * any(sums.hidden_seconds for _, sums in rows)
    cells = [
        [
            label,
            f"{sums.hits:,}/{sums.requests:,}",
            *map(seconds_cell, sums.by_phase.values()),
            *(seconds_cell(sums.hidden_seconds) for _ in hidden),
            inputs[place] if inputs else output.bar(sums.seconds / longest, _BAR),
        ]
        for place, (label, sums) in enumerate(rows[:limit])
    ]
    header = title, "HITS", *map(str.upper, PHASE_NAMES), *hidden, "INPUTS" * bool(inputs)
    output.table(cells, f"frrrrr{'r' * len(hidden)}{'b' if inputs else 'o'}", header=header)
    _say_what_is_left([sums for _, sums in rows[limit:]])


def _say_what_is_left(rest: Sequence[Sums]) -> None:
    if rest:
        output.line(
            f"And {len(rest):,} more, {format_seconds(sum(sums.seconds for sums in rest))}, which --limit shows."
        )
