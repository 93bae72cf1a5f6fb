"""Reads what many entries' records say, through the index."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..explainer.function_identity import display_name, display_source
from ..hooks.jax.jax_patterns import CONTROL_FLOW, is_library
from ..keys.fields import Header
from ..keys.variants import kinship_of
from ..projects import Project
from ..store.entries import EntryStore
from ..store.index import RecordFacts, RecordOrigin, load_record_index, save_record_index
from ..store.listing import Entry
from ..store.parallel import Progress, each, no_progress
from ..store.reclaimable import read_version

_INDEXED_FROM = 500
"""For fewer, opening each is quicker than listing every record."""


def _origin_of(header: Header) -> RecordOrigin:
    function, project = header["function"], header["seen"].get("project")
    name = display_name(header, header["key"])
    file = function and (function["caller"] or [function["file"]])[0]
    is_users = function and file and function["kind"] != "cell" and not function.get("cell") and not is_library(file)
    is_jaxs = function is not None and function["kind"] == "library" and function["package"] == "jax"
    return RecordOrigin(
        jaxlib=header["jaxlib"],
        platform=header["platform"],
        function=name,
        source=display_source(header),
        is_jaxs_own=is_jaxs and name not in CONTROL_FLOW,
        project=Project(*project) if project else None,
        users_file=file if is_users and file and file.startswith("/") else None,
    )


def _read(cache: EntryStore, wanted: Sequence[tuple[str, int]]) -> list[RecordFacts | None]:
    origins: dict[RecordOrigin, RecordOrigin] = {}

    def read(key: str, stamp: int) -> RecordFacts | None:
        if not (header := cache.record_header(key)) or header["key"] != key:
            return None
        origin = origins.setdefault(origin := _origin_of(header), origin)
        return RecordFacts(origin, stamp, header["seconds"], kinship_of(header))

    return [read(key, stamp) for key, stamp in wanted]


class Records:
    """The records of one cache, each read at most once. `everything` lists the cache's entries."""

    def __init__(
        self, cache: EntryStore, everything: Callable[[], Sequence[Entry]], progress: Progress = no_progress
    ) -> None:
        self._cache, self._everything, self._progress = cache, everything, progress
        self._known: dict[str, RecordFacts] = {}
        self._stamps: dict[str, int] | None = None
        """By key, for the entries that have a record. None until the index is loaded."""

    @property
    def is_indexed(self) -> bool:
        return self._stamps is not None

    def _load_index(self) -> None:
        entries = self._everything()
        if entries and entries[0].record_stamp is None:
            self._cache.match_records(entries, self._cache.listing().records)
        self._stamps = stamps = {entry.key: entry.record_stamp for entry in entries if entry.record_stamp}
        # What was read before has no stamp, and is read again.
        self._known = load_record_index(self._cache.place, stamps)

    def of(self, entries: Sequence[Entry]) -> Mapping[str, RecordFacts]:
        """The facts of each entry that has a record, by key."""
        if self._stamps is None and len(entries) >= _INDEXED_FROM:
            self._load_index()
        is_whole = self._stamps is not None and len(self._known) == len(self._stamps)
        unknown = [] if is_whole else [entry.key for entry in entries if entry.key not in self._known]
        stamps = dict.fromkeys(unknown, 0) if self._stamps is None else self._stamps
        wanted = [(key, stamps[key]) for key in unknown if key in stamps]
        found = self._cache.spread(partial(_read, self._cache), wanted, self._progress) if wanted else []
        if learned := {key: facts for (key, _), facts in zip(wanted, found, strict=True) if facts}:
            self._known |= learned
            self._save()
        if self.is_indexed and len(entries) == len(self._everything()):
            return self._known
        return {entry.key: facts for entry in entries if (facts := self._known.get(entry.key))}

    def code_versions(self, keys: list[str]) -> dict[str, bytes]:
        """The encoded `CodeVersion` of each, once `of` has given its facts."""
        unread = [key for key in keys if self._known[key].code_version is None]
        found = self._cache.spread(each(partial(read_version, self._cache)), unread, self._progress)
        for key, version in zip(unread, found, strict=True):
            self._known[key].code_version = version
        if any(found):
            self._save()
        return {key: version for key in keys if (version := self._known[key].code_version)}

    def _save(self) -> None:
        if self.is_indexed:
            save_record_index(self._cache.place, self._known)
