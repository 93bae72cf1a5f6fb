"""Brings the ranks of a job to one decision, where some of them hitting would leave the others waiting.

The decision is one value, which the first rank to know posts: that it has the entry, or that all are to compile. A rank
with the entry waits for nobody. One that cannot do as was decided compiles in a way that needs no other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

from ...debug import log
from ...encoding import digest, to_json
from ...formats.entry import HEADER_BYTES
from ...keys.names import module_of, short_name
from ...keys.rekey import portable_id_of
from ...runs.context import RunContext
from ...schema import from_json
from ...words import ranks_named
from ..capture.recorder import Recorder
from ..jax import distributed, versions
from ..jax.call import Call
from ..jax.kv_store import CoordinationError
from ..request import Candidate, Request, Served, StoreResult
from .job import DistributedJob
from .peer_transfer import Fetch, receive


class _Decision(TypedDict):
    lender: int | None
    """The rank that has the entry. None if all are to compile."""
    key: str
    portable: str
    """Both are the deciding rank's. Another may have other keys for the same program."""
    executable: str | None
    """A digest of the lender's. Two compilations under one key may order their collectives differently."""


class Agreement:
    """One rank's part in the decision on one request."""

    def __init__(
        self, job: DistributedJob, recorder: Recorder, request: Request, dependence: distributed.Dependence
    ) -> None:
        self._job, self._recorder, self._request = job, recorder, request
        self._ranks, self._sharer = dependence
        self._is_sharer = self._sharer == job.rank
        self._is_together = False
        self._absent: set[int] = set()
        self._program, self._portable = _identify(recorder, request)
        self._name = f"{self._program}-{job.compiled[self._program]}"
        self.is_hit_decided = False

    def check_ranks(self) -> StoreResult | None:
        """Find out which ranks lack the hooks. Return why nothing may be stored, if that follows.

        Such a rank decides alone. It can be matched only by doing as it does, and storing nothing.
        """
        self._absent = self._job.absent()
        if self._absent and self._job.claims_task("warn-of-absent"):
            problem = f"the hooks or the cache are off on {ranks_named(self._absent)}"
            self._job.run.warn("ranks", f"{problem}, so the job cannot agree on what hits. Turn them on everywhere.")
        return StoreResult("not-writer", "without-hooks") if self._absent and self._sharer is None else None

    def settle(
        self, found: Served | None, accept: Callable[[Candidate], Served | None], reread: Callable[[Candidate], Fetch]
    ) -> Served | str | None:
        """What this rank is to load, given what it has found for itself, or why the others keep it from hitting.

        `accept` checks an entry from another rank, and `reread` gives a way to read ours when another asks for it.
        """
        job = self._job
        if self._sharer in self._absent:
            return found  # That rank may have hit, and then shares nothing.
        if self._sharer is not None and self._request.key in job.shared_by_jax:
            self._is_together = True
            # JAX has passed an executable between the ranks, and gives the same again to one that misses.
            return "they have compiled it since" if found and not self._is_of_this_job(found) else found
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
                job.sender.offer(self._name, reread(found.entry))
            return found
        candidate = receive(job.kv_store, self._name, lender, job.rank, job.timeout) if lender != job.rank else None
        if candidate and ((served := accept(candidate)) is None or _digest_of(served) == decision["executable"]):
            return served
        return f"rank {lender} had it, and did not pass it on"

    def _is_of_this_job(self, found: Served) -> bool:
        return bool(found.entry.header and found.entry.header["seen"]["run"] == self._job.run.shared_id)

    def _propose(self, found: Served | None) -> _Decision:
        lender, executable = (self._job.rank, _digest_of(found)) if found else (None, None)
        proposal = _Decision(lender=lender, key=self._request.key, portable=self._portable, executable=executable)
        return _parsed(self._job.kv_store.agree(f"decisions/{self._name}", to_json(proposal)))

    def _await_decision(self) -> _Decision | None:
        kv_store, name = self._job.kv_store, f"decisions/{self._name}"
        if self._sharer is not None and not self._is_sharer:
            # This takes the place of JAX's own wait for that rank.
            decided = kv_store.wait_for(name, distributed.sharing_timeout(), lambda: self._sharer in self._job.absent())
            return _parsed(decided) if decided else None
        # If a callback's address is part of the program, no other rank has it, or even knows it by this name.
        if self._sharer is None and not self._absent and not self._recorder.compile_callback(self._request):
            is_last = kv_store.count_in(f"lacking/{self._name}", self._job.rank) >= self._ranks
            if not is_last and (decided := kv_store.wait_for(name, self._job.timeout, self._job.absent)):
                return _parsed(decided)
        return self._propose(None)

    def _compile_with_all(self, decision: _Decision, found: Served | None) -> Served | str | None:
        if self._sharer is not None:
            if decision["key"] != self._request.key:
                return found  # JAX shares under the key, so this rank would wait in vain.
            if found and not self._is_sharer and self._is_of_this_job(found):
                return found  # It came late, and that is the very executable.
            self._job.shared_by_jax.add(self._request.key)
        self._job.compiled[self._program] += 1
        self._is_together = True
        return "others had begun to compile it" if found else None

    def after_hit(self, served: Served) -> None:
        """Pass the executable to the ranks without the hooks, which wait for this one to compile it."""
        if self._is_sharer and self._absent and self._request.key not in self._job.shared_by_us:
            self._job.shared_by_us.add(self._request.key)
            self._job.kv_store.post_for_jax(self._request.key, versions.compress_as_stock(served.plain[HEADER_BYTES:]))

    @property
    def must_compile_alone(self) -> bool:
        return self._request.key in self._job.shared_by_us or not (self._is_together or self._is_sharer)

    @property
    def compiles_with_all(self) -> bool:
        return self._is_together and self._sharer is None

    @property
    def awaits_sharer(self) -> bool:
        return self._is_together and self._sharer is not None and not self._is_sharer


def _digest_of(served: Served) -> str:
    """A digest of the executable, without the compile time, which each rank has measured for itself."""
    return digest(served.plain[HEADER_BYTES:])


def report_no_agreement(run: RunContext, call: Call) -> None:
    cause = (
        f"JAX has changed: {problem}" if (problem := versions.job_problem()) else "this one is cut off from the rest"
    )
    message = f"the job's ranks cannot agree on what hits ({cause}), so they compile what they need each other for."
    (run.notice if distributed.is_later_rank(call) else run.warn)("ranks", message)


def _identify(recorder: Recorder, request: Request) -> tuple[str, str]:
    """A name for the program that is the same on every rank, and its portable id."""
    if (hashed := recorder.components(request)) is None:
        return digest(request.key.encode()), request.key
    keys = request.call.keys
    # PGLE has two keys for one module, in the same order on every rank.
    program = [module_of(request.key), hashed.module_digest, list(keys).index(request.key)]
    devices = sorted(device.id for device in keys[request.key].devices)
    chosen = distributed.options_of_program(request.call, hashed.others["compile_options"])
    portable = portable_id_of(request.key, hashed.module_digest, hashed.others)
    return digest(to_json([*program, devices, chosen])), portable


def _parsed(posted: bytes) -> _Decision:
    if (decision := from_json(posted, _Decision)) is None:
        raise CoordinationError("another rank's decision cannot be read")
    return decision
