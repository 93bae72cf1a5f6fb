"""Whether a compilation is to be stored, and why not, where that is not the cache's own decision."""

from __future__ import annotations

from ..keys.fields import NeverStored
from ..runs.events import NotWriterCause, UnservedReason
from .cache import LEFT_TO_ANOTHER, HookedCache
from .jax import state, versions
from .jax.state import CHECKS_CONTENTS, SIZE_THRESHOLD, TIME_THRESHOLD, setting
from .request import Request, StoreResult

# Where the program's own code shapes an executable, its key may come to stand for another one.
_UNSAFE_TO_STORE: dict[UnservedReason, str] = {
    "custom-pass": "it would be served to programs without that pass",
    "unstable-pointer": "a callback's address in its key may come to be another's",
}


def _not_writer(cause: NotWriterCause) -> StoreResult:
    return StoreResult("not-writer", cause)


def never_stored(cache: HookedCache, request: Request) -> NeverStored | None:
    """Why this program will not be stored, however long it takes to compile."""
    callbacks = request.call.callbacks
    if callbacks is None and request.record:
        callbacks = request.record.facts["callbacks"]
    if callbacks and not versions.stores_callbacks():
        return "host-callback"
    if state.rank() != 0 and cache.job is None:
        return "not-writer"
    return "read-only" if cache.is_read_only else None


def refusal(request: Request) -> StoreResult | None:
    """Why we do not store it, though JAX would."""
    if request.unserved and request.unserved["reason"] == "load-crashed":
        return StoreResult("kept", "a new entry would most likely crash as well")
    harm = _UNSAFE_TO_STORE.get(request.unserved["reason"]) if request.unserved else None
    return StoreResult("failed", harm) if harm else request.ban


def may_put_for_jax(cache: HookedCache, request: Request) -> bool:
    """Whether JAX's own rules would store it, but for the one that only process 0 writes."""
    is_slow_enough = (request.compile_seconds or 0) >= setting(TIME_THRESHOLD, 0)
    is_allowed = request.has_reached_store and is_slow_enough and not never_stored(cache, request)
    return is_allowed and not refusal(request)


def why_not_put(cache: HookedCache, request: Request) -> StoreResult:
    """Why JAX handed us nothing to store, which it does not say."""
    seconds = request.compile_seconds
    least_seconds, least_bytes = setting(TIME_THRESHOLD, 0), setting(SIZE_THRESHOLD, 0)
    if request.unserved and cache.has(request.key):
        return StoreResult("kept", "its key holds an entry already")
    if (reason := never_stored(cache, request)) == "not-writer":
        return _not_writer("changed-jax" if versions.job_problem() else "no-client")
    if reason:
        return StoreResult(reason)
    if state.rank() != 0 and not request.has_reached_store:
        if setting(CHECKS_CONTENTS):
            return StoreResult("failed", f"with {CHECKS_CONTENTS} only process 0 writes")
        return _not_writer("own-cache")
    if seconds is None:
        return StoreResult("failed", "it did not compile")
    if seconds < least_seconds:
        return StoreResult("below-threshold", f"{TIME_THRESHOLD}={least_seconds:g}")
    if not request.has_reached_store and cache.has(request.key):
        return StoreResult("stored")
    if state.rank() != 0 and (refused := refusal(request)):
        return refused
    if request.is_keeper is False:
        return LEFT_TO_ANOTHER
    if least_bytes > 0:
        return StoreResult("below-threshold", f"{SIZE_THRESHOLD}={least_bytes}")
    if request.has_reached_store:
        return StoreResult("failed", "JAX could not serialize it")
    return StoreResult("failed", "JAX has a cache object that is not jaxcache's, and that did not store it here")
