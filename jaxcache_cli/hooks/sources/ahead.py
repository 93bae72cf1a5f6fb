"""An entry that another thread has prepared, because the program asked for it last time."""

from __future__ import annotations

from collections.abc import Iterator

from ..ahead.forecasts import Forecasts
from ..request import Candidate, FoundIn, Request


class PreparedAhead:
    is_at_hand = False

    def __init__(self, forecasts: Forecasts, origin: FoundIn, name: str) -> None:
        self._forecasts, self._origin, self.name = forecasts, origin, name

    def find(self, request: Request) -> Iterator[Candidate]:
        if (forecast := self._forecasts.of(request.call.backend)) and (found := forecast.take(self._origin, request)):
            yield found
