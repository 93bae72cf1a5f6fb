"""Tells loading ahead where the program has got to, and what to load next time."""

from __future__ import annotations

from ..ahead.forecasts import Forecasts
from ..request import Request
from .base import Listener


class TellForecast(Listener):
    def __init__(self, forecasts: Forecasts) -> None:
        self._forecasts = forecasts

    def began(self, request: Request) -> None:
        if forecast := self._forecasts.of(request.call.backend):
            forecast.began(request)

    def hit(self, request: Request) -> None:
        if forecast := self._forecasts.of(request.call.backend):
            forecast.ended(request)

    missed = hit
