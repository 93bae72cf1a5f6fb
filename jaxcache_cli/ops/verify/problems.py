"""What `verify` has found so far, and with --fix what it does about each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...store.entries import EntryStore
from ...store.listing import AtimeFault, Entry, is_settled

Kind = Literal[
    "empty",
    "truncated",
    "undecodable",
    "short-header",
    "unreadable",
    "broken-executable",
    "damaged-record",
    AtimeFault,
    "orphan-atime",
    "abandoned-temporary",
    "load-error",
    "load-crash",
    "load-killed",
    "load-hang",
]
# These may be the fault of the machine, not of the entry, so --fix leaves them.
_UNPROVEN: tuple[Kind, ...] = ("unreadable", "load-hang", "load-killed")


class Fault(NamedTuple):
    kind: Kind
    message: str


@dataclass
class Problem:
    key: str | None
    path: str
    kind: Kind
    message: str
    fixed: bool = False


@dataclass
class VerifyResult:
    checked: int = 0
    without_checksum: int = 0
    problems: list[Problem] = field(default_factory=list)
    not_checked: dict[str, int] = field(default_factory=dict)
    """How many entries could not be checked in full, by reason."""
    sealed: int | None = None
    loaded: int | None = None
    not_loaded: dict[str, int] | None = None
    restored_atimes: int = 0


class Problems:
    def __init__(self, cache: EntryStore, *, fix: bool) -> None:
        self.found: list[Problem] = []
        self._cache, self._fix = cache, fix
        self._damaged: list[tuple[Entry, Problem]] = []

    def _add(self, key: str | None, name: str, fault: Fault) -> Problem:
        self.found.append(problem := Problem(key, f"{self._cache.place}/{name}", fault.kind, fault.message))
        return problem

    def _may_fix(self, name: str, problem: Problem) -> bool:
        if self._fix and (file := self._cache.store.stat(name)) and not is_settled(file.modified_ns):
            problem.message += "; left alone, since it may still be being written"
            return False
        return self._fix

    def add(self, key: str | None, name: str, fault: Fault, mend: Callable[[], object]) -> None:
        problem = self._add(key, name, fault)
        if self._may_fix(name, problem):
            try:
                problem.fixed = mend() is not False
            except OSError as error:
                problem.message += f"; cannot fix it: {error.strerror}"

    def add_damaged(self, entry: Entry, fault: Fault) -> None:
        """Entries go together, in `remove_damaged`, since that takes JAX's lock."""
        problem = self._add(entry.key, entry.name, fault)
        if fault.kind not in _UNPROVEN and self._may_fix(entry.name, problem):
            self._damaged.append((entry, problem))

    def remove_damaged(self) -> None:
        def was_replaced(entry: Entry) -> bool:
            return self._cache.store.stat(entry.name) != (entry.name, entry.size, entry.modified_ns)

        removal = self._cache.remove([entry for entry, _ in self._damaged], "corrupt", spare=was_replaced)
        removed = {entry.name for entry in removal.removed}
        for entry, problem in self._damaged:
            problem.fixed = entry.name in removed
            problem.message += f"; {removal.blocked}" if removal.blocked and not problem.fixed else ""
        self._damaged = []
