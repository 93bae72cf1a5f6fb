"""Usage notes: which entries a checkout has compiled or hit, and with which interpreter.

A note is named for its contents and never changes, so writers need no lock. A reader takes the union of all.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypedDict

from ...debug import swallowing
from ...encoding import digest, to_json
from ...errors import FormatError, RefusedError, UnsupportedError
from ...formats.entry import decompress_stream
from ...keys.names import ENTRY_SUFFIX, is_key
from ...keys.rekey import Destination
from ...projects import Project
from ...schema import from_json
from ..backends.base import OURS, Store
from ..backends.folder import FolderStore
from .base import SidecarStore

VERSION = 1
MAX_FOR_A_USER, MAX_USERS = 8, 256
ELSEWHERE = "elsewhere"
"""The machine of a use that came through a remote or a bundle, or whose own was forgotten."""

_NAME = re.compile(rf"([0-9a-f]{{16}})\.([0-9a-f]{{16}})\.v{VERSION}")
_MAX_PLAIN_BYTES = 64 << 20
_MOST_LISTINGS = 5


def short_hash(key: str) -> str:
    """What a note holds of a key."""
    return key[-64:-48]


class CacheUser(NamedTuple):
    """A checkout, as one user runs it on one machine with one interpreter."""

    project: Project | None
    machine: str | None
    """None if the note was imported: the entries are this project's, but it did not use them in this cache."""
    python: str | None = None
    packages: str | None = None
    """The folder that jaxlib was imported from."""

    @property
    def id(self) -> str:
        return digest(to_json(self))[:16]


class UsageNote(NamedTuple):
    user: CacheUser
    hashes: frozenset[str]

    @property
    def name(self) -> UsageNoteName:
        return UsageNoteName(self.user.id, digest(" ".join(sorted(self.hashes)).encode(errors="replace"))[:16])


class UsageNoteName(NamedTuple):
    user: str
    contents: str

    @property
    def time_ns(self) -> int:
        return 0

    def __str__(self) -> str:
        return f"{self.user}.{self.contents}.v{VERSION}"


class _StoredUsage(TypedDict):
    project: tuple[str | None, str] | None
    machine: str | None
    python: str | None
    packages: str | None
    hashes: str


def merged(notes: Iterable[UsageNote]) -> dict[CacheUser, set[str]]:
    users: dict[CacheUser, set[str]] = {}
    for user, hashes in notes:
        users.setdefault(user, set()).update(hashes)
    return users


def _by_name(users: Mapping[CacheUser, Collection[str]]) -> dict[UsageNoteName, UsageNote]:
    notes = (UsageNote(user, frozenset(hashes)) for user, hashes in users.items())
    return {note.name: note for note in notes}


def _from_afar(note: UsageNote, machine: str | None = ELSEWHERE) -> UsageNote:
    return note._replace(user=CacheUser(note.user.project, machine))


