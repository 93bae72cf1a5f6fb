"""`browse`: a cache as a tree of projects, functions and entries."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..keys.names import SHORT_HASH, function_of, hash_of
from ..store.entries import EntryStore
from ..store.index import RecordFacts
from ..store.listing import Entry
from ..store.parallel import Progress
from ..store.reclaimable import Reclaimable
from .catalog import Catalog
from .entry_details import best_seconds, fill_details
from .prune import Criteria, PrunePlan, make_plan

EVERY_PROJECT, NO_PROJECT = "(all)", "(unknown)"


@dataclass(slots=True, eq=False)
class Node:
    """A project, one of its functions, or one of that function's entries."""

    path: tuple[str, ...]
    """Its id, after those of the nodes above it."""
    name: str
    detail: str
    entries: Sequence[Entry]
    size: int
    seconds: float
    reclaimable_size: int
    last_used_ns: int
    reclaimable: Reclaimable | None = None
    children: list[Node] = field(default_factory=list)

    @property
    def is_entry(self) -> bool:
        return len(self.path) == 3


def _summed(path: tuple[str, ...], name: str, detail: str, children: list[Node]) -> Node:
    return Node(
        path,
        name,
        detail,
        [entry for child in children for entry in child.entries],
        sum(child.size for child in children),
        sum(child.seconds for child in children),
        sum(child.reclaimable_size for child in children),
        max((child.last_used_ns for child in children), default=0),
        children=children,
    )


class CacheTree:
    """A cache as it was when it was read. Nothing here waits for the disk."""

    def __init__(self, recorded: Mapping[str, RecordFacts], reclaimable: Mapping[str, Reclaimable]) -> None:
        self._recorded, self._reclaimable = recorded, reclaimable
        self.root = _summed((), "", "", [])

    def fill(self, catalog: Catalog, projects: Mapping[str | None, Sequence[Entry]]) -> None:
        everything, labels = self._project(EVERY_PROJECT, EVERY_PROJECT, "", catalog.everything), catalog.labels()
        self.root = _summed((), "", "", [everything] if everything.entries else [])
        self.root.children += [
            self._project(project, labels[project], catalog.checkout(project).path, members)
            if project
            else self._project(NO_PROJECT, NO_PROJECT, "no run has noted these", members)
            for project, members in projects.items()
        ]

    def _project(self, project: str, name: str, detail: str, entries: Iterable[Entry]) -> Node:
        by_origin: dict[object, list[Entry]] = {}
        for entry in entries:
            facts = self._recorded.get(entry.key)
            by_origin.setdefault(id(facts.origin) if facts else entry.module, []).append(entry)
        functions: dict[str, list[Entry]] = {}
        for alike in by_origin.values():
            functions.setdefault(self._identity(alike[0], has_namesakes=project == EVERY_PROJECT), []).extend(alike)
        return _summed(
            (project,), name, detail, [self._function((project, id_), each) for id_, each in functions.items()]
        )

    def _identity(self, entry: Entry, *, has_namesakes: bool) -> str:
        """The function's name, and then its file. An edit moves its line, but only that tells lambdas apart."""
        name, facts = function_of(entry.module), self._recorded.get(entry.key)
        if not facts or facts.origin.is_jaxs_own:
            return name
        source, project = facts.origin.source or "", facts.origin.project
        home = project.id if project and has_namesakes else ""
        return f"{name} {source if name == 'lambda' else source.rpartition(':')[0]} {home}"

    def _function(self, path: tuple[str, str], entries: list[Entry]) -> Node:
        latest = max(entries, key=lambda entry: entry.last_used_ns)
        origin = facts.origin if (facts := self._recorded.get(latest.key)) else None
        detail = "JAX's own" if origin and origin.is_jaxs_own else (origin and origin.source) or ""
        if origin and origin.project and not origin.is_jaxs_own and path[0] == EVERY_PROJECT:
            detail = os.path.join(origin.project.label, detail)
        return Node(
            path,
            origin.function if origin else function_of(latest.module),
            detail,
            entries,
            sum(entry.size for entry in entries),
            sum(best_seconds(entry, self._recorded) or 0 for entry in entries),
            sum(entry.size for entry in entries if entry.key in self._reclaimable),
            latest.last_used_ns,
        )

    def children(self, node: Node) -> list[Node]:
        """The nodes below one. Those of entries are made only now, since few are ever looked at."""
        if len(node.path) == 2 and not node.children:
            node.children = [self._entry(node, entry) for entry in node.entries]
        return node.children

    def _entry(self, function: Node, entry: Entry) -> Node:
        kind, seconds = self._reclaimable.get(entry.key), best_seconds(entry, self._recorded) or 0
        path, name = (*function.path, entry.key), hash_of(entry.key)[:SHORT_HASH]
        return Node(path, name, "", [entry], entry.size, seconds, entry.size if kind else 0, entry.last_used_ns, kind)

    def nearest(self, path: tuple[str, ...]) -> list[Node]:
        """The nodes from the root towards a path from an earlier tree, as far as they still exist."""
        way = [self.root]
        for depth, step in enumerate(path):
            children = self.children(way[-1])
            # An outline knows a function by its name alone.
            alike = (
                each
                for each in children
                if each.path[-1] == step or (depth == 1 and each.path[-1].startswith(f"{step} "))
            )
            if (found := next(alike, None)) is None:
                break
            way.append(found)
        return way


def outline(catalog: Catalog) -> CacheTree:
    """A tree from the listing and the usage notes alone, to show while the records are read."""
    projects: dict[str | None, list[Entry]] = {}
    by_users: dict[int, list[Entry]] = {}
    for entry in catalog.everything:
        by_users.setdefault(catalog.usage.mask_of(entry.key), []).append(entry)
    for alike in by_users.values():
        ids: set[str | None] = {user.project.id for user in catalog.usage.users_of(alike[0].key) if user.project}
        for project in ids or [None]:
            projects.setdefault(project, []).extend(alike)
    tree = CacheTree({}, {})
    tree.fill(catalog, projects)
    return tree


def whole_tree(catalog: Catalog, progress: Progress) -> CacheTree:
    entries = catalog.everything
    recorded = catalog.records.of(entries)
    fill_details(catalog.cache, [each for each in entries if best_seconds(each, recorded) is None], progress=progress)
    tree = CacheTree(recorded, catalog.reclaimable(entries))
    tree.fill(catalog, catalog.by_project(entries))
    return tree


class PlannedRemoval(NamedTuple):
    plan: PrunePlan
    shared: int
    """How many stay because another project has used them."""


def plan_removal(cache: EntryStore, nodes: Iterable[Node], progress: Progress) -> PlannedRemoval:
    """The prune of these nodes' entries. One that was chosen under a project goes only if no other has used it."""
    chosen_under: dict[str, set[str]] = {}
    for node in nodes:
        for entry in node.entries:
            chosen_under.setdefault(entry.key, set()).add(node.path[0])
    # Looked up afresh, since programs may have run while the tree was shown.
    catalog = Catalog(cache, progress=progress)
    entries = [entry for entry in catalog.everything if entry.key in chosen_under]
    keys = {
        entry.key
        for entry, owners in zip(entries, catalog.owners(entries), strict=True)
        if EVERY_PROJECT in (under := chosen_under[entry.key])
        or (under.issuperset(owners.ids) and not owners.has_others)
    }
    return PlannedRemoval(make_plan(cache, Criteria(everything=True, among=keys), progress), len(entries) - len(keys))
