"""What the explainer finds, as values. `wording` turns them into sentences, and nothing reads those back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ..keys.fields import NeverStored
from ..runs.events import UnservedReason

Reason = Literal[
    "new",
    "jaxlib-version",
    "backend-version",
    "devices",
    "xla-flags",
    "compile-options",
    "compression",
    "cache-path",
    "custom-hook",
    "signature",
    "sharding",
    "donation",
    "constant",
    "program",
    "source-locations",
    "evicted",
    "corrupt",
    "remote-unavailable",
    UnservedReason,
    NeverStored,
    "unknown",
]
"""What scripts see. Each has a section in docs/misses.md."""
REASONS: tuple[Reason, ...] = get_args(Reason)

What = Literal[
    # In the environment
    "jaxlib",
    "jaxlib-estimate",
    "build",
    "backend",
    "backend-text",
    "hardware",
    "topology",
    "devices-used",
    "flag",
    "flag-order",
    "flags",
    "input-file",
    "option",
    "options",
    "custom-hook",
    "xla-caches",
    "cache-path",
    "codec",
    "component",
    # In how the program is called
    "argument-type",
    "argument-weakness",
    "argument-added",
    "argument-removed",
    "argument-count",
    "argument-order",
    "now-traced",
    "now-static",
    "result-type",
    "result-name",
    "static",
    "setting",
    "committed",
    "uncommitted",
    "argument-sharding",
    "result-sharding",
    "mesh",
    "donated",
    "undonated",
    # In its body
    "closure",
    "field",
    "closure-type",
    "constant-type",
    "constant",
    "constant-element",
    "large-constant",
    "precision",
    "operation",
    "operation-from-same-source",
    "operation-order",
    "helper-numbers",
    "callback-address",
    "partitioning-address",
    "pointers-removed",
    "locations-hashed",
    "locations-unhashed",
    "moved",
    "callers",
    "module",
    # Between two executables with no records
    "target",
    "target-features",
    "executable",
]
RETYPING: tuple[What, ...] = ("argument-type", "argument-weakness", "result-type")

Value = str | tuple[str, ...] | None
"""As a user would write it. None where there was none."""


class Delta(NamedTuple):
    """One thing that differs."""

    what: What
    name: str | None = None
    before: Value = None
    after: Value = None
    source: str | None = None
    """Like "model.py:12"."""
    element: int | None = None
    variable: str | None = None
    """The program's name for a constant."""


@dataclass(frozen=True)
class Difference:
    """All that differs in one component of a key, for one reason."""

    component: str
    reason: Reason
    deltas: Sequence[Delta]
    side_effect: bool = False
    """It may well follow from an earlier one in the list."""
    weight: float = 1
    """How many changes the user made to bring it about, for finding the nearest relative."""
    is_cure: bool = False
    """It is what we would have advised, so the miss is the last."""


def counted(component: str, reason: Reason, deltas: Sequence[Delta]) -> list[Difference]:
    return [Difference(component, reason, deltas, weight=len(deltas))] if deltas else []


def in_program(reason: Reason, deltas: Sequence[Delta]) -> list[Difference]:
    return counted("computation", reason, deltas)


Ground = Literal[
    "new",
    "changed",
    "changed-and-gone",
    "unpaired",
    "damaged",
    "removed-as-damaged",
    "no-decoder",
    "other-build",
    "other-inputs",
    "unknown-inputs",
    "remote-unavailable",
    "pruned",
    "capped",
    "crowded-out",
    "vanished",
    "never-stored",
    "was-not-stored",
    "was-failed",
    "no-note",
    "unrecorded-namesakes",
    "lost-namesakes",
    "newer-reason",
    UnservedReason,
    # What became of this compilation
    "now-not-stored",
    "now-crowded-out",
    "now-failed",
]


@dataclass(frozen=True)
class Verdict:
    ground: Ground
    reason: Reason
    detail: str | None = None
    """As the hooks noted it."""
    builds: tuple[str, str] = ("", "")
    nearest: str | None = None
    differences: Sequence[Difference] = ()
    is_cured: bool = False


def causes(differences: Sequence[Difference]) -> list[Difference]:
    return [difference for difference in differences if not difference.side_effect]


class Diagnosis(NamedTuple):
    verdict: Verdict
    sequel: Verdict | None
    """That it will miss again, where the verdict does not already say so."""
