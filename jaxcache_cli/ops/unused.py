"""`prune --unused`: what the last run did not use, if that run can be trusted to have used all that matters."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..errors import JaxCacheError
from ..keys.rekey import portable_id
from ..settings import locate
from ..store.entries import Entry, EntryStore
from ..store.runs import KEPT_RUNS, Run
from ..words import count
from .caches import local_only
from .recent import recent_runs
from .relatives import Evidence

_STATES = {
    "live": "is still going",
    "unfinished": "has not ended, or was cut short on another machine",
    "cut-short": "was cut short",
    "failed": "failed",
}


def _objection(run: Run | None) -> str | None:
    if run is None:
        return "no run has been recorded in this cache"
    if run.state in _STATES:
        return f"the last run, {run.id}, {_STATES[run.state]}"
    if not run.requests:
        return f"the last run, {run.id}, made no request"
    if any(process.start["user"] != os.geteuid() for process in run.processes):
        return f"the last run, {run.id}, was another user's"
    return None


def _without_relocated(cache: EntryStore, entries: list[Entry], run: Run) -> list[Entry]:
    """What `relocate` has made since the run, out of what the run used, is used too."""
    records = (cache.usable_record(entry.key) for entry in entries if entry.modified_ns > run.started_ns)
    later = {record.key: portable_id(record) for record in records if record}
    notes = map(Evidence(cache.place).note, run.keys if later else ())
    used = set(map(portable_id, filter(None, notes)))
    return [entry for entry in entries if later.get(entry.key) not in used]


def unused_entries(cache: EntryStore, entries: Sequence[Entry], *, force: bool) -> list[Entry]:
    local = local_only(cache, "--unused")
    runs = recent_runs(locate(local.place), KEPT_RUNS)
    last = runs[0] if runs else None
    objection = _objection(last)
    used = {key for run in runs if run is last or run.state == "live" for key in run.keys}
    unused = [entry for entry in entries if entry.key not in used]
    unused = _without_relocated(local, unused, last) if last else unused
    owners = (local.folder.status(entry.name) for entry in unused if not entry.pinned)
    if not objection and (foreign := sum(status.st_uid != os.geteuid() for status in owners if status)):
        objection = f"{count(foreign, 'entry')} of other users would go"
    if objection and not force:
        raise JaxCacheError(f"--unused removed nothing, because {objection}. Pass --force to go ahead anyway.")
    return unused
