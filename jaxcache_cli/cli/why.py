"""`why`."""

from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..explainer.profile.ahead import describe_hidden
from ..explainer.profile.sums import FunctionSums
from ..keys.names import SHORT_HASH, hash_of
from ..ops.why.find_run import every_run, find_run
from ..ops.why.parts import of_function, whole
from ..ops.why.report import (
    RunReport,
    build_report,
    describe_group,
    describe_hit,
    describe_run,
    describe_split,
    group_misses,
    on_ranks,
    tally,
    typical_miss,
)
from ..settings import Location
from ..units import iso_time
from . import highlight, options, output

_SHOWN_GROUPS = 15
_LISTED_RUNS = 30


def why(
    context: typer.Context,
    function: Annotated[
        str | None,
        typer.Argument(metavar="FUNCTION", help="Show it alone, with its hits. A name, a glob, or FILE:LINE."),
    ] = None,
    run: options.RunId = None,
    list_runs: Annotated[bool, typer.Option("--list", help="List the latest runs.")] = False,
    everything: Annotated[bool, typer.Option("--all", "-a", help="One line for each miss, with its key.")] = False,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Explain every miss of your last run or, with --dir, of that cache's."""
    location = options.given_location(context)
    if list_runs and function is not None:
        raise JaxCacheError(f"--list shows whole runs, and takes no function. Leave out {function!r} or --list.")
    if list_runs:
        _list(location, as_json)
        return
    found = find_run(location, run)
    report = build_report(found, part=None if function is None else of_function(found, whole(found), function))
    if as_json:
        output.emit(report)
    else:
        _show(report, everything)


def _list(location: Location | None, as_json: bool) -> None:
    found = every_run(location, _LISTED_RUNS)
    for run in (run for run in found if not run.is_readable):
        output.note(f"Run {run.id} is not listed. {run.newer or 'Its journal is damaged.'}")
    runs = [
        {"run": run.id, "started": iso_time(run.started_ns), "program": run.program, "state": run.state}
        | {"hits": run.counters.hits, "misses": run.counters.misses}
        for run in found
        if run.is_readable
    ]
    if as_json:
        output.emit(runs=runs)
    else:
        rows = [[str(run[name]) for name in ("run", "program", "hits", "misses", "state")] for run in runs]
        output.table(rows, "lfrrl", header=("RUN", "PROGRAM", "HITS", "MISSES", "STATE"))


def _show(report: RunReport, everything: bool) -> None:
    output.labelled(
        [
            ("Run", describe_run(report.run, report.program, report.state, report.ranks)),
            ("Started", report.started),
            ("Cache", ", ".join(report.directories) or "none was used"),
            ("Result", tally(report)),
            ("Waited", describe_split(report) if report.seconds else None),
            ("Hidden", describe_hidden(report)),
            *(("Direct", each.describe()) for each in report.direct),
            *(("Note", notice) for notice in report.notices),
        ]
    )
    if report.misses:
        output.line()
        _show_misses(report, everything)
    for row in report.functions:
        _show_hits(row, everything)
    if report.findings:
        output.heading("Findings")
        shown = report.findings[: None if everything else _SHOWN_GROUPS]
        for finding in shown:
            output.line(f"[{finding.kind}] {finding.message}", hang=2)
        if rest := len(report.findings) - len(shown):
            output.line(f"And {rest:,} cheaper ones, which --all shows.")


def _show_hits(row: FunctionSums, everything: bool) -> None:
    if hits := [variant for variant in row.keys if variant.hits]:
        output.heading(f"Hits of {row.named}")
        for variant in (shown := hits[: None if everything else _SHOWN_GROUPS]):
            output.line(f"{hash_of(variant.key)[:SHORT_HASH]} {describe_hit(variant)}", hang=2)
        if rest := len(hits) - len(shown):
            output.line(f"And {rest:,} cheaper ones, which --all shows.")


def _show_misses(report: RunReport, everything: bool) -> None:
    if everything:
        for miss in report.misses:
            test = f" In {miss.test}" if miss.test else ""
            highlight.line(
                f"{hash_of(miss.key)[:SHORT_HASH]} {miss.message}{on_ranks([miss])}{test}", miss.changes, hang=2
            )
        return
    groups = group_misses(report.misses, folds=not report.functions)
    for group in groups[:_SHOWN_GROUPS]:
        highlight.line(describe_group(group), typical_miss(group).changes, hang=2)
    if rest := sum(map(len, groups[_SHOWN_GROUPS:])):
        output.line(f"And {rest:,} cheaper ones, which --all shows.")
