"""The part of a run that was asked about: one function's, or what is new."""

from __future__ import annotations

import fnmatch
import os
from typing import NamedTuple

from ...errors import MissingError
from ...explainer.profile.timed import Timed, grouped, timed_work
from ...keys.names import module_of
from ...runs.process import Logged
from ...runs.run import Run
from ...words import listing
from ..select import matches_module

_LISTED_FUNCTIONS = 8


class Bookmark(NamedTuple):
    """How far a run had got. A hit has no time, so those are counted."""

    requests: dict[str, int]
    """By process."""
    time: float


class Part(NamedTuple):
    requests: list[Logged]
    work: list[Timed]
    all_work: list[Timed]
    is_one_function: bool = False


def whole(run: Run) -> Part:
    return Part(run.requests, work := timed_work(run), work)


def bookmark(run: Run, moment: float) -> Bookmark:
    return Bookmark({str(process.start): len(process.requests) for process in run.processes}, moment)


def since(run: Run, mark: Bookmark) -> Part:
    requests = [
        each for process in run.processes for each in process.requests[mark.requests.get(str(process.start), 0) :]
    ]
    work = timed_work(run)
    return Part(requests, [each for each in work if each.end > mark.time], work)


def _is_called(work: list[Timed], pattern: str) -> bool:
    function = work[0].function
    if (place := function.place) and os.path.abspath(pattern) == f"{os.path.abspath(place.file)}:{place.line}":
        return True
    names, modules = (function.name, function.name.strip("<>")), {module_of(each.key) for each in work if each.key}
    is_named = pattern == function.source or any(
        fnmatch.fnmatchcase(n, pattern) for n in (*names, function.source or "")
    )
    return is_named or any(matches_module(module, pattern) for module in modules)


def work_of_function(run: Run, work: list[Timed], pattern: str) -> list[Timed]:
    """`pattern` is a name, a glob, or `file:line`."""
    functions = grouped(work, lambda each: each.function)
    if chosen := {function for function, lines in functions.items() if _is_called(lines, pattern)}:
        return [each for each in work if each.function in chosen]
    costliest = sorted(functions, key=lambda function: -sum(each.total for each in functions[function]))
    names = listing(list(dict.fromkeys(function.name for function in costliest)), ", ", _LISTED_FUNCTIONS)
    raise MissingError(f"run {run.id} has no function {pattern!r}." + (f" It has {names}." if names else ""))


def of_function(run: Run, part: Part, pattern: str) -> Part:
    chosen = set(work_of_function(run, part.all_work, pattern))
    keys = {each.key for each in chosen}
    requests = [each for each in part.requests if each.event["key"] in keys]
    return Part(requests, [each for each in part.work if each in chosen], part.all_work, is_one_function=True)
