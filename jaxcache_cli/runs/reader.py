"""Reads the journals in a folder as runs, and rolls old ones up into totals."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import NamedTuple, TypedDict

from ..clock import time
from ..debug import log_swallowed, swallowing
from ..encoding import to_json
from ..errors import FormatError, JaxCacheError, MissingError, NewerFormatError, OversizeError
from ..projects import Project
from ..schema import Versioned, from_json
from ..store.backends.base import CHUNK_BYTES, OURS
from ..store.backends.folder import FolderStore
from ..store.locks import locked
from ..store.sidecars.usage_notes import ELSEWHERE, CacheUser, UsageNote, UsageNotes, short_hash
from ..store.user import user_store
from ..words import count
from .events import VERSION, BegunStep, Steps
from .journal import JOURNAL_NAME, RUNS, catch_up, job_folder, order_of, run_folder, steps_beside
from .run import Counters, Process, Run, is_ended, read_journal

KEPT_RUNS, _MOST_RUNS = 100, 120
MAX_BYTES = 32_000_000

_MAX_JOURNAL_BYTES = 512_000_000
"""More than `journal.Repeats` lets one process write."""
_MAX_TOTALS_BYTES = 64_000_000
_MAX_STEPS_BYTES = 1_000_000
_UNFINISHED_SECONDS = 7 * 86400
_TOTALS = f"{OURS}/totals"
_EXPIRY_LOCK = f"{OURS}/totals.lock"
_LOCK_SECONDS = 5.0
_TOTALS_SLACK = 160
_FIRST_LINE_BYTES = 4096
_OUR_START = b'{"event":"start","version":%d,' % VERSION


class _Counted(TypedDict):
    hits: int
    misses: int
    seconds_saved: float
    seconds_compiling: float


class _Totals(Versioned):
    counters: _Counted
    journals: list[str]


class _ListedRun(NamedTuple):
    order: int
    folder: str
    """Its folder or, for a part of a multi-process job, the job's."""
    journals: list[str]

    @property
    def folders(self) -> set[str]:
        return {self.folder, *(name.rpartition("/")[0] for name in self.journals)}


class ExpendableRun(NamedTuple):
    order: int
    size: int
    journals: list[str]


