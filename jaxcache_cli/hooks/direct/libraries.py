"""Exceptions for what libraries do that would be refused, and cannot reach a result. Each has a test of its limits."""

from __future__ import annotations

PARDONED_READS: frozenset[tuple[str, str, str]] = frozenset(
    {
    }
)
"""The module and the function that reads, and the name that it reads."""

BOOKKEEPING: frozenset[tuple[str, str]] = frozenset(
    {
    }
)
"""Classes whose instances' contents are left out."""

MEMOS: frozenset[tuple[str, str]] = frozenset(
    {
    }
)
"""Globals that a trace may add to. What they held before it still counts."""

FLAG_VALUES = ("absl.flags._flagvalues", "FlagValues")
"""It keys tables by `id`, and holds a parser for each flag. Only the flags' values count."""

NATIVE_ENUMS = ("mujoco._enums",)
"""Native classes whose instances are fixed numbers."""
