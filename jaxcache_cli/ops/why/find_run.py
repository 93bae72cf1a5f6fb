"""Finds runs, among this user's journals and a cache's."""

from __future__ import annotations

from itertools import islice

from ...errors import FormatError, MissingError
from ...runs.journal import run_folder
from ...runs.reader import Run, Runs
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


def every_run(location: Location | None, limit: int) -> list[Run]:
    """This user's or, given a location, that cache's. The newest first, with those that cannot be read."""
    if location is None:
        return list(islice(Runs(user_store()).every(), limit))
    # A run that could not write to the cache left its journal only with its user.
    own = Runs(user_store()).recent()
    mine = (run for run in own if any(c["directory"] == location.place for p in run.processes for c in p.caches))
    runs = {run.id: run for run in islice(mine, limit)}
    if local_entries(location.place):
        kept = Runs(open_local(location, "why", may_be_missing=bool(runs)).folder).every()
        for run in islice(kept, limit):
            copy = runs.get(run.id)
            if copy is None or run.newer or len(run.requests) > len(copy.requests):
                runs[run.id] = _moved_to(run, location.place)
            runs[run.id].order = run.order
    return sorted(runs.values(), key=lambda run: -run.order)[:limit]


def recent_runs(location: Location | None, limit: int) -> list[Run]:
    return [run for run in every_run(location, limit) if run.is_readable]


def find_run(location: Location | None, run_id: str | None) -> Run:
    if run_id is None:
        found = every_run(location, 1)
    elif location is None and (run := Runs(user_store()).get(run_id)):
        found = [run]
    else:
        found = [
            run for run in every_run(location, 1000) if run_folder(run_id).endswith(f"/{run.id}") or run.id == run_id
        ]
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
