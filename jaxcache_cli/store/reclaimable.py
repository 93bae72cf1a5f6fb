"""Finds the entries that are very unlikely to hit again. Where anything is unknown, an entry is not among them."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, get_args

from ..clock import time
from ..debug import swallowing
from ..errors import FormatError, UnsupportedError
from ..keys.names import function_of
from ..keys.variants import CodeVersion, Kinship, code_version_of, kinship_of
from ..projects import Project
from ..units import SECOND_NS, version_tuple
from .entries import EntryStore
from .listing import Entry
from .sidecars.usage_notes import CacheUser, UsageNote
from .usage import Usage

Reclaimable = Literal["edited", "upgraded", "duplicate", "project-gone"]
RECLAIMABLE: tuple[Reclaimable, ...] = get_args(Reclaimable)
GONE_AFTER_SECONDS = 7 * 86400

_LATEST_TRIED = 256
_READ_FOR_THE_CAP = 2000


class Recorded(Protocol):
    """What has to be known of an entry's record."""

    @property
    def jaxlib(self) -> str: ...
    @property
    def kinship(self) -> Kinship: ...


class _Installed(NamedTuple):
    jaxlib: tuple[int, ...]
    since_ns: int


def is_gone(folder: str) -> bool:
    """Whether it was removed. If its parent is missing too, a disk may only be unmounted."""
    try:
        os.lstat(folder)
    except FileNotFoundError:
        return os.path.isdir(os.path.dirname(folder))
    except (OSError, ValueError):
        pass
    return False


def _jaxlib_in(packages: str) -> _Installed | None:
    with swallowing(OSError, ValueError):
        [found] = glob.glob(os.path.join(glob.escape(packages), "jaxlib-*.dist-info"))
        return _Installed(version_tuple(os.path.basename(found)), os.stat(found).st_mtime_ns)
    return None


