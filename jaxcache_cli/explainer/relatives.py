"""Finds a key's nearest relative: the earlier key of the same function that differs least."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..keys.fields import Header
from ..keys.record import Record
from ..store.history import Sighting
from ..units import SECOND_NS
from .changes import Difference, Reason, causes
from .compare import compare
from .evidence import Evidence, first_seen
from .identity import library_call, same_function

_SHORTLIST = 6
_LATEST = 3
# A recompile storm makes thousands of keys of one function. Each is compared with a bounded number of those before it.
_OWN_RUN_SEARCHED = 512
_OWN_RUN_CANDIDATES = 32


class Asker(NamedTuple):
    """Only keys that were first seen before `time` count."""

    time: float = math.inf
    run: str | None = None
    rank: int = 0


class _Earlier(NamedTuple):
    header: Header
    time: float
    """When it was last asked for, before the asker."""


class Relative(NamedTuple):
    header: Header
    differences: list[Difference]
    time: float

    @property
    def key(self) -> str:
        return self.header["key"]

    @property
    def weight(self) -> float:
        return sum(cause.weight for cause in causes(self.differences))

    @property
    def reasons(self) -> set[Reason]:
        return {cause.reason for cause in causes(self.differences)}


def _eligible(sightings: Iterable[Sighting], record: Record, asker: Asker) -> Iterator[_Earlier]:
    call = library_call(record.header)
    for header, last_seen_ns in sightings:
        seen = header["seen"]
        is_other_rank = seen["run"] == asker.run and seen["rank"] != asker.rank
        is_eligible = header["key"] != record.key and seen["first"] < asker.time and not is_other_rank
        # Initializing a model runs one operation on many shapes from one line. None is a change of another.
        is_sibling = call and call["one_of_many"] and seen["run"] == record.header["seen"]["run"]
        if is_eligible and not is_sibling and same_function(record.header, record.facts["siblings"], header):
            times = (last_seen_ns / SECOND_NS, seen["time"], seen["first"])
            yield _Earlier(header, next(time for time in times if time < asker.time))


def _latest_first(evidence: Evidence, record: Record, asker: Asker) -> list[_Earlier]:
    others, own, _ = evidence.namesakes(record.key)
    end = bisect_left(own, asker.time, key=first_seen)
    latest_own = _eligible(reversed(own[max(end - _OWN_RUN_SEARCHED, 0) : end]), record, asker)
    found = [*_eligible(others, record, asker), *islice(latest_own, _OWN_RUN_CANDIDATES)]
    return sorted(found, key=lambda earlier: -earlier.time)


def _rough_distance(now: Header, earlier: Header) -> int:
    """From the headers alone, to decide which few are worth comparing in full."""
    differing = {name for name, digest in now["digests"].items() if earlier["digests"].get(name) != digest}
    if "jaxlib_version" in differing:
        return 1 + int(now["signature"] != earlier["signature"])
    is_other_options = "compile_options" in differing and not differing & {"xla_flags", "computation"}
    # The backend's version follows from the devices, and the hooks see past the codec.
    return len(differing - {"compile_options", "backend_version", "compression"}) + is_other_options


def _shortlist(now: Header, latest_first: list[_Earlier]) -> list[_Earlier]:
    closest = sorted(latest_first, key=lambda earlier: _rough_distance(now, earlier.header))
    twins = [earlier for earlier in closest if earlier.header["signature"] == now["signature"]]
    chosen = (*closest[:_SHORTLIST], *twins[:_LATEST], *latest_first[:_LATEST])
    return list({earlier.header["key"]: earlier for earlier in chosen}.values())


def _compared(evidence: Evidence, record: Record, earlier: _Earlier) -> Relative | None:
    differences = compare(note, record) if (note := evidence.note(earlier.header["key"])) else None
    return Relative(earlier.header, differences, earlier.time) if differences else None


def _plausible(relatives: list[Relative], now: Header, asker: Asker) -> list[Relative]:
    from_before = [relative for relative in relatives if relative.header["seen"]["run"] != asker.run]
    if library_call(now):
        # Differentiating one call outside `jit` compiles several programs under its name. None is an edit.
        relatives = [each for each in relatives if each in from_before or "program" not in each.reasons]
    # After an upgrade or an edit, a function's second shape misses for that reason, not because of its first.
    if same_call := [relative for relative in from_before if "signature" not in relative.reasons]:
        explained = {reason for relative in same_call for reason in relative.reasons}
        relatives = [each for each in relatives if each in from_before or each.reasons <= explained]
    return relatives


def nearest(evidence: Evidence, record: Record, asker: Asker) -> Relative | None:
    latest_first = _latest_first(evidence, record, asker)
    if latest_first and all(earlier.header["seen"]["run"] == asker.run for earlier in latest_first):
        # No relative differs in less than one thing, and the latest wins among equals.
        latest = _compared(evidence, record, latest_first[0])
        if latest and latest.weight <= 1:
            return latest
    compared = (_compared(evidence, record, earlier) for earlier in _shortlist(record.header, latest_first))
    relatives = _plausible(list(filter(None, compared)), record.header, asker)
    return min(relatives, key=lambda relative: (relative.weight, -relative.time), default=None)
