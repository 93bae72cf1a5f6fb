"""What `push` and `pull` share: copying many entries at once, and counting how that went."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import BlockedError, FormatError, MissingError, UnsupportedError
from ...store.listing import Entry
from ...store.parallel import Progress, each, over_connections
from .adopt import Skipped


@dataclass
class SyncResult:
    copied: int = 0
    copied_bytes: int = 0
    skipped: int = 0
    """Those that were there already, or are damaged."""
    already_present: int = 0
    rekeyed: int = 0
    problems: list[Skipped] = field(default_factory=list)


class Copy(NamedTuple):
    is_copied: bool = False
    is_present: bool = False
    is_rekeyed: bool = False
    problem: str | None = None


def copy_all(
    entries: Sequence[Entry],
    copy: Callable[[Entry], Copy],
    progress: Progress,
    abandon: Callable[[], None] = lambda: None,
) -> SyncResult:
    failures: list[Exception] = []

    def attempt(entry: Entry) -> Copy:
        try:
            return copy(entry)
        except (BlockedError, FormatError, UnsupportedError, MissingError) as error:
            return Copy(problem=f"not copied: {error}")
        except Exception as error:
            failures.append(error)
            abandon()
            raise failures[0] from failures[0].__cause__  # The others come of abandoning.

    result = SyncResult()
    outcomes = over_connections(each(attempt), entries, progress, abandon)
    for entry, outcome in zip(entries, outcomes, strict=True):
        result.copied += outcome.is_copied
        result.copied_bytes += entry.size * outcome.is_copied
        result.skipped += not outcome.is_copied
        result.already_present += outcome.is_present
        result.rekeyed += outcome.is_rekeyed
        result.problems += [Skipped(entry.key, outcome.problem)] if outcome.problem else []
    return result
