"""Failing open: whatever goes wrong in a cache costs a warning, and never reaches the program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..debug import log_swallowed
from ..errors import JaxCacheError
from ..runs.context import RunContext
from .jax import signals, versions
from .jax.names import UnrecognisedError
from .jax.versions import Losses


def report_losses(run: RunContext, lost: Losses) -> None:
    run.warn_of({"event": "notice", "kind": "degraded", "message": versions.describe(lost), "lost": sorted(lost)})


@contextlib.contextmanager
def failing_open(run: RunContext, place: str = "the cache") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        signals.carry_on()
        log_swallowed(error)
        if isinstance(error, UnrecognisedError):
            # Only a key shows this, so it could not be known at the start.
            report_losses(run, versions.without_keys(str(error)))
        elif isinstance(error, OSError):
            run.warn("fault", f"cannot use {place}: {error.strerror or error}. The program goes on.")
        else:
            problem = error if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {error}"
            run.warn("fault", f"the cache failed ({problem}). The program goes on.")
