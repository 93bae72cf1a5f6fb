"""`prune --unused`: what the last run did not use, if that run can be trusted to have used all that matters."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..errors import JaxCacheError
from ..store.entries import Entry, EntryStore
from ..store.runs import Run, Runs
from ..units import count
from .caches import local_only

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


def unused_entries(cache: EntryStore, entries: Sequence[Entry], *, force: bool) -> list[Entry]:
    local = local_only(cache, "--unused")
    runs = list(Runs(local.folder).recent())
    last = runs[0] if runs else None
    objection = _objection(last)
    used = {key for run in runs if run is last or run.state == "live" for key in run.keys}
    unused = [entry for entry in entries if entry.key not in used]
    owners = (local.folder.status(entry.name) for entry in unused if not entry.pinned)
    if not objection and (foreign := sum(status.st_uid != os.geteuid() for status in owners if status)):
        objection = f"{count(foreign, 'entry')} of other users would go"
    if objection and not force:
        raise JaxCacheError(f"--unused removed nothing, because {objection}. Pass --force to go ahead anyway.")
    return unused
