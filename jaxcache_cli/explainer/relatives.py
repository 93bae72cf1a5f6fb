"""Finds a key's nearest relative: the earlier key of the same function that differs least."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, starmap
from typing import NamedTuple

from ..hooks.jax.jax_patterns import CONTROL_FLOW
from ..keys.fields import Header
from ..keys.record import Record
from ..keys.signature import dtype_of, retyping, shape_of, unsized
from ..store.history import HistoryEntry
from ..units import SECOND_NS
from .compare import compare
from .evidence import Evidence, first_seen
from .function_identity import is_same_call, library_call, may_be_edited_call, same_function
from .pairing import Blame, blame_of, inputs_of
from .programs.stablehlo import RecordedProgram
from .reasons import Difference, Reason, What, root_causes

_SHORTLIST = 6
_LATEST = 3
_OPERATIONS = 48
_COUNTED = 1024
_VOTERS = 16
# A recompile storm makes thousands of keys of one function. Each is compared with a bounded number of those before it.
_OWN_RUN_SEARCHED = 512
_OWN_RUN_CANDIDATES = 32


class Requester(NamedTuple):
    """Who asked for the key, and when. Only keys that were first seen before `time` count."""

    time: float = math.inf
    run: str | None = None
    rank: int = 0


class _Candidate(NamedTuple):
    """An earlier key of the same function."""

    header: Header
    time: float
    """When it was last asked for, before the requester."""
    is_in_use: bool
    """The requester's run asked for it too, so it did not turn into the requester's key."""


class Relative(NamedTuple):
    """An earlier key, and how the requester's differs from it."""

    header: Header
    differences: list[Difference]

    @property
    def key(self) -> str:
        return self.header["key"]

    @property
    def weight(self) -> float:
        return sum(cause.weight for cause in root_causes(self.differences))

    @property
    def blame(self) -> Blame:
        return blame_of(self.differences)

    @property
    def reasons(self) -> set[Reason]:
        return {cause.reason for cause in root_causes(self.differences)}


def _rough_distance(now: Header, earlier: Header) -> int:
    """How far apart two keys are by their headers alone, to decide which few are worth comparing in full."""
    differing = {name for name, digest in now["digests"].items() if earlier["digests"].get(name) != digest}
    if "jaxlib_version" in differing:
        return 1 + int(now["signature"] != earlier["signature"])
    is_other_options = "compile_options" in differing and not differing & {"xla_flags", "computation"}
    # The backend's version follows from the devices, and the hooks see past the codec.
    return len(differing - {"compile_options", "backend_version", "compression"}) + is_other_options


