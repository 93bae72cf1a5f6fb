"""Gives a request its components and its record, when somebody needs them. A plain hit needs neither."""

from __future__ import annotations

from ...clock import time
from ...keys.fields import Provenance
from ...keys.record import Components, Record
from ...runs.context import RunContext
from ..faults import failing_open
from ..jax import state, versions
from ..request import Request


class Recorder:
    def __init__(self, run: RunContext, place: str) -> None:
        self._run, self._place = run, place

    def components(self, request: Request) -> Components | None:
        if versions.supports("keys") and (computed := request.call.keys.get(request.key)):
            with failing_open(self._run, self._place):
                return computed.components
        return None

    def record(self, request: Request) -> Record | None:
        if not request.has_tried_recording and self.components(request):
            with failing_open(self._run, self._place):
                from .record import make_record

                request.record_once(lambda: make_record(request.call, request.key, self._seen_now(), request.replayed))
        return request.record

    def compile_callback(self, request: Request) -> str | None:
        if request.call.has_bytecode:
            return request.call.compile_callback
        return record.facts.get("compile_callback") if (record := self.record(request)) else None

    def _seen_now(self) -> Provenance:
        now, run, process = time.time(), self._run.shared_id, self._run.journal.id
        seen = Provenance(time=now, first=now, run=run, process=process, rank=state.rank())
        return {**seen, "outcome": "stored", "detail": None, "project": self._run.project}
