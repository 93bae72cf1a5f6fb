"""What a shortcut's file holds, such as the manifest of what its trace read. See docs/formats.md."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypedDict

from ...store.sidecars.shortcuts import ShortcutName

FactKind = Literal[
    "global",
    "tested",
    "ran",
    "parts",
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
    "tree-order",
]


EVERY_FUNCTION = "*"
SUBCLASSES = ".__subclasses__()"
"""Ends the name of a global that stands for those of a class."""


class Fact(NamedTuple):
    """One thing that a trace read."""

    kind: FactKind
    subject: str
    detail: str = ""
    """A global's name in its module, or none for an object that stands in for that module.

    For a first import, its place in their order, with "?" if it was only sought. For parts, their names as JSON.
    """


class Manifest(frozenset[Fact]):
    """What a trace was seen to read. It names things, and holds none of their values."""

    def of_kind(self, kind: FactKind) -> list[Fact]:
        return sorted(fact for fact in self if fact.kind == kind)

    def subjects(self, kind: FactKind) -> list[str]:
        return [fact.subject for fact in self.of_kind(kind)]

    def for_another(self, used: set[str]) -> Manifest:
        """This manifest for another trace, which has places of its own, and did more than `in` with those names."""
        kept = (fact for fact in self if fact.kind != "tested" or fact.subject not in used)
        return Manifest(fact for fact in kept if fact.kind != "parts")


def label_of(fact: Fact) -> str:
    """A global's name as the program would write it."""
    return fact.detail if fact.subject == "__main__" else f"{fact.subject}.{fact.detail}".rstrip(".")


class FunctionDigests(NamedTuple):
    """Tells a function from another project's that has the same name, in a file of the same name."""

    function: str
    """A digest of its name and its code, which another checkout shares."""
    home: str
    """A digest of its name and its file's path, which outlasts an edit."""


class _RareOutcome(TypedDict, total=False):
    fills: list[Any]
    registered: list[Any]
    output: list[Any]
    settled: str
    """The digest of what it read, once those fills and registrations are made."""
    staged: Any
    """What `.lower().compile()` says of the arguments."""


class TraceOutcome(_RareOutcome):
    """What two traces with one fingerprint must agree on."""

    key: str
    interface: Any
    tree: Any
    constants: list[Any]
    shared: list[Any]


class LoadSettings(TypedDict):
    options: str
    portable: str
    is_path_hashed: bool
    needs_lapack: bool


class StoredRefusal(TypedDict):
    message: str
    files: list[str]
    stamps: str
    """A digest of those files' sizes and times."""
    glance: str
    """The shallow fingerprint."""


class _RareFields(TypedDict, total=False):
    seconds: float
    """Of tracing and lowering."""
    check_seconds: float
    """What a hit would take. A refusal has it if that is the reason."""
    has_no_gain: bool
    """Whether a refusal is for want of a saving, and not of safety."""
    marks: dict[str, str]
    """What the call leaves on the program's own `lru_cache`s, by their names."""


class ShortcutBody(_RareFields):
    function: str
    process: str
    outline: str
    manifest: list[tuple[str, str, str]]
    digest: str | None
    history: str | None
    """The digest of what `lru_cache`s held. None if it was not known before the trace what to look at."""
    notes: dict[str, str]
    outcome: TraceOutcome | None
    loading: LoadSettings | None
    refusal: StoredRefusal | None


class Shortcut(NamedTuple):
    name: ShortcutName
    body: ShortcutBody
    manifest: Manifest


def manifest_in(body: ShortcutBody) -> Manifest:
    return Manifest(map(Fact._make, body["manifest"]))
