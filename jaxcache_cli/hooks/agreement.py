"""Brings the ranks of a job to one decision, where some of them hitting would leave the others waiting.

The decision is one value, which the first rank to know posts: that it has the entry, or that all are to compile. A rank
with the entry waits for nobody. One that cannot do as was decided compiles in a way that needs no other.
"""

from __future__ import annotations

import functools
from typing import TypedDict

from ..debug import log
from ..encoding import digest, to_json
from ..formats.entry import HEADER_BYTES
from ..keys.names import module_of, short_name
from ..keys.rekey import portable_id_of
from ..schema import from_json
from ..words import ranks_named
from . import checks
from .caches.base import HookedCache
from .fates import never_stored, not_writer
from .jax import distributed
from .jax.board import BoardError
from .job.job import Job
from .job.lending import borrow
from .request import Request, Served


class _Decision(TypedDict):
    lender: int | None
    """None if all are to compile."""
    key: str
    portable: str
    """Both are the deciding rank's. Another may have other keys for the same program."""
    executable: str | None
    """A digest of the lender's. Two compilations under one key may order their collectives differently."""


class Agreement:
    def __init__(self, job: Job, cache: HookedCache, request: Request, dependence: distributed.Dependence) -> None:
        self._job, self._cache, self._request = job, cache, request
        self._ranks, self._sharer = dependence
        self._is_sharer = self._sharer == job.rank
        self._is_together = False
        self._absent: set[int] = set()
        self._program, self._portable = _identify(cache, request)
        self._name = f"{self._program}-{job.compiled[self._program]}"
        self.is_hit_decided = False

    def allows_any_entry(self) -> bool:
        self.note_absent()
        return self._request.ban is None

    def note_absent(self) -> None:
        """A rank without the hooks decides alone. It can be matched only by doing as it does, and storing nothing."""
        self._absent = self._job.absent()
        self._request.ban = not_writer("without-hooks") if self._absent and self._sharer is None else None
        if self._absent and self._job.takes("warn-of-absent"):
            problem = f"the hooks or the cache are off on {ranks_named(self._absent)}"
            self._cache.run.warn("ranks", f"{problem}, so the job cannot agree on what hits. Turn them on everywhere.")

    def before_storing(self) -> None:
        """A rank that has helped to compile it has by now said if its cache is off."""
        if self._is_together and self._sharer is None:
            self.note_absent()

    def settle(self, found: Served | None) -> Served | None:
        """What this rank is to load, given what it has found for itself."""
        job = self._job
        if self._sharer in self._absent:
            return found  # That rank may have hit, and then shares nothing.
        if self._sharer is not None and self._request.key in job.shared_by_jax:
            self._is_together = True
            return self._if_of_this_job(found)
        if (decision := self._propose(found) if found else self._await_decision()) is None:
            return None
        lender, is_same = decision["lender"], decision["portable"] == self._portable
        log(f"{short_name(self._request.key)}: " + ("all compile" if lender is None else f"rank {lender} has it"))
        if lender is None:
            return self._compile_with_all(decision, found)
        self.is_hit_decided = True
        if not is_same or self._request.unserved:
            return found
        if found and _digest_of(found) == decision["executable"]:
            if lender == job.rank:
                self._offer(found)
            return found
        return self._borrow(lender, decision["executable"])

    def _if_of_this_job(self, found: Served | None) -> Served | None:
        """JAX has passed an executable between the ranks, and gives the same again to one that misses."""
        if found and not (found.entry.header and found.entry.header["seen"]["run"] == self._cache.run.shared_id):
            self._request.unserved = {"reason": "other-ranks", "detail": "they have compiled it since"}
            return None
        return found

    def _propose(self, found: Served | None) -> _Decision:
        lender, executable = (self._job.rank, _digest_of(found)) if found else (None, None)
        proposal = _Decision(lender=lender, key=self._request.key, portable=self._portable, executable=executable)
        return _parsed(self._job.board.agree(f"decisions/{self._name}", to_json(proposal)))

    def _await_decision(self) -> _Decision | None:
        board, name = self._job.board, f"decisions/{self._name}"
        if self._sharer is not None and not self._is_sharer:
            # This takes the place of JAX's own wait for that rank.
            decided = board.wait_for(name, distributed.sharing_timeout(), lambda: self._sharer in self._job.absent())
            return _parsed(decided) if decided else None
        if self._sharer is None and not self._absent and self._may_be_anywhere():
            is_last = board.count_in(f"lacking/{self._name}", self._job.rank) >= self._ranks
            if not is_last and (decided := board.wait_for(name, self._job.patience, self._job.absent)):
                return _parsed(decided)
        return self._propose(None)

    def _may_be_anywhere(self) -> bool:
        """If a callback's address is part of the program, no other rank has it, or even knows it by this name."""
        return not self._cache.recorder.compile_callback(self._request)

    def _compile_with_all(self, decision: _Decision, found: Served | None) -> Served | None:
        if self._sharer is not None:
            if decision["key"] != self._request.key:
                return found  # JAX shares under the key, so this rank would wait in vain.
            header = found.entry.header if found and not self._is_sharer else None
            if header and header["seen"]["run"] == self._cache.run.shared_id:
                return found  # It came late, and that is the very executable.
            self._job.shared_by_jax.add(self._request.key)
        self._job.compiled[self._program] += 1
        self._is_together = True
        if found:
            self._request.unserved = {"reason": "other-ranks", "detail": "others had begun to compile it"}
        return None

    def _offer(self, found: Served) -> None:
        entry = found.entry
        is_at_hand = entry.found_in == "cache" and self._cache.is_on_this_machine
        reread = functools.partial(self._cache.read, entry.key)
        self._job.lender.offer(self._name, reread if is_at_hand else lambda: entry)

    def _borrow(self, lender: int, executable: str | None) -> Served | None:
        job, request = self._job, self._request
        candidate = borrow(job.board, self._name, lender, job.rank, job.patience) if lender != job.rank else None
        served = checks.accept(self._cache, request, candidate) if candidate else None
        if served and _digest_of(served) == executable:
            return served
        if served or not candidate:
            request.unserved = {"reason": "other-ranks", "detail": f"rank {lender} had it, and did not pass it on"}
        return None

    def after_hit(self, served: Served) -> None:
        if self._is_sharer and self._absent and self._request.key not in self._job.shared_by_us:
            self._job.shared_by_us.add(self._request.key)
            self._job.board.post_for_jax(self._request.key, distributed.as_shared(served.plain))

    def before_compiling(self) -> None:
        if self._request.key in self._job.shared_by_us or not (self._is_together or self._is_sharer):
            log(f"{short_name(self._request.key)}: not waiting for other ranks")
            distributed.compile_alone(self._request.call, self._request.held)

    @property
    def awaits_sharer(self) -> bool:
        return self._is_together and self._sharer is not None and not self._is_sharer


