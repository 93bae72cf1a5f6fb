"""Turns direct mode on and off. A process that does not ask for it imports no more than this."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import JaxCacheError
from ...runs.direct import unmatched
from ...runs.events import DirectOff
from ...settings import direct_minimum

if TYPE_CHECKING:
    from .mode import DirectMode
    from .process import DirectHost


class DirectSwitch:
    def __init__(self, host: DirectHost) -> None:
        self._host = host
        self._mode: DirectMode | None = None

    def apply(self, patterns: tuple[str, ...], *, is_checking: bool) -> None:
        """Take the functions that match from now on. JAX must have been imported."""
        if patterns and self._mode is None:
            self._start()
        if self._mode:
            self._mode.patterns, self._mode.shared.is_checking = patterns, is_checking
            self._mode.shared.minimum = 0.0 if is_checking else direct_minimum()

    def _start(self) -> None:
        from .jax.jit_call import why_broken, why_not_offered

        not_offered = why_not_offered()
        if not (reason := not_offered or why_broken()):
            from .mode import DirectMode

            try:
                self._mode = DirectMode(self._host)
                return
            except JaxCacheError as error:
                reason = str(error)
        message, is_offered = f"direct mode is off, because {reason}.", not_offered is None
        notice = DirectOff(event="notice", kind="direct-off", message=message, reason=reason, is_offered=is_offered)
        self._host.run.warn_of(notice)

    def warn_of_unmatched(self, patterns: tuple[str, ...]) -> None:
        if self._mode and (message := unmatched(patterns, self._mode.called)):
            self._host.run.warn("direct-unmatched", message)

    def turn_off(self) -> None:
        if self._mode:
            self._mode.close()
            self._mode = None