def _groups(entries: Iterable[Entry], name_of: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """The sets of two or more that have the same name. None is no name."""
    first: dict[Hashable, Entry] = {}
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        if (name := name_of(entry)) is not None and (other := first.setdefault(name, entry)) is not entry:
            groups.setdefault(name, [other]).append(entry)
    return list(groups.values())


class ReclaimableSearch:
    """Judges those of a cache's entries that are in `recorded`, which has all of a function's or none."""

    def __init__(
        self,
        entries: Sequence[Entry],
        usage: Usage,
        recorded: Mapping[str, Recorded],
        compiler_of: Callable[[str], Project | None],
        read_versions: Callable[[list[str]], Mapping[str, bytes]],
    ) -> None:
        self._everything, self._usage, self._recorded = entries, usage, recorded
        self._entries = [entry for entry in entries if entry.key in recorded]
        self._compiler_of, self._read_versions = compiler_of, read_versions
        self._is_gone = functools.cache(is_gone)
        self._sure_users = functools.cache(self._users_if_ours)
        self._installed = functools.cache(self._installed_for)

    def find(self) -> dict[str, Reclaimable]:
        families = _groups(self._entries, self._family)
        twins = _groups(self._entries, lambda entry: self._recorded[entry.key].kinship.twins)
        families, twins = ([group for group in each if any(map(self._users, group))] for each in (families, twins))
        versions = self._read_versions(list({entry.key for group in (*families, *twins) for entry in group}))
        found: dict[Reclaimable, Iterable[Entry]] = {
            "edited": (entry for family in families for entry in self._edited(family, versions)),
            "upgraded": self._upgraded(),
            "duplicate": (entry for group in twins for entry in self._duplicates(group, versions)),
            "project-gone": filter(self._is_abandoned, self._entries),
        }
        return {entry.key: kind for kind in reversed(RECLAIMABLE) for entry in found[kind]}

    def _users_if_ours(self, users: tuple[CacheUser, ...], compiler: Project | None) -> tuple[CacheUser, ...]:
        here = tuple(user for user in users if user.machine is not None)
        if not all(user.machine == self._usage.machine and user.project for user in here):
            return ()
        owners = {user.project and user.project.id for user in users} | ({compiler.id} if compiler else set())
        if owners != {user.project and user.project.id for user in here}:
            return ()
        # A checkout that has been removed asks for nothing, whatever was edited since.
        return tuple(user for user in here if user.project and not self._is_gone(user.project.path)) or here

    def _users(self, entry: Entry) -> tuple[CacheUser, ...]:
        """Those who must all be done with it. There are none if it may not go, or if some cannot be judged here."""
        if entry.pinned is not False:
            return ()
        return self._sure_users(self._usage.users_of(entry.key), self._compiler_of(entry.key))

    def _is_used_by(self, entry: Entry, user: CacheUser) -> bool:
        return any(
            each.project == user.project and each.machine == user.machine for each in self._usage.users_of(entry.key)
        )

    # edited

    def _family(self, entry: Entry) -> Hashable:
        kinship, checkout = self._recorded[entry.key].kinship, self._compiler_of(entry.key)
        return kinship.file and (kinship.family, kinship.file.removeprefix(f"{checkout.path}/" if checkout else ""))

    def _edited(self, family: list[Entry], encoded: Mapping[str, bytes]) -> Iterator[Entry]:
        versions = {entry: CodeVersion.decode(encoded[entry.key]) for entry in family if entry.key in encoded}
        if len({(version.body, *version.callees.items()) for version in versions.values()}) < 2:
            return
        compiled_ns = {entry: self._recorded[entry.key].kinship.compiled * SECOND_NS for entry in versions}
        latest = sorted(versions, key=compiled_ns.__getitem__, reverse=True)[:_LATEST_TRIED]
        # Keys that nothing in their records tells apart are a sweep over a value that was not seen.
        alike = _groups(versions, lambda entry: str(versions[entry]._replace(portable="")))
        swept = {entry for group in alike for entry in group}
        for entry, old in versions.items():
            if entry not in swept and (users := self._users(entry)):
                since_ns = max(entry.last_used_ns, compiled_ns[entry])
                edits = [each for each in latest if compiled_ns[each] > since_ns and versions[each].is_edit_of(old)]
                if all(any(self._is_used_by(each, user) for each in edits) for user in users):
                    yield entry

    # upgraded

    @functools.cached_property
    def _times_of_use(self) -> dict[CacheUser, tuple[int, int]]:
        """When the entries that only this user has used were first written, and last used."""
        times: dict[CacheUser, tuple[int, int]] = {}
        for entry in self._everything:
            if len(users := self._usage.users_of(entry.key)) == 1:
                first, last = times.get(users[0], (entry.modified_ns, 0))
                times[users[0]] = min(first, entry.modified_ns), max(last, entry.last_used_ns)
        return times

    def _installed_for(self, user: CacheUser) -> _Installed | None:
        """The jaxlib that its interpreter has now. That is never run, since anybody may have written the note."""
        same = (each for each in self._usage.users if (each.machine, each.python) == (user.machine, user.python))
        others = [each for each in same if user.python and each.packages not in (None, user.packages)]
        times = self._times_of_use if others else {}
        latest = max([user, *others], key=lambda each: times.get(each, (0, 0))[1])
        installed = _jaxlib_in(latest.packages) if latest.packages else None
        return installed._replace(since_ns=times[latest][0]) if installed and latest is not user else installed

    def _upgraded(self) -> Iterator[Entry]:
        ours = (self._installed(user) for user in self._usage.users if user.machine == self._usage.machine)
        latest = max((now.jaxlib for now in ours if now), default=())
        older = (entry for entry in self._entries if _version(self._recorded[entry.key].jaxlib) < latest)
        return filter(self._is_upgraded, older)

    def _is_upgraded(self, entry: Entry) -> bool:
        users, jaxlib = self._users(entry), _version(self._recorded[entry.key].jaxlib)
        found = map(self._installed, users)
        return bool(users) and all(now and now.jaxlib > jaxlib and now.since_ns > entry.last_used_ns for now in found)

    # duplicate

    def _duplicates(self, twins: list[Entry], encoded: Mapping[str, bytes]) -> Iterator[Entry]:
        known = (entry for entry in twins if entry.key in encoded)
        for equivalent in _groups(known, lambda entry: CodeVersion.decode(encoded[entry.key]).portable):
            latest: dict[str | None, int] = {}
            for entry in sorted(equivalent, key=lambda entry: entry.last_used_ns):
                users = self._usage.users_of(entry.key)
                latest |= {_project_id(user): entry.last_used_ns for user in users if user.machine}
            for entry in equivalent:
                users = () if self._recorded[entry.key].kinship.is_for_elsewhere else self._users(entry)
                if users and all(latest[_project_id(user)] > entry.last_used_ns for user in users):
                    yield entry

    # project-gone

    @functools.cached_property
    def _gone_projects(self) -> set[str]:
        ours = [user.project for user in self._usage.users if user.project and user.machine == self._usage.machine]
        return {each.id for each in ours} - {each.id for each in ours if not self._is_gone(each.path)}

    def _is_abandoned(self, entry: Entry) -> bool:
        if not self._gone_projects or time.time_ns() - entry.last_used_ns < GONE_AFTER_SECONDS * SECOND_NS:
            return False
        users = self._users(entry)
        return bool(users) and self._gone_projects.issuperset(map(_project_id, users))


_version = functools.cache(version_tuple)


def _project_id(user: CacheUser) -> str | None:
    return user.project.id if user.project else None


def taken_first(reclaimable: Mapping[str, Reclaimable]) -> set[str]:
    """The keys that go first for a size's sake. Only the user removes a project that is gone."""
    return {key for key, kind in reclaimable.items() if kind != "project-gone"}


def read_version(cache: EntryStore, key: str) -> bytes | None:
    with swallowing(FormatError, UnsupportedError, KeyError, ValueError):
        return code_version_of(record) if (record := cache.usable_record(key)) else None
    return None


class _FromHeader(NamedTuple):
    jaxlib: str
    project: Project | None
    kinship: Kinship


def first_to_evict(cache: EntryStore, entries: Sequence[Entry], unnoted: Iterable[UsageNote]) -> set[str]:
    """The reclaimable keys that the cap may take. A program waits, so only the largest functions are looked at."""
    usage, functions = Usage(cache, unnoted), dict[str, list[Entry]]()
    for entry in entries:
        if usage.users_of(entry.key):
            functions.setdefault(function_of(entry.module), []).append(entry)
    recorded: dict[str, _FromHeader] = {}
    for group in sorted(functions.values(), key=lambda group: -max(entry.size for entry in group)):
        for entry in group if len(recorded) + len(group) <= _READ_FOR_THE_CAP else ():
            if (header := cache.record_header(entry.key)) and header["key"] == entry.key:
                project = header["seen"].get("project")
                recorded[entry.key] = _FromHeader(
                    header["jaxlib"], project and usage.named(Project(*project)), kinship_of(header)
                )

    def read_versions(keys: list[str]) -> dict[str, bytes]:
        return {key: version for key in keys if (version := read_version(cache, key))}

    found = ReclaimableSearch(entries, usage, recorded, lambda key: recorded[key].project, read_versions).find()
    return taken_first(found)
