"""`prune --unused`: what the last run did not use, if that run can be trusted to have used all that matters."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from ..clock import time
from ..errors import JaxCacheError
from ..explainer.evidence import Evidence
from ..keys.rekey import portable_id
from ..projects import find_project
from ..runs.reader import KEPT_RUNS
from ..runs.run import Run, State
from ..settings import locate
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..words import count, ranks_named
from .catalog import Catalog, Owners
from .find_run import every_run
from .run.gates import counting_gap

_CLOCK_SLACK_SECONDS = 2
_STATES: dict[State, str] = {
    "live": "is still going",
    "unfinished": "has not ended, or was cut short on another machine",
    "cut-short": "was cut short",
    "failed": "failed",
}


def _objection(run: Run | None) -> str | None:
    if run is None:
        return "no run has been recorded in this cache"
    if run.is_damaged:
        return f"the last run, {run.id}, has a damaged journal"
    if run.processes[-1].start["time"] > time.time() + _CLOCK_SLACK_SECONDS:
        return f"the last run, {run.id}, is dated in the future, so it may not be the last"
    if gap := counting_gap(run):
        return f"in the last run, {run.id}, {gap}"
    if run.state in _STATES:
        return f"the last run, {run.id}, {_STATES[run.state]}"
    if any(process.start.get("is_enabled") for process in run.processes):
        return f"the last run, {run.id}, was not started by `jaxcache run`, and may be any script of yours"
    if run.left_out:
        return f"the last run, {run.id}, was only a part of its test suite: {run.left_out}"
    if unreached := run.unreached_ranks:
        return (
            f"the last run, {run.id}, has no journal here of {ranks_named(unreached)}, which may have read this cache"
        )
    if not run.requests:
        return f"the last run, {run.id}, made no request"
    if any(process.start["user"] != os.geteuid() for process in run.processes):
        return f"the last run, {run.id}, was another user's"
    return None


def _counts_with(last: Run, run: Run) -> bool:
    """Whether what `run` used is kept along with what the last run did."""
    # A run that could not write here has no place in the order, so where clocks disagree it may be the later one.
    is_unordered = run.order > last.started_ns and all(cache["read_only"] for p in run.processes for cache in p.caches)
    return bool(run.commands & last.commands) or run.state == "live" or is_unordered


def _without_relocated(cache: EntryStore, entries: list[Entry], run: Run) -> list[Entry]:
    """The entries, less those that `relocate` has made since the run out of what the run used."""
    records = (cache.usable_record(entry.key) for entry in entries if entry.modified_ns > run.started_ns)
    later = {record.key: portable_id(record) for record in records if record}
    notes = map(Evidence(cache.place).note, run.keys if later else ())
    used = set(map(portable_id, filter(None, notes)))
    return [entry for entry in entries if later.get(entry.key) not in used]


def _without_other_projects(catalog: Catalog, entries: list[Entry], last: Run | None) -> list[Entry]:
    """The entries, less those of the other projects that have a folder here."""
    projects = (process.project for process in last.processes) if last else ()
    # An older journal does not name its project.
    own = {project.id for project in projects if project} or {find_project(os.curdir).id}

    @functools.cache
    def is_wanted(owners: Owners) -> bool:
        others = (each for project in owners.ids if project not in own for each in catalog.checkouts(project))
        return any(os.path.isdir(each.path) for each in others)

    return [entry for entry, owners in zip(entries, catalog.owners(entries), strict=True) if not is_wanted(owners)]


def unused_entries(
    catalog: Catalog, entries: Sequence[Entry], project: str | None, *, all_projects: bool, force: bool
) -> tuple[list[Entry], int]:
    """What the last run did not use, or this project's last. Also how many stay for the sake of other projects."""
    cache = catalog.cache
    folder = cache.require_folder("--unused")
    runs = every_run(locate(cache.place), KEPT_RUNS)
    if newer := next((run.newer for run in runs if run.newer), None):
        raise newer
    if project and runs:
        # One that does not say whose it is may be this project's.
        runs = [
            run for run in runs if not run.project or any(p.project and p.project.id == project for p in run.processes)
        ]
        if not (runs or force):
            raise JaxCacheError(
                "--unused removed nothing, because no run of that project is kept. Pass --force to go ahead anyway."
            )
    objection = _objection(runs[0] if runs else None)
    runs = [run for run in runs if run.is_readable]
    last = runs[0] if runs else None
    used = {key for run in runs if last and _counts_with(last, run) for key in run.keys}
    unused = [entry for entry in entries if entry.key not in used]
    unused = _without_relocated(cache, unused, last) if last else unused
    whatever_the_project = len(unused)
    unused = unused if all_projects or project else _without_other_projects(catalog, unused, last)
    owners = (folder.status(entry.name) for entry in unused if not entry.pinned)
    if not objection and (foreign := sum(status.st_uid != os.geteuid() for status in owners if status)):
        objection = f"{count(foreign, 'entry')} of other users would go"
    if objection and not force:
        raise JaxCacheError(f"--unused removed nothing, because {objection}. Pass --force to go ahead anyway.")
    return unused, whatever_the_project - len(unused)
