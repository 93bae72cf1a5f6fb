"""Turns direct mode on and off. A process that does not ask for it imports no more than this."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import JaxCacheError
from ...runs.direct import unmatched

if TYPE_CHECKING:
    from .mode import DirectMode, Host


class DirectSwitch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._mode: DirectMode | None = None

    def apply(self, patterns: tuple[str, ...], *, is_checking: bool) -> None:
        """Once JAX has been imported."""
        if patterns and self._mode is None:
            try:
                self._mode = self._start()
            except JaxCacheError as error:
                self._host.run.warn("direct-off", f"direct mode is off, because {error}.")
        if self._mode:
            self._mode.patterns, self._mode.is_checking = patterns, is_checking

    def _start(self) -> DirectMode:
        from ..jax.direct import support

        if problem := support.problem():
            raise JaxCacheError(problem)
        from .mode import DirectMode

        return DirectMode(self._host)

    def warn_of_unmatched(self, patterns: tuple[str, ...]) -> None:
        if self._mode and (message := unmatched(patterns, self._mode.called)):
            self._host.run.warn("direct-unmatched", message)

    def turn_off(self) -> None:
        if self._mode:
            self._mode.close()
            self._mode = None
