"""Finds runs, among this user's journals and a cache's."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from ...debug import swallowing
from ...errors import FormatError, MissingError
from ...runs.journal import run_folder
from ...runs.reader import Runs
from ...runs.run import Run
from ...settings import Location
from ...store.opening import local_entries
from ...store.user.folder import user_store
from ..open import open_local


def _moved_to(run: Run, place: str) -> Run:
    """The journals in a cache are of requests to that cache, wherever it was then."""
    for process in run.processes:
        for cache in process.caches:
            cache["directory"] = place
    return run


def _with_other_ranks(run: Run) -> Run:
    """Those on other machines left their journals only in the cache, which may be shared."""
    places = {cache["directory"] for process in run.processes if process.job for cache in process.caches}
    for cache in filter(None, map(local_entries, places)):
        with swallowing(OSError):
            if copy := Runs(cache.folder).whole(run.id):
                run = run.with_processes_of(_moved_to(copy, cache.place))
    return run


def _is_called(run: Run, run_id: str) -> bool:
    ids = {run.id, *(process.start["run"] for process in run.processes)}
    return run_id in ids or run_folder(run_id).endswith(f"/{run.id}")


def every_run(location: Location | None, limit: int) -> list[Run]:
    """This user's or, given a location, that cache's. The newest first, with those that cannot be read."""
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
        found = [run for run in every_run(location, 1000) if _is_called(run, run_id)]
    if found and found[0].newer:
        raise found[0].newer
    if found and not found[0].processes:
        raise FormatError(f"the journal of run {found[0].id} is damaged. `jaxcache why --list` shows the other runs.")
    if found:
        return found[0]
    where = f" in {location.spelled}" if location else ""
    if run_id is not None:
        raise MissingError(f"there is no run {run_id!r}{where}. `jaxcache why --list` shows those that are kept.")
    raise MissingError(f"no run has been recorded{where}. Run your program with `jaxcache run -- CMD` first.")
