"""What a trace was seen to read. It names things, and holds none of their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal[
    "global",
    "tested",
    "import",
    "first-import",
    "variable",
    "file",
    "status",
    "file-type",
    "folder",
    "cwd",
    "logger",
    "hash-seed",
]
"""See docs/formats.md."""


class Fact(NamedTuple):
    kind: Kind
    subject: str
    detail: str = ""
    """A global's name in its module, or none for an object that stands in for that module.

    For a first import, its place in their order, with "?" if it was only sought.
    """


class Manifest(frozenset[Fact]):
    def of_kind(self, kind: Kind) -> list[Fact]:
        return sorted(fact for fact in self if fact.kind == kind)

    def subjects(self, kind: Kind) -> list[str]:
        return [fact.subject for fact in self.of_kind(kind)]

    def less_tested(self, used: set[str]) -> Manifest:
        """For another trace, which did more than `in` with those names."""
        return Manifest(fact for fact in self if fact.kind != "tested" or fact.subject not in used)

    def with_those_of(self, others: Iterable[Manifest]) -> Manifest:
        return Manifest(frozenset(self).union(*others))


def label_of(fact: Fact) -> str:
    """As the program would write that global."""
    return fact.detail if fact.subject == "__main__" else f"{fact.subject}.{fact.detail}".rstrip(".")
