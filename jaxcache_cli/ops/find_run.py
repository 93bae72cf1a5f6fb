"""Finds a run, among this user's journals and a cache's, and the part of it that was asked about."""

from __future__ import annotations

import fnmatch
import os
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..debug import swallowing
from ..errors import FormatError, MissingError
from ..explainer.profile.work import TimedWork, grouped, timed_work, total
from ..keys.names import module_of
from ..runs.journal import run_folder
from ..runs.reader import Runs
from ..runs.run import LoggedRequest, Run
from ..settings import Location
from ..store.opening import local_entries
from ..store.user import user_store
from ..words import listing
from .resolve import open_local
from .select import matches_module

_LISTED_FUNCTIONS = 8


def _moved_to(run: Run, place: str) -> Run:
    # The journals in a cache are of requests to that cache, wherever it was then.
    for process in run.processes:
        for cache in process.caches:
            cache["directory"] = place
    return run


def _with_other_ranks(run: Run) -> Run:
    """The run with the ranks on other machines, which left their journals only in the cache."""
    places = {cache["directory"] for process in run.processes if process.job for cache in process.caches}
    for cache in filter(None, map(local_entries, places)):
        with swallowing(OSError):
            if copy := Runs(cache.folder).whole(run.id):
                run = run.with_processes_of(_moved_to(copy, cache.place))
    return run


def _has_id(run: Run, run_id: str) -> bool:
    ids = {run.id, *(process.start["run"] for process in run.processes)}
    return run_id in ids or run_folder(run_id).endswith(f"/{run.id}")


def every_run(location: Location | None, limit: int) -> list[Run]:
    """This user's runs or, given a location, that cache's. The newest first, with those that cannot be read."""
    if location is None:
        return list(map(_with_other_ranks, islice(Runs(user_store()).every(), limit)))
    # A run that could not write to the cache left its journal only with its user.
    own = Runs(user_store()).recent()
    mine = (run for run in own if any(c["directory"] == location.place for p in run.processes for c in p.caches))
    runs = {run.id: run for run in islice(mine, limit)}
    if local_entries(location.place):
        kept = Runs(open_local(location, "why", may_be_missing=bool(runs)).folder).every()
        for run in islice(kept, limit):
            run, copy = _moved_to(run, location.place), runs.get(run.id, run)
            fuller, other = (run, copy) if run.newer or len(run.requests) > len(copy.requests) else (copy, run)
            runs[run.id] = replace(fuller.with_processes_of(other) if fuller.ranks else fuller, order=run.order)
    return sorted(runs.values(), key=lambda run: -run.order)[:limit]


def recent_runs(location: Location | None, limit: int) -> list[Run]:
    return [run for run in every_run(location, limit) if run.is_readable]


def find_run(location: Location | None, run_id: str | None) -> Run:
    if run_id is None:
        found = every_run(location, 1)
    elif location is None and (run := Runs(user_store()).whole(run_id)):
        found = [_with_other_ranks(run)]
    else:
        found = [run for run in every_run(location, 1000) if _has_id(run, run_id)]
    if found and found[0].newer:
        raise found[0].newer
    if found and not found[0].processes:
        raise FormatError(f"the journal of run {found[0].id} is damaged. `jaxcache why --list` shows the other runs.")
    if found:
        return found[0]
    where = f" in {location.spelled}" if location else ""
    if run_id is not None:
        raise MissingError(f"there is no run {run_id!r}{where}. `jaxcache why --list` shows those that are kept.")
    raise MissingError(
        f"no run has been recorded{where}. Run your program with `jaxcache run -- CMD`, or after `jaxcache enable`."
    )


class Bookmark(NamedTuple):
    """How far a run had got. A hit has no time, so those are counted."""

    requests: dict[str, int]
    """By process."""
    time: float


class RunPart(NamedTuple):
    """The requests and the work to report on: a whole run's, one function's, or those since a bookmark."""

    requests: list[LoggedRequest]
    work: list[TimedWork]
    all_work: list[TimedWork]
    is_one_function: bool = False


def whole_run(run: Run) -> RunPart:
    return RunPart(run.requests, work := timed_work(run), work)


def bookmark(run: Run, moment: float) -> Bookmark:
    return Bookmark({str(process.start): len(process.requests) for process in run.processes}, moment)


def part_since(run: Run, mark: Bookmark) -> RunPart:
    requests = [
        each for process in run.processes for each in process.requests[mark.requests.get(str(process.start), 0) :]
    ]
    work = timed_work(run)
    return RunPart(requests, [each for each in work if each.end > mark.time], work)


def _is_called(work: list[TimedWork], pattern: str) -> bool:
    function = work[0].function
    if (place := function.place) and os.path.abspath(pattern) == f"{os.path.abspath(place.file)}:{place.line}":
        return True
    names, modules = (function.name, function.name.strip("<>")), {module_of(each.key) for each in work if each.key}
    is_named = pattern == function.source or any(
        fnmatch.fnmatchcase(n, pattern) for n in (*names, function.source or "")
    )
    return is_named or any(matches_module(module, pattern) for module in modules)


def work_of_function(run: Run, work: list[TimedWork], pattern: str) -> list[TimedWork]:
    """The work of the functions that match `pattern`: a name, a glob, or `file:line`."""
    functions = grouped(work, lambda each: each.function)
    if chosen := {function for function, lines in functions.items() if _is_called(lines, pattern)}:
        return [each for each in work if each.function in chosen]
    costliest = sorted(functions, key=lambda function: -total(functions[function]))
    names = listing(list(dict.fromkeys(function.name for function in costliest)), ", ", _LISTED_FUNCTIONS)
    raise MissingError(f"run {run.id} has no function {pattern!r}." + (f" It has {names}." if names else ""))


def part_of_function(run: Run, part: RunPart, pattern: str) -> RunPart:
    chosen = set(work_of_function(run, part.all_work, pattern))
    keys = {each.key for each in chosen}
    requests = [each for each in part.requests if each.event["key"] in keys]
    return RunPart(requests, [each for each in part.work if each in chosen], part.all_work, is_one_function=True)
