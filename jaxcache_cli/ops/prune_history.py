"""After `prune --max-size`: keeps the history and the journals, which no size counts, in proportion to that size."""

from __future__ import annotations

from ..debug import swallowing
from ..errors import JaxCacheError
from ..runs.reader import Runs
from ..settings import locate
from ..store.backends.folder import FolderStore
from ..store.history import History
from .find_run import recent_runs
from .why import build_report

SHARE, LEAST_BYTES = 0.1, 2_000_000


def _needed_by_last_run(place: str) -> tuple[set[str], set[str]]:
    """The keys that the last run missed, and those that its misses are explained by."""
    with swallowing(JaxCacheError):
        for run in recent_runs(locate(place), 1):
            misses = build_report(run).misses
            return {miss.key for miss in misses}, {miss.nearest for miss in misses if miss.nearest}
    return set(), set()


def trim_uncounted(folder: FolderStore, size: int) -> None:
    """Remove the oldest notes and journals, but nothing of a live run, nor what explains the last one."""
    history, runs, most = History(folder), Runs(folder), max(int(size * SHARE), LEAST_BYTES)
    if history.size() + runs.size() <= most:
        return
    missed, relatives = _needed_by_last_run(folder.place)
    history.trim_removals(int(most * SHARE), missed)
    excess, journals = history.size() + runs.size() - most, []
    notes = [(note.asked_ns, note.size, note.name, None) for note in history.notes_but(missed | relatives)]
    old_runs = [(run.order, run.size, "", run) for run in runs.expendable()]
    for _, freed, name, run in sorted([*notes, *old_runs], key=lambda each: each[0]):
        if excess <= 0:
            break
        with swallowing(OSError):  # In a sticky folder it may be another user's.
            if run:
                journals += run.journals
            else:
                history.remove(name)
            excess -= freed
    with swallowing(OSError, JaxCacheError):
        runs.roll_up(journals)
