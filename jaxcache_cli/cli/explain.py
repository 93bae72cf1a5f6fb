"""`why`, `explain` and `diff`, which say why a run's requests missed and why keys differ."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import JaxCacheError
from ..explainer.wording import Change, Mark
from ..keys.names import SHORT_HASH, hash_of, module_of, short_name
from ..ops.resolve import cache_of
from ..projects import distinct_labels
from ..settings import Location
from ..units import iso_time
from ..words import printable, wrapped
from ..workers.interpreter import choose_python
from . import options, output, project

if TYPE_CHECKING:
    from ..ops.diff import Comparison
    from ..ops.explain import Explanation, KeyInfo
    from ..ops.why import RunReport

_SHOWN_GROUPS = 15
_LISTED_RUNS = 30

DefaultsPython = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="An interpreter to ask for the defaults of a jaxlib that is new to us."),
]


def why(
    context: typer.Context,
    function: Annotated[
        str | None,
        typer.Argument(metavar="FUNCTION", help="Show it alone, with its hits. A name, a glob, or FILE:LINE."),
    ] = None,
    run: options.RunId = None,
    list_runs: Annotated[bool, typer.Option("--list", help="List the latest runs.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help=f"With --list, how many. Default: {_LISTED_RUNS}.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="One line for each miss, with its key.")] = False,
    as_json: options.Json = False,
) -> None:
    """Explain every miss of your last run or, with --dir, of that cache's."""
    from ..ops.find_run import find_run, part_of_function, whole_run
    from ..ops.why import build_report

    location = options.given_location(context)
    if list_runs and function is not None:
        raise JaxCacheError(f"--list shows whole runs, and takes no function. Leave out {function!r} or --list.")
    if limit is not None and not list_runs:
        raise JaxCacheError("--limit goes with --list. To see one function's misses, give its name.")
    if list_runs:
        _list_runs(location, _LISTED_RUNS if limit is None else limit, as_json)
        return
    found = find_run(location, run)
    report = build_report(found, part=None if function is None else part_of_function(found, whole_run(found), function))
    if as_json:
        output.emit(report)
    else:
        project.refer_to(report.directory)
        _show_report(report, everything)


def _list_runs(location: Location | None, limit: int, as_json: bool) -> None:
    from ..ops.find_run import every_run

    found = every_run(location, limit)
    for run in (run for run in found if not run.is_readable):
        output.note(f"Run {run.id} is not listed. {run.newer or 'Its journal is damaged.'}")
    projects = [run.project for run in found if run.is_readable]
    runs = [
        {"run": run.id, "started": iso_time(run.started_ns), "program": run.program, "state": run.state}
        | {"project": project and project.label, "hits": run.counters.hits, "misses": run.counters.misses}
        for run, project in zip((run for run in found if run.is_readable), projects, strict=True)
    ]
    if as_json:
        output.emit(runs=runs)
        return
    labels = distinct_labels(filter(None, projects))
    rows = [
        [
            str(run["run"]),
            labels[project.id] if project else "unknown",
            *(str(run[name]) for name in ("program", "hits", "misses", "state")),
        ]
        for run, project in zip(runs, projects, strict=True)
    ]
    output.table(rows, "lffrrl", header=("RUN", "PROJECT", "PROGRAM", "HITS", "MISSES", "STATE"))


def _show_report(report: RunReport, everything: bool) -> None:
    from ..ops.run.summary import RunSummary
    from ..ops.why import describe_hit

    limit = None if everything else _SHOWN_GROUPS
    output.labelled(RunSummary(report).for_why())
    if report.misses:
        output.line()
        _show_misses(report, everything)
    for row in report.functions:
        hits = [f"{hash_of(each.key)[:SHORT_HASH]} {describe_hit(each)}" for each in row.keys if each.hits]
        _show_section(f"Hits of {row.named}", hits, limit)
    _show_section("Findings", [f"[{finding.kind}] {finding.message}" for finding in report.findings], limit)


def _show_section(title: str, lines: list[str], limit: int | None) -> None:
    if lines:
        output.heading(title)
    for line in (shown := lines[:limit]):
        output.line(line, hang=2)
    _say_what_is_left(len(lines) - len(shown))