def _digest_of(served: Served) -> str:
    """Without the compile time, which each rank that stored it has measured for itself."""
    return digest(served.plain[HEADER_BYTES:])


def _dependence(cache: HookedCache, request: Request, is_probe: bool) -> distributed.Dependence | None:
    """What is never stored is a miss on every rank."""
    dependence = distributed.dependence(request.call, request.key, is_probe=is_probe)
    return dependence if dependence and never_stored(cache, request) != "host-callback" else None


def agreement_on(cache: HookedCache, request: Request, *, is_probe: bool = False) -> Agreement | None:
    """None where no rank will wait for another."""
    if cache.job and (dependence := _dependence(cache, request, is_probe)):
        return Agreement(cache.job, cache, request, dependence)
    return None


def cannot_agree(cache: HookedCache, request: Request, *, is_probe: bool = False) -> bool:
    """Every rank then compiles, as if there were no cache."""
    if cache.job or not _dependence(cache, request, is_probe):
        return False
    cause = f"JAX has changed: {problem}" if (problem := distributed.problem()) else "this one is cut off from the rest"
    message = f"the job's ranks cannot agree on what hits ({cause}), so they compile what they need each other for."
    (cache.run.notice if distributed.is_later_rank(request.call) else cache.run.warn)("ranks", message)
    request.unserved = {"reason": "other-ranks", "detail": "they cannot agree on what hits"}
    return True


def _identify(cache: HookedCache, request: Request) -> tuple[str, str]:
    """A name for the program that is the same on every rank, and its portable id."""
    if (hashed := cache.recorder.components(request)) is None:
        return digest(request.key.encode()), request.key
    keys = request.call.keys
    # PGLE has two keys for one module, in the same order on every rank.
    program = [module_of(request.key), hashed.module_digest, list(keys).index(request.key)]
    devices = sorted(device.id for device in keys[request.key].devices)
    chosen = distributed.options_of_program(request.call, hashed.others["compile_options"])
    return digest(to_json([*program, devices, chosen])), portable_id_of(
        request.key, hashed.module_digest, hashed.others
    )


def _parsed(posted: bytes) -> _Decision:
    if (decision := from_json(posted, _Decision)) is None:
        raise BoardError("another rank's decision cannot be read")
    return decision
