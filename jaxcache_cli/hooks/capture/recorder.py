"""Gives a request its components and its record, when somebody needs them. A plain hit needs neither."""

from __future__ import annotations

from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

from ...clock import time
from ...debug import swallowing
from ...keys.fields import Provenance
from ...keys.record import Components, Record
from ...runs.context import RunContext
from ..faults import failing_open
from ..jax import state, versions
from ..request import Request


class _Pending:
    """A record that another thread may still be making."""

    def __init__(self, make: Callable[[], Record], guard: failing_open, *, is_waiting: bool) -> None:
        self._guard, self._making = guard, allocate_lock()
        self._record: Record | None = None
        self._error: Exception | None = None
        self._making.acquire()
        if not is_waiting:
            with swallowing(RuntimeError):  # No thread can start.
                # A `Thread` would run at once, and keep the GIL from the compilation that it is to overlap.
                start_new_thread(self._make, (make,))
                return
        self._make(make)

    def _make(self, make: Callable[[], Record]) -> None:
        try:
            self._record = make()
        except Exception as error:
            self._error = error
        finally:
            self._making.release()

    def get(self) -> Record | None:
        with self._making:
            error, self._error = self._error, None
        if error:
            self._guard.report(error)
        return self._record


class Recorder:
    def __init__(self, run: RunContext, place: str) -> None:
        self._run, self._place = run, place

    def components(self, request: Request) -> Components | None:
        if versions.supports("keys") and (computed := request.call.keys.get(request.key)):
            with failing_open(self._run, self._place):
                return computed.components
        return None

    def record(self, request: Request) -> Record | None:
        self.begin(request, is_waiting=True)
        return request.record

    def begin(self, request: Request, *, is_waiting: bool = False) -> None:
        """Start on its record. Another thread finishes that while XLA compiles, unless the caller `is_waiting`."""
        if request.get_record is None and self.components(request):
            guard = failing_open(self._run, self._place)

            def begin() -> Callable[[], Record | None]:
                from .record import begin_record

                finish = begin_record(request.call, request.key, self._seen_now(), request.replayed)
                return _Pending(finish, guard, is_waiting=is_waiting).get

            with guard:
                request.record_once(begin)

    def compile_callback(self, request: Request) -> str | None:
        if request.call.has_bytecode:
            return request.call.compile_callback
        return record.facts.get("compile_callback") if (record := self.record(request)) else None

    def _seen_now(self) -> Provenance:
        now, run, process = time.time(), self._run.shared_id, self._run.journal.id
        seen = Provenance(time=now, first=now, run=run, process=process, rank=state.rank())
        return {**seen, "outcome": "stored", "detail": None, "project": self._run.project}