def _show_misses(report: RunReport, everything: bool) -> None:
    from ..ops.why import describe_group, group_misses, on_ranks, typical_miss

    if everything:
        for miss in report.misses:
            test = f" In {miss.test}" if miss.test else ""
            _highlighted(f"{hash_of(miss.key)[:SHORT_HASH]} {miss.message}{on_ranks([miss])}{test}", miss.changes)
        return
    groups = group_misses(report.misses, folds=not report.functions)
    for group in groups[:_SHOWN_GROUPS]:
        _highlighted(describe_group(group), typical_miss(group).changes)
    _say_what_is_left(sum(map(len, groups[_SHOWN_GROUPS:])))


def _say_what_is_left(rest: int) -> None:
    if rest:
        output.line(f"And {rest:,} cheaper ones, which --all shows.")


def explain(
    context: typer.Context, key: options.Key, python: DefaultsPython = None, as_json: options.Json = False
) -> None:
    """Show what a key is made of, and how it differs from its nearest relative."""
    from ..ops.explain import explain_key

    found = explain_key(_subject(context, key, python))
    if as_json:
        output.emit(found)
    else:
        show_explanation(found)


def show_explanation(found: Explanation) -> None:
    output.line(module_of(found.key), bold=True)
    output.line(hash_of(found.key))
    if found.project_labels:
        output.line(f"Used by {', '.join(found.project_labels)}")
    output.line()
    output.labelled(
        (
            f"{component.name:<18}  {(component.digest or '')[:8] if found.recorded else component.source}",
            component.summary or "-",
        )
        for component in found.components
    )
    output.line()
    if found.key_verified:
        output.line("Verified: these components hash to the key.", "green")
    if found.note:
        output.line(found.note, "yellow")
    if found.nearest:
        output.line(f"Compared with its nearest relative, {short_name(found.nearest)}:")
        _show_changes(found.changes)


def diff(
    context: typer.Context,
    first: options.Key,
    second: options.Key,
    python: DefaultsPython = None,
    as_json: options.Json = False,
) -> None:
    """Show what makes two keys differ. Either may be a path into another cache."""
    from ..ops.diff import diff

    found = diff(_subject(context, first, python), _subject(context, second, python))
    if as_json:
        output.emit(found)
    else:
        show_comparison(found)


def show_comparison(found: Comparison) -> None:
    first, second = (
        short_name(key)
        + f" (of {', '.join(projects) or 'no known project'})" * (found.projects[0] != found.projects[1])
        for key, projects in zip(found.keys, found.projects, strict=True)
    )
    output.line(f"From {first} to {second}:", bold=True)
    _show_changes(found.changes)
    if found.note:
        output.line(found.note)


def _subject(context: typer.Context, key: str, python: str | None) -> KeyInfo:
    from ..ops.explain import KeyInfo

    return KeyInfo(*cache_of(options.location_of(context), key), python and choose_python(python))


def _show_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        aside = " (perhaps a side effect)" if change.side_effect else ""
        _highlighted(f"{change.reason}{aside}: {change.message}.", [change], indent=2)


def _highlighted(text: str, changes: Iterable[Change], *, indent: int = 0) -> None:
    """Print a sentence that says what changed. On a terminal, what went is red and what came is green."""
    if not output.is_coloured():
        output.line(text, indent=indent, hang=2)
        return
    from rich.console import Console
    from rich.text import Text

    shown = Text(wrapped(output.with_cache(text), " " * indent, " " * (indent + 2), output.width()))
    for mark in (mark for change in changes for mark in change.marks if mark.phrase in text):
        shown.highlight_regex(_pattern(mark))
    console = Console(force_terminal=True, color_system="standard", soft_wrap=True)
    with console.capture() as captured:
        console.print(shown)
    output.write(captured.get())


def _pattern(mark: Mark) -> str:
    """A pattern for the marked phrase, whose groups are named for the styles that Rich is to give them."""
    # A name may read like a value, so the last match counts.
    lead, after, rest = mark.phrase.rpartition(mark.after) if mark.after else (mark.phrase, "", "")
    lead, before, middle = lead.rpartition(mark.before) if mark.before else (lead, "", "")
    parts = _loosely(lead), f"(?P<red>{_loosely(before)})", _loosely(middle), f"(?P<green>{_loosely(after)})"
    return r"\s*".join([*parts, _loosely(rest)])


def _loosely(text: str) -> str:
    """A pattern for the text, wherever its lines were broken."""
    return r"\s+".join(map(re.escape, printable(text).split()))