class RelativeSearch:
    """Chooses among the earlier keys of one record's function."""

    def __init__(self, evidence: Evidence, record: Record, requester: Requester) -> None:
        self._evidence, self._record, self._requester = evidence, record, requester
        self._run = record.header["seen"]["run"]
        self._call = library_call(record.header)
        self._namesakes = others, own, _ = evidence.namesakes(record.key)
        end = bisect_left(own, requester.time, key=first_seen)
        latest_own = self._eligible(reversed(own[max(end - _OWN_RUN_SEARCHED, 0) : end]))
        found = [*self._eligible(others), *islice(latest_own, _OWN_RUN_CANDIDATES)]
        self._latest_first = sorted(found, key=lambda earlier: -earlier.time)
        self._unused = [earlier for earlier in self._latest_first if not earlier.is_in_use]

    @property
    def has_unpaired(self) -> bool:
        """Whether, if none is nearest, that is for want of a likeness and not of a past."""
        return bool(self._unused) and self._is_operation

    @property
    def _is_operation(self) -> bool:
        """Whether it is one of JAX's own operations, which one line may run on arrays that are unrelated."""
        return bool(self._call and self._call["package"] == "jax" and self._call["name"] not in CONTROL_FLOW)

    def _is_same_function(self, header: Header) -> bool:
        return same_function(self._record.header, self._record.facts["siblings"], header)

    def _eligible(self, known: Iterable[HistoryEntry]) -> Iterator[_Candidate]:
        requester = self._requester
        for header, last_seen_ns in known:
            seen = header["seen"]
            is_other_rank = seen["run"] == requester.run and seen["rank"] != requester.rank
            is_eligible = header["key"] != self._record.key and seen["first"] < requester.time and not is_other_rank
            is_in_use = seen["run"] == self._run or header["key"] in self._evidence.asked
            # Initializing a model runs one operation on many shapes from one line. None is a change of another.
            is_sibling = is_in_use and self._call and self._call["one_of_many"]
            is_edited = not (is_in_use or self._is_operation) and may_be_edited_call(self._record.header, header)
            if is_eligible and not is_sibling and (is_edited or self._is_same_function(header)):
                times = (last_seen_ns / SECOND_NS, seen["time"], seen["first"])
                yield _Candidate(header, next(time for time in times if time < requester.time), is_in_use)

    @cached_property
    def _compiled_now(self) -> list[str]:
        """The function's keys that this run compiled, in order. Empty in a storm."""
        namesakes = [*self._namesakes.earlier, *self._namesakes.own]
        own = (
            each
            for each in namesakes
            if each.header["seen"]["run"] == self._run and self._is_same_function(each.header)
        )
        return [each.header["key"] for each in sorted(own, key=first_seen)] if len(namesakes) <= _COUNTED else []

    @cached_property
    def _lost(self) -> list[_Candidate]:
        """The keys that the last run to have any compiled, and this one has no use for, in order."""
        last = (each for each in self._unused if each.header["seen"]["run"] == self._unused[0].header["seen"]["run"])
        return sorted(last, key=lambda each: each.header["seen"]["first"])

    def _counterpart(self) -> _Candidate | None:
        """The key that this one replaced, if the function has as many new keys as it lost."""
        if not self._lost or len(self._compiled_now) != len(self._lost):
            return None
        return dict(zip(self._compiled_now, self._lost, strict=True)).get(self._record.key)

    def _shortlist(self) -> list[_Candidate]:
        now, latest_first = self._record.header, self._latest_first
        closest = sorted(latest_first, key=lambda earlier: _rough_distance(now, earlier.header))
        twins = [earlier for earlier in closest if earlier.header["signature"] == now["signature"]]
        if self._is_operation and (likest := self._likest()):
            return [*likest, *twins[:1], *latest_first[:1]]
        from_here = [earlier for earlier in self._unused if is_same_call(now, earlier.header)]
        return [*closest[:_SHORTLIST], *twins[:_LATEST], *from_here[:_LATEST], *latest_first[:_LATEST], *self._alike()]

    def _alike(self) -> list[_Candidate]:
        """The unused keys whose inputs differ least, and the one whose change explains most of this run's misses."""
        if len(self._unused) < 2:
            return self._unused
        inputs, now = self._evidence.inputs, inputs_of(self._record)
        ordered = sorted(self._unused, key=lambda earlier: len(inputs(earlier.header["key"]) ^ now))
        return [*ordered[:_LATEST], max(ordered, key=self._votes_for)]

    @cached_property
    def _votes_for(self) -> Callable[[_Candidate], int]:
        if len(self._unused) < 2 or self._is_operation or len(self._compiled_now) < 2:
            return lambda _: 0
        votes = self._evidence.votes(self._compiled_now[:_VOTERS], [each.header["key"] for each in self._unused])
        inputs, now = self._evidence.inputs, inputs_of(self._record)
        return lambda earlier: 0 if earlier.is_in_use else votes.of(inputs(earlier.header["key"]), now)

    def _is_like(self, earlier: _Candidate) -> bool:
        """Whether its dtypes and ranks stayed. If this run has no use for it, its shapes will do, or being alone."""
        was = self._evidence.types(earlier.header["key"])
        if list(map(unsized, was)) == list(map(unsized, self._types)):
            return True
        before, after = list(map(shape_of, was)), list(map(shape_of, self._types))
        return not earlier.is_in_use and any(after) and (before == after or self._is_alone(earlier))

    def _likest(self) -> list[_Candidate]:
        def distance(earlier: _Candidate) -> int:
            types = zip(self._evidence.types(earlier.header["key"]), self._types, strict=False)
            return len(set[object]().union(*starmap(retyping, types)))

        return sorted(filter(self._is_like, self._unused[:_OPERATIONS]), key=distance)[:_LATEST]

    @cached_property
    def _types(self) -> list[str]:
        return RecordedProgram(self._record).types

    def _is_alone(self, earlier: _Candidate) -> bool:
        return len(self._compiled_now) == 1 and self._counterpart() is earlier

    def _compared(self, earlier: _Candidate) -> Relative | None:
        note = self._evidence.note(earlier.header["key"])
        if note is None or (self._is_operation and not self._is_like(earlier)):
            return None
        differences = compare(note, self._record)
        return Relative(earlier.header, differences) if differences else None

    def _plausible(self, relatives: list[Relative]) -> list[Relative]:
        from_before = [relative for relative in relatives if relative.header["seen"]["run"] != self._requester.run]
        if self._call:
            # Differentiating one call outside `jit` compiles several programs under its name. None is an edit.
            relatives = [each for each in relatives if each in from_before or "program" not in each.reasons]
        # A call that was made before is compared with its own past, and not with another that has only just missed.
        now = self._record.header
        if any(is_same_call(now, each.header) for each in from_before):
            relatives = [each for each in relatives if each in from_before or is_same_call(now, each.header)]
        # After an upgrade or an edit, a function's second shape misses for that reason, not because of its first.
        if same_call := [relative for relative in from_before if "signature" not in relative.reasons]:
            explained = {reason for relative in same_call for reason in relative.reasons}
            relatives = [each for each in relatives if each in from_before or each.reasons <= explained]
        # A value that was cached before is not what changed, though this run has just used another.
        unused = {each.header["key"] for each in self._unused}
        past = [each.blame for each in relatives if each.key in unused]
        return [each for each in relatives if each.key in unused or not any(map(each.blame.isdisjoint, past))]

    def nearest(self) -> Relative | None:
        latest_first = self._latest_first
        if latest_first and all(earlier.header["seen"]["run"] == self._requester.run for earlier in latest_first):
            # No relative differs in less than one thing, and the latest wins among equals.
            latest = self._compared(latest_first[0])
            if latest and latest.weight <= 1 and self._plausible([latest]):
                return latest
        counterpart = self._counterpart()
        tried = {earlier.header["key"]: earlier for earlier in filter(None, [counterpart, *self._shortlist()])}

        relatives = self._plausible([*filter(None, map(self._compared, tried.values()))])
        if counterpart and any(each.header is counterpart.header for each in relatives) and not self._is_operation:
            # Each has a past of its own. Another of this run's misses may be nearer, but would hide what they share.
            relatives = [each for each in relatives if each.key not in self._compiled_now]
        blames = {each.key: each.blame for each in relatives if not tried[each.key].is_in_use}
        is_by_order = self._is_operation or not any(
            is_same_call(self._record.header, each.header) for each in self._lost
        )

        def is_its_past(earlier: _Candidate) -> bool:
            if counterpart and is_by_order:
                return earlier is counterpart
            return is_same_call(self._record.header, earlier.header)

        def distance(relative: Relative) -> tuple[float, ...]:
            earlier = tried[relative.key]
            return (
                relative.weight,
                sum(len(each.deltas) - 1 for each in root_causes(relative.differences) if each.reason == "program"),
                not is_its_past(earlier),
                -self._votes_for(earlier),
                # One new length on two axes weighs no more than on one.
                relative.key in blames and any(other < blames[relative.key] for other in blames.values()),
                earlier is not counterpart,
                earlier.is_in_use and _is_recast(relative),
                -earlier.time,
            )

        return min(relatives, key=distance, default=None)


def _is_recast(relative: Relative) -> bool:
    deltas = (delta for cause in root_causes(relative.differences) for delta in cause.deltas)
    retyped = (delta for delta in deltas if delta.what in (What.ARGUMENT_TYPE, What.RESULT_TYPE))
    return any(dtype_of(str(delta.before)) != dtype_of(str(delta.after)) for delta in retyped)
