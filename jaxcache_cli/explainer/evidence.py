"""What a cache and its history know of the keys that came before."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ..debug import swallowing
from ..errors import FormatError
from ..keys.names import entry_key, function_of, module_of
from ..keys.record import Record
from ..runs.events import HitEvent, MissEvent
from ..store.backends.base import RECORDS
from ..store.backends.folder import FolderStore
from ..store.history import MAX_NOTES_PER_FUNCTION, History, HistoryEntry, Removed
from ..store.opening import local_entries
from ..store.user import PerCacheStore
from ..units import SECOND_NS
from .pairing import Inputs, Votes, inputs_of
from .programs.stablehlo import RecordedProgram

_NAMESAKES_TRIED = 200


class Namesakes(NamedTuple):
    """The known keys of one function's name."""

    earlier: list[HistoryEntry]
    """Those that the run did not compile."""
    own: list[HistoryEntry]
    """Those that it did, in order."""
    first_lost: float
    """When it first compiled one of which nothing is known now."""


def first_seen(each: HistoryEntry) -> float:
    return each.header["seen"]["first"]


def _has_facts(note: Record) -> bool:
    # One note that cannot be read must not cost the reasons for every other miss.
    with swallowing(FormatError):
        return bool(note.facts)
    return False


class Evidence:
    """What is known of one cache: its own history, and this user's from when it could not be written.

    `requests` are those of the run that is being explained.
    """

    def __init__(
        self, place: str, user_place: str | None = None, requests: Sequence[HitEvent | MissEvent] = ()
    ) -> None:
        self.asked = {key for each in requests for key in (each["key"], each.get("served")) if key}
        self._missed: dict[str, dict[str, float]] = {}
        for miss in (each for each in reversed(requests) if each["event"] == "miss"):
            self._missed.setdefault(function_of(module_of(miss["key"])), {})[miss["key"]] = miss["time"]
        self._cache = local_entries(place)
        self._histories = [History(PerCacheStore(place, user_place))]
        if self._cache and not self._cache.newer_format:
            self._histories.append(History(FolderStore(place)))
        self._namesakes: dict[str, Namesakes] = {}
        self._notes: dict[str, Record | None] = {}
        self._types: dict[str, list[str]] = {}
        self._inputs: dict[str, Inputs] = {}
        self._votes: dict[object, Votes] = {}
        self._learned: set[str] = set()
        self._unrecorded: dict[str, list[int]] = {}

    def note(self, key: str) -> Record | None:
        if key not in self._notes:
            if len(self._notes) > 256:
                self._notes.clear()
            notes = filter(None, (history.note(key) for history in self._histories))
            note = max(notes, key=lambda note: note.header["seen"]["time"], default=None)
            note = note or (self._cache.usable_record(key) if self._cache else None)
            self._notes[key] = note if note and _has_facts(note) else None
        return self._notes[key]

    def types(self, key: str) -> list[str]:
        if key not in self._types:
            self._types[key] = RecordedProgram(note).types if (note := self.note(key)) else []
        return self._types[key]

    def inputs(self, key: str) -> Inputs:
        if key not in self._inputs:
            self._inputs[key] = inputs_of(note) if (note := self.note(key)) else frozenset()
        return self._inputs[key]

    def votes(self, missed: Sequence[str], earlier: Sequence[str]) -> Votes:
        if (name := (tuple(missed), frozenset(earlier))) not in self._votes:
            self._votes[name] = Votes(*([*map(self.inputs, keys)] for keys in (missed, earlier)))
        return self._votes[name]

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

    def _keys_without_notes(self, key: str) -> Iterator[str]:
        namesakes = self.namesakes(key)
        known = {each.header["key"] for each in (*namesakes.earlier, *namesakes.own)}
        keys = filter(None, map(entry_key, self._names_by_function.get(function_of(module_of(key)), ())))
        return islice((other for other in keys if other not in known), _NAMESAKES_TRIED)

    def learn_from_records(self, key: str) -> bool:
        """Add the namesakes whose notes have been pruned, and return whether there were any. It lists the cache."""
        function = function_of(module_of(key))
        if self._cache is None or function in self._learned:
            return False
        self._learned.add(function)
        headers = filter(None, map(self._cache.record_header, self._keys_without_notes(key)))
        found = [HistoryEntry(header, int(header["seen"]["time"] * SECOND_NS)) for header in headers]
        self.namesakes(key).earlier.extend(found)
        return bool(found)

    def has_unknown_namesakes(self, key: str, before: float) -> bool:
        """Whether the cache held entries of this name that nothing describes."""
        function = function_of(module_of(key))
        if self._cache is None:
            return False
        if function not in self._unrecorded:
            others = self._keys_without_notes(key)
            found = (self._cache.find(other) for other in others if not self._cache.store.stat(f"{RECORDS}/{other}"))
            self._unrecorded[function] = [entry.modified_ns for entry in found if entry]
        return any(written_ns < before * SECOND_NS for written_ns in self._unrecorded[function])

    def has_lost_namesakes(self, key: str, before: float) -> bool:
        return self.namesakes(key).first_lost < before

    def namesakes(self, key: str) -> Namesakes:
        function = function_of(module_of(key))
        if function not in self._namesakes:
            missed = self._missed.get(function, {})
            noted = [found for history in self._histories for found in history.namesakes(key)]
            own = [found for found in noted if found.header["key"] in missed]
            lost = []
            # The history keeps only so many notes of one name, but an entry's record says the same.
            for other in missed.keys() - {found.header["key"] for found in own}:
                if header := self._cache and self._cache.record_header(other):
                    own.append(HistoryEntry(header, int(missed[other] * SECOND_NS)))
                elif len(missed) > MAX_NOTES_PER_FUNCTION:
                    lost.append(missed[other])
            earlier = [found for found in noted if found.header["key"] not in missed]
            self._namesakes[function] = Namesakes(earlier, sorted(own, key=first_seen), min(lost, default=math.inf))
        return self._namesakes[function]