class Runs:
    """The runs in a folder. One that `remembers` parses the same journal only once, and keeps all that it has read."""

    def __init__(self, folder: FolderStore, *, remembers: bool = False) -> None:
        self._folder = folder
        self._parse = functools.cache(read_journal) if remembers else read_journal

    def _list(self, folder: str) -> _ListedRun:
        names = sorted(self._folder.names(folder))
        journals = [f"{folder}/{name}" for name in names if JOURNAL_NAME.fullmatch(name)]
        return _ListedRun(order_of(names), job_folder(names) or folder, journals)

    def _newest_first(self) -> list[_ListedRun]:
        """The runs' journals. The parts of a job count as one run."""
        parts: dict[str, list[_ListedRun]] = {}
        for part in map(self._list, self._folder.folders(RUNS)):
            parts.setdefault(part.folder, []).append(part)
        runs = (
            _ListedRun(max(part.order for part in each), folder, [name for part in each for name in part.journals])
            for folder, each in parts.items()
        )
        return sorted((run for run in runs if run.journals), reverse=True)

    def _journal(self, name: str, only_newer: bool = False) -> bytes:
        if only_newer:
            start = b"".join(self._folder.read(name, _FIRST_LINE_BYTES).partition(b"\n")[:2])
            return b"" if start.startswith(_OUR_START) else start
        if (file := self._folder.stat(name)) and file.size > _MAX_JOURNAL_BYTES:
            raise OversizeError(name)
        chunks = []
        for chunk in self._folder.stream(name):
            # A crash can leave a file that ends in any number of zeros.
            if len(chunk) == CHUNK_BYTES and b"\n" not in chunk:
                raise OversizeError(f"a line of {name}")
            chunks.append(chunk)
        return b"".join(chunks)

    def _steps(self, journal: str) -> Steps | None:
        with swallowing(OSError), contextlib.suppress(MissingError):
            return from_json(self._folder.read(steps_beside(journal), _MAX_STEPS_BYTES).partition(b"\n")[0], Steps)
        return None

    def open_steps(self, run_id: str) -> list[BegunStep]:
        """The steps that a run's processes are in, at little cost, since it reads no journal."""
        found = filter(None, map(self._steps, self._list(run_folder(run_id)).journals))
        return [step for each in found for step in each["steps"]]

    def add_death(self, process: Process, steps: Steps) -> None:
        """Put what a dead process was doing at the end of its journal, so that a cache's copy has it too."""
        ending = f"-{process.start['process']['pid']}.jsonl"
        names = (name for name in self._list(run_folder(process.start["run"])).journals if name.endswith(ending))
        if (name := max(names, default=None)) and self._journal(name).endswith(b"\n"):
            self._folder.append(name, to_json(steps) + b"\n")

    def _run(self, listed: _ListedRun, *, only_newer: bool = False) -> Run:
        run = Run(listed.folder.rpartition("/")[2], [], listed.order)
        for name in sorted(listed.journals, key=os.path.basename):
            try:
                if process := self._parse(self._journal(name, only_newer)):
                    is_open = not (process.end or process.steps) and self._folder.is_private
                    run.processes.append(replace(process, steps=self._steps(name)) if is_open else process)
            except MissingError:
                continue
            except NewerFormatError as error:
                run.newer = error
            except (FormatError, PermissionError) as error:
                log_swallowed(error)
                run.has_damaged_journal = True
        ids = [each.job["run"] for each in run.processes if each.job] or [each.start["run"] for each in run.processes]
        return replace(run, id=ids[0]) if ids else run

    def _runs(self, listed: Iterable[_ListedRun]) -> Iterator[Run]:
        return (run for run in map(self._run, listed) if run.processes or run.newer or run.is_damaged)

    def get(self, run_id: str) -> Run | None:
        """One run, without the other parts of its job, which may be a thousand."""
        return next(self._runs([self._list(run_folder(run_id))]), None)

    def whole(self, run_id: str) -> Run | None:
        folder = self._list(run_folder(run_id)).folder
        return next(self._runs(each for each in self._newest_first() if each.folder == folder), None)

    def every(self) -> Iterator[Run]:
        """All runs, the newest first, with those that cannot be read."""
        return self._runs(self._newest_first())

    def recent(self, *, other_than: str | None = None) -> Iterator[Run]:
        skipped = other_than and self._list(run_folder(other_than)).folder
        others = self._runs(each for each in self._newest_first() if each.folder != skipped)
        return (run for run in others if run.is_readable)

    def complete_copies(self, run_id: str, command: str, own: str) -> None:
        """Complete the caches' copies for those that were killed, or left by `os._exit`. `own` is the caller's id."""
        for name in (name for name in self._list(run_folder(run_id)).journals if not name.endswith(f"/{own}.jsonl")):
            with swallowing(OSError, JaxCacheError):
                journal = self._journal(name)
                process = None if is_ended(journal) else read_journal(journal)
                if process and command in process.commands:
                    copy = f"{run_folder(process.job['run'])}/{os.path.basename(name)}" if process.job else name
                    for place in {cache["directory"] for cache in process.caches}:
                        catch_up(FolderStore(place), copy, journal)

    def unnoted_usage(self, place: str | None = None) -> Iterator[UsageNote]:
        """What the processes with no end have used, in the cache at `place` if that is given. No note says."""
        names = (name for listed in self._newest_first() for name in listed.journals)
        return filter(None, (self._unnoted_usage(name, place) for name in names))

    def _unnoted_usage(self, name: str, place: str | None = None) -> UsageNote | None:
        with swallowing(OSError, JaxCacheError):
            process = None if is_ended(journal := self._journal(name)) else read_journal(journal)
            if process and (project := process.start.get("project")):
                start = process.start
                events = [event for event, cache, *_ in process.requests if place in (None, cache["directory"])]
                hashes = frozenset(short_hash(event.get("served") or event["key"]) for event in events)
                user = CacheUser(Project(*project), start.get("machine", ELSEWHERE), start.get("python"))
                return UsageNote(user, hashes) if hashes else None
        return None

    def was_refused(self, function: str, file: str) -> bool:
        """Whether direct mode refused that function the last time that it was given it."""
        mark = to_json({"event": "direct", "function": function})[:-1]
        for name in (name for listed in self._newest_first() for name in listed.journals):
            with swallowing(OSError, JaxCacheError):
                process = read_journal(journal) if mark in (journal := self._journal(name)) else None
                named = (each for each in (process.direct if process else ()) if each["function"] == function)
                if states := {each["state"] for each in named if (each["source"] or "").rpartition(":")[0] == file}:
                    return bool(states & {"refused", "stale"})
        return False

    def note_on_newer(self) -> str | None:
        """What to tell the user if a later jaxcache has left something here that is passed by."""
        try:
            self._expired()
        except NewerFormatError as error:
            return str(error)
        newer = [run.newer for listed in self._newest_first() if (run := self._run(listed, only_newer=True)).newer]
        return f"{count(len(newer), 'run')} of a newer jaxcache passed by. {newer[0]}" if newer else None

    def keys_in_use(self, run_id: str, own: Runs) -> tuple[set[str], set[str]]:
        """The keys of this run, and of the last other one that asked for any. The user's `own` journals never lag."""
        ours = own.get(run_id) or Run(run_id, [])
        copy = self.get(ours.id) or ours
        others = (run.keys for run in self.recent(other_than=ours.id))
        return ours.keys | copy.keys, next(filter(None, others), set())

    def _expired(self) -> tuple[Counters, set[str]]:
        """The totals of the journals that are gone, and the names of the last to be added to them."""
        try:
            data = self._folder.read_within(_TOTALS, _MAX_TOTALS_BYTES)
        except (MissingError, OversizeError):
            data = b""
        if (stated := from_json(data, Versioned)) and stated["version"] > VERSION:
            raise NewerFormatError(self._folder.path(_TOTALS), stated["version"], VERSION)
        if (totals := from_json(data, _Totals)) is None:
            return Counters(), set()
        kept = totals["counters"]
        counters = Counters(kept["hits"], kept["misses"], kept["seconds_saved"], kept["seconds_compiling"])
        return counters, set(totals["journals"])

    def totals(self) -> Counters | None:
        """The counters of all runs. None if the hooks have never reported here, or a later jaxcache keeps them."""
        try:
            counters, counted = self._expired()
        except NewerFormatError:
            return None
        runs = self._newest_first()
        for listed in runs:
            uncounted = [name for name in listed.journals if name not in counted]
            counters.add(self._run(listed._replace(journals=uncounted)).requests)
        return counters if runs or counted else None

    def _must_stay(self, listed: _ListedRun) -> bool:
        """Whether it may still be going, or is a later jaxcache's. One on another machine gets some days."""
        run = self._run(listed)
        if not run.is_readable:
            return run.newer is not None
        is_recent = time.time() - run.processes[-1].start["time"] < _UNFINISHED_SECONDS
        return run.state == "live" or (run.state == "unfinished" and is_recent)

    def is_expiry_due(self, run_id: str) -> bool:
        """Whether enough has been added, with that run. Expiring looks at every journal, and a short program waits."""
        size = sum(item.size for item in self._folder.items(run_folder(run_id)))
        return size > MAX_BYTES // _MOST_RUNS or len(self._folder.folders(RUNS)) > _MOST_RUNS

    def expire(self) -> None:
        expiring, total = [], 0
        for index, listed in enumerate(self._newest_first()):
            surplus = []
            for position, name in enumerate(sorted(listed.journals, key=os.path.basename, reverse=True)):
                size = item.size if (item := self._folder.stat(name)) else 0
                total += size if size <= MAX_BYTES else 0  # Such a one goes alone, and takes no older run with it.
                if index >= KEPT_RUNS or (max(total, size) > MAX_BYTES and (index or position)):
                    surplus.append(name)
            if surplus and not self._must_stay(listed):
                expiring += surplus
        self.roll_up(expiring, timeout=0)

    def size(self) -> int:
        totals = self._folder.stat(_TOTALS)
        return self._folder.bytes_under(RUNS) + (totals.size if totals else 0)

    def expendable(self) -> Iterator[ExpendableRun]:
        """All but the last run, and those that must stay."""
        for listed in self._newest_first()[1:]:
            if not self._must_stay(listed):
                files = [file for name in listed.journals if (file := self._folder.stat(name))]
                # The totals name each journal that is rolled up.
                freed = sum(file.size for file in files) - sum(len(name) + _TOTALS_SLACK for name in listed.journals)
                yield ExpendableRun(listed.order, freed, listed.journals)

    def folders_in_use(self) -> set[str]:
        return {folder for listed in self._newest_first() if self._must_stay(listed) for folder in listed.folders}

    def only_of(self, place: str) -> list[tuple[Run, set[str]]]:
        """The runs that used this cache and no other, each with its folders."""
        runs = ((self._run(listed), listed.folders) for listed in self._newest_first())
        return [each for each in runs if {c["directory"] for p in each[0].processes for c in p.caches} == {place}]

    def roll_up(self, journals: list[str], timeout: float = _LOCK_SECONDS) -> None:
        if journals:
            with locked(self._folder, _EXPIRY_LOCK, timeout) as lock:
                if lock is not None:
                    self._roll_up(journals)

    def _roll_up(self, names: list[str]) -> None:
        """Add journals to the totals, and delete them. The totals name them first, so none is counted twice."""
        counters, counted = self._expired()
        done = [name for name in counted if name.startswith(RUNS) and ".." not in name and self._folder.stat(name)]
        for name in (name for name in names if name not in counted):
            counters.add(self._run(_ListedRun(0, "", [name])).requests)
            if not self._folder.is_private and (usage := self._unnoted_usage(name)):
                with swallowing(OSError):
                    UsageNotes(self._folder).note_use(usage.user, usage.hashes)
            done.append(name)
        if done:
            self._folder.write(_TOTALS, to_json({"version": VERSION, "counters": asdict(counters), "journals": done}))
        for name in done:
            self._folder.delete(name)
            folder = name.rpartition("/")[0]
            if not self._list(folder).journals:
                for marker in self._folder.names(folder):
                    if marker.endswith(".marker"):
                        self._folder.delete(f"{folder}/{marker}")
                self._folder.remove_if_empty(folder)


def unnoted_usage(cache: FolderStore) -> list[UsageNote]:
    """What live and killed processes have used. The user's own journals count too, since a cache's copies lag."""
    with swallowing(OSError):
        return [*Runs(cache).unnoted_usage(), *Runs(user_store()).unnoted_usage(cache.place)]
    return []
