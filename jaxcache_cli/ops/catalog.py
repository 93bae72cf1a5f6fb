"""What is known of a cache's entries beyond their files: their records, their projects, and which are reclaimable."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import JaxCacheError
from ..keys.names import function_of
from ..projects import Project, distinct_labels, find_project
from ..runs.reader import unnoted_usage
from ..store.entries import EntryStore
from ..store.index import RecordOrigin
from ..store.listing import Entry
from ..store.parallel import Progress, no_progress
from ..store.reclaimable import Reclaimable, ReclaimableSearch
from ..store.usage import Usage
from ..words import listing
from .entry_details import best_seconds, fill_details
from .records import Records


class Owners(NamedTuple):
    """The projects that have used an entry."""

    ids: tuple[str, ...]
    has_others: bool
    """Whether a project that has since been forgotten did too."""

    def is_only(self, project: str | None) -> bool:
        return self.ids == (project,) and not self.has_others


@dataclass(frozen=True)
class ProjectRow:
    """The sums of the entries that one project has used or, with no project, of those of no known one."""

    id: str | None
    project: str | None
    path: str | None
    entries: int
    size_bytes: int
    reclaimable_bytes: int
    compile_seconds: float
    last_used_ns: int


class Catalog:
    """It reads nothing until it is asked. `everything` is all the cache's entries, if the caller has listed them."""

    def __init__(
        self, cache: EntryStore, everything: Sequence[Entry] | None = None, progress: Progress = no_progress
    ) -> None:
        self.cache, self._given, self._progress = cache, everything, progress
        self.records = Records(cache, lambda: self.everything, progress)
        self._checkouts: dict[str, dict[Project, None]] = {}
        self._owners = functools.cache(self._find_owners)
        self.compiler = functools.cache(self._find_compiler)
        self._project_of_folder = functools.cache(self._find_project_of_folder)
        self._labels = functools.cache(lambda _known: self.labels())
        self.find = functools.cache(self._find)
        self._verdicts: dict[str, Reclaimable] | None = None

    @functools.cached_property
    def everything(self) -> Sequence[Entry]:
        return self.cache.scan() if self._given is None else self._given

    @functools.cached_property
    def usage(self) -> Usage:
        folder = None if self.cache.newer_format else self.cache.own_folder()
        usage = Usage(self.cache, unnoted_usage(folder) if folder else ())
        for user in usage.users:
            self._add_checkout(user.project)
        return usage

    # Projects.

    def _add_checkout(self, project: Project | None) -> Project | None:
        if project:
            self._checkouts.setdefault(project.id, {})[project] = None
        return project

    def _find_project_of_folder(self, folder: str) -> Project | None:
        if os.path.isdir(folder):
            return find_project(folder)
        known = (user.project for user in self.usage.users if user.project)
        around = [project for project in known if f"{folder}/".startswith(f"{project.path}/")]
        return max(around, key=lambda project: len(project.path), default=None)

    def _find_compiler(self, origin: RecordOrigin) -> Project | None:
        """The project that compiled it or, for an earlier release's record, the one that its source is in."""
        if origin.project:
            return self._add_checkout(self.usage.named(origin.project))
        return self._add_checkout(
            self._project_of_folder(os.path.dirname(origin.users_file)) if origin.users_file else None
        )

    def _find_owners(self, mask: int, origin: RecordOrigin | None) -> Owners:
        projects = [user.project for user in self.usage.users_in(mask)]
        compiler = self.compiler(origin) if origin else None
        return Owners(tuple(sorted({each.id for each in (*projects, compiler) if each})), None in projects)

    def owners(self, entries: Sequence[Entry]) -> list[Owners]:
        """The projects of each entry, in the same order."""
        recorded, mask_of = self.records.of(entries), self.usage.mask_of
        return [
            self._owners(mask_of(entry.key), facts.origin if (facts := recorded.get(entry.key)) else None)
            for entry in entries
        ]

    def checkouts(self, project: str) -> list[Project]:
        return list(self._checkouts.get(project, ()))

    def checkout(self, project: str) -> Project:
        """The checkout to show: one that is here, if any is."""
        return min(self.checkouts(project), key=lambda each: (not os.path.isdir(each.path), each.path))

    def name(self, project: str) -> str:
        return self.checkouts(project)[0].label

    def labels(self) -> dict[str, str]:
        """By id, what to call each project that has been met."""
        return distinct_labels(self._all_checkouts())

    def describe(self, owners: Owners) -> str:
        """An entry's projects, for a table's cell."""
        labels = self._labels(len(self._checkouts))
        named = [labels[project] for project in owners.ids]
        return (", ".join(named) or "unknown") if len(named) <= 2 else f"{len(named)} projects"

    def _find(self, text: str) -> str:
        """The id of the project that `--project` names."""
        self.owners(self.everything)  # Only a record may know of it.
        labelled = [project for project, label in self.labels().items() if label == text]
        if "/" in text and labelled and not os.path.exists(text):
            return labelled[0]
        if "/" in text or text in (".", "..", "~"):
            return self._find_by_path(text)
        named = [project for project in self._checkouts if self.name(project) == text]
        at = [each.id for each in self._all_checkouts() if each.path == os.path.realpath(text)] if text else []
        if len(found := sorted(set(named) or set(at))) > 1:
            paths = listing([self.checkout(project).path for project in found], ", ")
            raise JaxCacheError(f"several projects are called {text!r}: {paths}. Give the path of one.")
        if not found:
            known = listing(sorted(set(map(self.name, self._checkouts))), ", ", 8)
            hint = f" For the folder, write ./{text}." if os.path.isdir(text) else ""
            raise JaxCacheError(
                f"no project called {text!r} has used this cache. Those known: {known or 'none'}.{hint}"
            )
        return found[0]

    def _all_checkouts(self) -> Iterable[Project]:
        return (each for checkouts in self._checkouts.values() for each in checkouts)

    def _find_by_path(self, text: str) -> str:
        path = os.path.realpath(os.path.expanduser(text))
        here = find_project(path if os.path.isdir(path) else os.path.dirname(path)) if os.path.exists(path) else None
        if here and here.id in self._checkouts:
            return here.id
        # It may be gone, or have another name by now.
        at = {each.id for each in self._all_checkouts() if each.path == (here.path if here else path)}
        if len(at) > 1:
            raise JaxCacheError(
                f"several projects have been at {text}: {listing(sorted(at), ', ')}. Give the name of one."
            )
        if not (at or here):
            raise JaxCacheError(f"there is no folder {text}, and no project there has used this cache.")
        return here.id if here and not at else at.pop()

    # What is reclaimable.

    def reclaimable(self, entries: Sequence[Entry]) -> dict[str, Reclaimable]:
        """The kind of each key that is reclaimable, for these entries and perhaps others."""
        if self._verdicts is not None:
            return self._verdicts
        related = self.everything
        if len(entries) < len(related):
            functions = set(map(function_of, {entry.module for entry in entries}))
            modules = {module for module in {entry.module for entry in related} if function_of(module) in functions}
            related = [entry for entry in related if entry.module in modules]
        found: dict[str, Reclaimable] = {}
        # A bucket does not say when an entry was last used.
        if self.cache.own_folder() and any(user.machine == self.usage.machine for user in self.usage.users):
            recorded = self.records.of(related)

            def compiler_of(key: str) -> Project | None:
                return self.compiler(recorded[key].origin)

            found = ReclaimableSearch(
                self.everything, self.usage, recorded, compiler_of, self.records.code_versions
            ).find()
        if len(related) == len(self.everything):
            self._verdicts = found
        return found

    # Sums.

    def _by_owners(self, entries: Sequence[Entry]) -> dict[Owners, list[Entry]]:
        groups: dict[Owners, list[Entry]] = {}
        for entry, owners in zip(entries, self.owners(entries), strict=True):
            groups.setdefault(owners._replace(has_others=False) if owners.has_others else owners, []).append(entry)
        return groups

    def by_project(self, entries: Sequence[Entry]) -> dict[str | None, list[Entry]]:
        return _by_project(self._by_owners(entries))

    def project_rows(self, entries: Sequence[Entry]) -> list[ProjectRow]:
        """A row for each project that has used some of the entries, the largest first."""
        reclaimable, recorded = self.reclaimable(entries), self.records.of(entries)
        untimed = [entry for entry in entries if best_seconds(entry, recorded) is None]
        fill_details(self.cache, untimed, progress=self._progress)
        groups = self._by_owners(entries)
        # Another project's use of a shared entry says nothing of this one.
        alone = {owners.ids[0]: members for owners, members in groups.items() if len(owners.ids) == 1}
        rows = [
            ProjectRow(
                id=project,
                project=project and self.name(project),
                path=project and self.checkout(project).path,
                entries=len(members),
                size_bytes=sum(entry.size for entry in members),
                reclaimable_bytes=sum(entry.size for entry in members if entry.key in reclaimable),
                compile_seconds=round(sum(best_seconds(entry, recorded) or 0 for entry in members), 3),
                last_used_ns=max(entry.last_used_ns for entry in alone.get(project or "", members)),
            )
            for project, members in _by_project(groups).items()
        ]
        return sorted(rows, key=lambda row: -row.size_bytes)


def _by_project(groups: Mapping[Owners, list[Entry]]) -> dict[str | None, list[Entry]]:
    projects: dict[str | None, list[Entry]] = {}
    for owners, members in groups.items():
        for project in owners.ids or [None]:
            projects.setdefault(project, []).extend(members)
    return projects
