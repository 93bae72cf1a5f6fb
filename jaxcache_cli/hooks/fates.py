"""Why a compilation is not stored, where that is not the cache's own decision."""

from __future__ import annotations

from ..keys.fields import NeverStored
from ..runs.events import NotWriterCause, UnservedReason
from .caches.base import LEFT_TO_ANOTHER, HookedCache
from .jax import distributed, state
from .jax.state import CHECKS_CONTENTS, SIZE_THRESHOLD, TIME_THRESHOLD, setting
from .request import Fate, Request

# Where the program's own code shapes an executable, its key may come to stand for another one.
_UNSAFE_TO_STORE: dict[UnservedReason, str] = {
    "custom-pass": "it would be served to programs without that pass",
    "unstable-pointer": "a callback's address in its key may come to be another's",
}


def not_writer(cause: NotWriterCause) -> Fate:
    return Fate("not-writer", cause)


def never_stored(cache: HookedCache, request: Request) -> NeverStored | None:
    """Why this program will not be stored, however long it takes to compile."""
    callbacks = request.call.callbacks
    if callbacks is None and request.record:
        callbacks = request.record.facts["callbacks"]
    if callbacks and not state.stores_callbacks():
        return "host-callback"
    if state.rank() != 0 and cache.job is None:
        return "not-writer"
    return "read-only" if cache.is_read_only else None


def refusal(request: Request) -> Fate | None:
    """JAX would store it, and we do not."""
    if request.unserved and request.unserved["reason"] == "load-crashed":
        return Fate("kept", "a new entry would most likely crash as well")
    harm = _UNSAFE_TO_STORE.get(request.unserved["reason"]) if request.unserved else None
    return Fate("failed", harm) if harm else request.ban


def is_ours_to_put(cache: HookedCache, request: Request) -> bool:
    """JAX's own rules, but for that on process 0."""
    is_slow_enough = (request.compile_seconds or 0) >= setting(TIME_THRESHOLD, 0)
    is_allowed = request.has_reached_store and is_slow_enough and not never_stored(cache, request)
    return is_allowed and not refusal(request) and cache.offer_to_store(request)


def without_put(cache: HookedCache, request: Request) -> Fate:
    """JAX handed us nothing, and does not say why."""
    seconds = request.compile_seconds
    least_seconds, least_bytes = setting(TIME_THRESHOLD, 0), setting(SIZE_THRESHOLD, 0)
    if request.unserved and cache.has(request.key):
        return Fate("kept", "its key holds an entry already")
    if (reason := never_stored(cache, request)) == "not-writer":
        return not_writer("changed-jax" if distributed.problem() else "no-client")
    if reason:
        return Fate(reason)
    if state.rank() != 0 and not request.has_reached_store:
        is_checking = setting(CHECKS_CONTENTS)
        return (
            Fate("failed", f"with {CHECKS_CONTENTS} only process 0 writes") if is_checking else not_writer("own-cache")
        )
    if seconds is None:
        return Fate("failed", "it did not compile")
    if seconds < least_seconds:
        return Fate("below-threshold", f"{TIME_THRESHOLD}={least_seconds:g}")
    if not request.has_reached_store and cache.has(request.key):
        return Fate("stored")
    if state.rank() != 0 and (refused := refusal(request)):
        return refused
    if request.is_keeper is False:
        return LEFT_TO_ANOTHER
    if least_bytes > 0:
        return Fate("below-threshold", f"{SIZE_THRESHOLD}={least_bytes}")
    if request.has_reached_store:
        return Fate("failed", "JAX could not serialize it")
    return Fate("failed", "JAX has a cache object that is not jaxcache's, and that did not store it here")