def _bounded(users: dict[CacheUser, set[str]]) -> dict[CacheUser, set[str]]:
    """Fewer users, if there are too many. The oldest, which come last, lose their machines and then their projects.

    Their entries stay noted, so that none passes for another project's alone.
    """
    if len(users) < MAX_USERS:
        return users
    notes = [UsageNote(user, frozenset(hashes)) for user, hashes in users.items()]
    latest, oldest = notes[: MAX_USERS // 2], notes[MAX_USERS // 2 :]
    checkouts = {note.user.project.id: note.user.project for note in reversed(oldest) if note.user.project}
    remembered = list(dict.fromkeys(note.user.project.id for note in oldest if note.user.project))[: MAX_USERS // 4]

    def forgetting(note: UsageNote) -> UsageNote:
        project = note.user.project
        is_kept = project is not None and project.id in remembered
        return note._replace(user=CacheUser(checkouts[project.id] if project and is_kept else None, ELSEWHERE))

    return merged([*latest, *map(forgetting, oldest)])


class UsageNotes(SidecarStore[UsageNoteName, UsageNote]):
    """The usage notes in a store."""

    kind = "usage_notes"
    folder = f"{OURS}/projects"
    max_file_bytes = _MAX_PLAIN_BYTES
    max_bundle_bytes = 16 << 20
    holds_keys = True

    @staticmethod
    def parse_name(text: str) -> UsageNoteName | None:
        return UsageNoteName(match[1], match[2]) if (match := _NAME.fullmatch(text)) else None

    @staticmethod
    def decode(name: UsageNoteName, data: bytes) -> UsageNote | None:
        with swallowing(FormatError, UnsupportedError):
            if stored := from_json(b"".join(decompress_stream([data], _MAX_PLAIN_BYTES)), _StoredUsage):
                project = stored["project"] and Project(*stored["project"])
                user = CacheUser(project, stored["machine"], stored["python"], stored["packages"])
                return UsageNote(user, frozenset(stored["hashes"].split()))
        return None

    @staticmethod
    def encode(value: UsageNote) -> bytes:
        return zlib.compress(to_json({**value.user._asdict(), "hashes": " ".join(sorted(value.hashes))}), 1)

    def __init__(self, store: Store, entries: Store | None = None) -> None:
        """`entries` is where the entries are, if the notes are in the user's own folder."""
        super().__init__(store)
        self._entries = entries or store

    def note_use(self, user: CacheUser, hashes: Iterable[str]) -> UsageNoteName | None:
        """Add a note of the hashes that this user's earlier ones lack, if there are any, and return its name."""
        new, own = set(hashes), user.id
        for earlier in filter(None, map(self.read, (name for name in self.every_name() if name.user == own))):
            new -= earlier.hashes
        if not new:
            return None
        self.trim()  # First, so that the new note is still there to be uploaded.
        note = UsageNote(user, frozenset(new))
        self._store.write(f"{self.folder}/{(name := note.name)}", self.encode(note))  # Over a damaged one, perhaps.
        return name

    def read_each(self, names: list[UsageNoteName]) -> dict[UsageNoteName, UsageNote]:
        if not isinstance(self._store, FolderStore):
            return super().read_each(names)
        # The hooks read them at exit, when no thread can start.
        return {name: note for name in names if (note := self.read(name))}

    def read_all(self) -> list[UsageNote]:
        """Every note, even if another process is merging them: it adds the new one before it removes the old."""
        notes: dict[UsageNoteName, UsageNote | None] = {}
        for _ in range(_MOST_LISTINGS):
            unread = [name for name in self.every_name() if name not in notes]
            notes |= dict.fromkeys(unread) | self.read_each(unread)
            if all(map(notes.get, unread)):
                break
        return list(filter(None, notes.values()))

    def upload(self, name: UsageNoteName, value: UsageNote) -> None:
        """Add it with no machine, so that a thousand CI jobs with the same entries leave one note."""
        note = _from_afar(value)
        self.add(note.name, note)

    def trim(self) -> None:
        users = Counter(name.user for name in self.every_name())
        if len(users) >= MAX_USERS or max(users.values(), default=0) >= MAX_FOR_A_USER:
            self._merge()

    def remove_useless(self, keys: Collection[str]) -> None:
        self._merge()

    def _merge(self) -> None:
        """Give each user one note, less the entries that are gone."""
        files = sorted(self._store.items(self.folder), key=lambda file: -file.modified_ns)
        notes = self.read_each(self.parse_names(file.name for file in files))
        # Listed after the notes, so that an entry which one names and is still there is seen.
        there = {short_hash(name.removesuffix(ENTRY_SUFFIX)) for name in self._entries.names()}
        kept = _by_name({user: hashes & there for user, hashes in _bounded(merged(notes.values())).items()})
        with swallowing(OSError, RefusedError):  # Pruning has to work on a full disk.
            for name in reversed([name for name in kept if name not in notes]):
                self._store.write(f"{self.folder}/{name}", self.encode(kept[name]))
            self.remove(notes.keys() - kept.keys())

    def to_fetch(self, prefix: str, home: str) -> list[UsageNoteName]:
        return []

    def to_export(self, keys: Collection[str]) -> dict[UsageNoteName, UsageNote]:
        wanted, users = set(map(short_hash, keys)), merged(map(_from_afar, self.read_all()))
        return _by_name({user: shared for user, hashes in users.items() if (shared := hashes & wanted)})

    def add_imported(
        self, files: Mapping[UsageNoteName, UsageNote], new_keys: Mapping[str, str], destination: Destination
    ) -> None:
        here = {short_hash(old): new for old, new in new_keys.items() if is_key(old)}
        for user, hashes in (_from_afar(note, None) for note in files.values()):
            self.note_use(user, (short_hash(here[each]) for each in hashes if each in here))
