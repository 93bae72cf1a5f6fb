"""Finds a key's nearest relative: the earlier key of the same function that differs least."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ..encoding import Json
from ..keys.names import entry_key, function_of, module_of
from ..keys.record import Record
from ..settings import is_url
from ..store.backends.base import RECORDS
from ..store.backends.folder import FolderStore
from ..store.history import MAX_NOTES_PER_FUNCTION, History, Removed, Sighting
from ..store.local import LocalEntryStore
from ..store.user.folder import CompanionStore
from ..units import SECOND_NS
from .changes import Change
from .compare import compare
from .identity import same_function

_SHORTLIST = 6
_LATEST = 3
_NAMESAKES_TRIED = 200
# A recompile storm makes thousands of keys of one function. Each is compared with a bounded number of those before it.
_OWN_RUN_SEARCHED = 512
_OWN_RUN_CANDIDATES = 32


class Relative(NamedTuple):
    header: Json
    changes: list[Change]
    time: float

    @property
    def key(self) -> str:
        return str(self.header["key"])

    @property
    def causes(self) -> list[Change]:
        return [change for change in self.changes if not change.side_effect]

    @property
    def weight(self) -> float:
        return sum(cause.weight for cause in self.causes)

    @property
    def reasons(self) -> set[str]:
        return {cause.reason for cause in self.causes}


def _rough_distance(now: Json, earlier: Json) -> int:
    """From the headers alone, to decide which few are worth comparing in full."""
    differing = {name for name, digest in now["digests"].items() if earlier["digests"].get(name) != digest}
    if "jaxlib_version" in differing:
        return 1 + int(now["signature"] != earlier["signature"])
    is_other_options = "compile_options" in differing and not differing & {"xla_flags", "computation"}
    # The backend's version follows from the devices, and the hooks see past the codec.
    return len(differing - {"compile_options", "backend_version", "compression"}) + is_other_options


class _Namesakes(NamedTuple):
    earlier: list[Sighting]
    """Those that the run did not compile."""
    own: list[Sighting]
    """Those that it did, in order."""
    first_lost: float
    """When it first compiled one of which nothing is on record now."""


def _first_seen(sighting: Sighting) -> float:
    return float(sighting.header["seen"]["first"])


class Evidence:
    """What is known of one cache: its own history, and this user's from when it could not be written."""

    def __init__(self, place: str, user_place: str | None = None, misses: Sequence[Json] = ()) -> None:
        """`misses` are those of the run that is being explained."""
        self._missed: dict[str, dict[str, float]] = {}
        for miss in reversed(misses):
            self._missed.setdefault(function_of(module_of(miss["key"])), {})[miss["key"]] = miss["time"]
        self._cache = None if is_url(place) else LocalEntryStore(place)
        self._histories = [History(CompanionStore(place, user_place))]
        if self._cache and not self._cache.newer_format:
            self._histories.append(History(FolderStore(place)))
        self._namesakes: dict[str, _Namesakes] = {}
        self._notes: dict[str, Record | None] = {}
        self._unrecorded: dict[str, list[int]] = {}

    def note(self, key: str) -> Record | None:
        if key not in self._notes:
            if len(self._notes) > 256:
                self._notes.clear()
            notes = filter(None, (history.note(key) for history in self._histories))
            note = max(notes, key=lambda note: note.header["seen"]["time"], default=None)
            self._notes[key] = note or (self._cache.usable_record(key) if self._cache else None)
        return self._notes[key]

    def removal(self, key: str, before: float) -> Removed | None:
        return self._histories[-1].removal(key, before)

    def has_entry(self, key: str) -> bool:
        return self._cache is not None and self._cache.has(key)

    @cached_property
    def _names_by_function(self) -> dict[str, list[str]]:
        functions: dict[str, list[str]] = {}
        for module, names in self._cache.names_by_module().items() if self._cache else ():
            functions.setdefault(function_of(module), []).extend(names)
        return functions

    def has_unknown_namesakes(self, key: str, before: float) -> bool:
        """Whether the cache held entries of this name that nothing describes."""
        function = function_of(module_of(key))
        if self._cache is None:
            return False
        if function not in self._unrecorded:
            namesakes = self._sightings(key)
            known = {sighting.header["key"] for sighting in (*namesakes.earlier, *namesakes.own)}
            keys = filter(None, map(entry_key, self._names_by_function.get(function, ())))
            others = islice((other for other in keys if other not in known), _NAMESAKES_TRIED)
            found = (self._cache.find(other) for other in others if not self._cache.store.stat(f"{RECORDS}/{other}"))
            self._unrecorded[function] = [entry.modified_ns for entry in found if entry]
        return any(written_ns < before * SECOND_NS for written_ns in self._unrecorded[function])

    def has_lost_namesakes(self, key: str, before: float) -> bool:
        return self._sightings(key).first_lost < before

    def _sightings(self, key: str) -> _Namesakes:
        function = function_of(module_of(key))
        if function not in self._namesakes:
            missed = self._missed.get(function, {})
            noted = [found for history in self._histories for found in history.namesakes(key)]
            own = [found for found in noted if found.header["key"] in missed]
            lost = []
            # The history keeps only so many notes of one name, but an entry's record says the same.
            for other in missed.keys() - {found.header["key"] for found in own}:
                if header := self._cache and self._cache.record_header(other):
                    own.append(Sighting(header, int(missed[other] * SECOND_NS)))
                elif len(missed) > MAX_NOTES_PER_FUNCTION:
                    lost.append(missed[other])
            earlier = [found for found in noted if found.header["key"] not in missed]
            self._namesakes[function] = _Namesakes(earlier, sorted(own, key=_first_seen), min(lost, default=math.inf))
        return self._namesakes[function]

    def _candidates(self, record: Record, before: float, seen: Json) -> list[tuple[Json, float]]:
        earlier, own, _ = self._sightings(record.key)
        end = bisect_left(own, before, key=_first_seen)
        latest_own = self._eligible(reversed(own[max(end - _OWN_RUN_SEARCHED, 0) : end]), record, before, seen)
        return [*self._eligible(earlier, record, before, seen), *islice(latest_own, _OWN_RUN_CANDIDATES)]

    @staticmethod
    def _eligible(
        sightings: Iterable[Sighting], record: Record, before: float, seen: Json
    ) -> Iterable[tuple[Json, float]]:
        is_one_of_many = (record.header["function"] or {}).get("one_of_many")
        for header, last_seen_ns in sightings:
            earlier = header["seen"]
            is_other_rank = earlier["run"] == seen["run"] and earlier["rank"] != seen["rank"]
            is_eligible = header["key"] != record.key and earlier["first"] < before and not is_other_rank
            # Initializing a model runs one operation on many shapes from one line. None is a change of another.
            is_sibling = is_one_of_many and earlier["run"] == record.header["seen"]["run"]
            if is_eligible and not is_sibling and same_function(record.header, record.facts["siblings"], header):
                yield (
                    header,
                    next(t for t in (last_seen_ns / SECOND_NS, earlier["time"], earlier["first"]) if t < before),
                )

    def _compare(self, record: Record, header: Json, time: float) -> Relative | None:
        changes = (note := self.note(header["key"])) and compare(note, record)
        return Relative(header, changes, time) if changes else None

    def nearest(self, record: Record, before: float, seen: Json) -> Relative | None:
        """Among keys first seen before `before`. `seen` gives the run and the rank that are asking."""
        latest_first = sorted(self._candidates(record, before, seen), key=lambda candidate: -candidate[1])
        if latest_first and all(header["seen"]["run"] == seen["run"] for header, _ in latest_first):
            # No relative differs in less than one thing, and the latest wins among equals.
            latest = self._compare(record, *latest_first[0])
            if latest and latest.weight <= 1:
                return latest
        closest = sorted(latest_first, key=lambda candidate: _rough_distance(record.header, candidate[0]))
        twins = [pair for pair in closest if pair[0]["signature"] == record.header["signature"]]
        shortlist = {
            pair[0]["key"]: pair for pair in (*closest[:_SHORTLIST], *twins[:_LATEST], *latest_first[:_LATEST])
        }
        relatives = list(filter(None, (self._compare(record, *pair) for pair in shortlist.values())))
        # After an upgrade or an edit, a function's second shape misses for that reason, not because of its first.
        from_before = [relative for relative in relatives if relative.header["seen"]["run"] != seen["run"]]
        if (record.header["function"] or {}).get("kind") == "library":
            # Differentiating one call outside `jit` compiles several programs under its name. None is an edit.
            relatives = [
                relative for relative in relatives if relative in from_before or "program" not in relative.reasons
            ]
        if same_call := [relative for relative in from_before if "signature" not in relative.reasons]:
            explained = {reason for relative in same_call for reason in relative.reasons}
            relatives = [relative for relative in relatives if relative in from_before or relative.reasons <= explained]
        return min(relatives, key=lambda r: (r.weight, -r.time), default=None)
