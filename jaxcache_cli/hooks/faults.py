"""Failing open: whatever goes wrong in a cache costs a warning, and never reaches the program."""

from __future__ import annotations

from ..debug import log_swallowed
from ..errors import JaxCacheError
from ..runs.context import RunContext
from .jax import signals, versions
from .jax.names import UnrecognisedError
from .jax.versions import Losses


def report_losses(run: RunContext, lost: Losses) -> None:
    run.warn_of({"event": "notice", "kind": "degraded", "message": versions.describe(lost), "lost": sorted(lost)})


class failing_open:
    """A context that turns an error into a warning. It can be entered again, and by any thread."""

    def __init__(self, run: RunContext, place: str = "the cache") -> None:
        self._run, self._place = run, place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.report(error)
        return True

    def report(self, error: Exception) -> None:
        signals.carry_on()
        log_swallowed(error)
        if isinstance(error, UnrecognisedError):
            # Only a key shows this, so it could not be known at the start.
            report_losses(self._run, versions.without_keys(str(error)))
        elif isinstance(error, OSError):
            self._run.warn("fault", f"cannot use {self._place}: {error.strerror or error}. The program goes on.")
        else:
            problem = error if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {error}"
            self._run.warn("fault", f"the cache failed ({problem}). The program goes on.")
