"""Sees what a trace prints or logs, and keeps our own extra trace quiet."""

from __future__ import annotations

import builtins
import functools
import logging
import sys
from collections.abc import Callable
from sys import _getframe
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from ..jax.signals import shielded
from .jax import values
from .lookahead import is_only_written_to, variable
from .output import Logged, Printed
from .walk import Intrusion
from .watch_findings import LOG, TraceFindings, is_for_watched

_STREAMS = vars(sys)


class _Stream:
    """Stands for `sys.stdout` or `sys.stderr`, where a trace is about to write to it."""

    def __init__(self, findings: TraceFindings, name: str) -> None:
        self._findings, self._name, self._real = findings, name, _STREAMS[name]

    def _is_kept_quiet(self, text: str | None) -> bool:
        if self._findings.outer is None or not self._findings.is_here():
            return False
        self._findings.output.append(Printed(self._name, text))
        return self._findings.is_halting

    def write(self, text: str) -> object:
        # Under a shield, the stream's own code is no part of the trace.
        return len(text) if type(text) is str and self._is_kept_quiet(text) else shielded(self._real.write, text)

    def flush(self) -> object:
        return None if self._is_kept_quiet(None) else shielded(self._real.flush)


class _Print(Intrusion):
    def __init__(self, watch: OutputWatch, real: Callable[..., None]) -> None:
        self.watch: OutputWatch | None = watch
        """It must let go at the end, since each new thread keeps the `print` of its day."""
        self.real = real
        functools.update_wrapper(self, real)

    def __call__(self, *given: object, file: object = None, **options: Any) -> None:
        if file is None and (watch := self.watch) and watch.findings.is_here():
            stream = watch.findings.guarded(watch.stream_for, "stdout", _getframe(1))
            file = stream if type(stream) is _Stream else None
        self.real(*given, file=file, **options)


class OutputWatch:
    def __init__(self, findings: TraceFindings) -> None:
        self.findings = findings
        self._replaced: list[tuple[object, str, object, object]] = []

    def start(self) -> None:
        make_record = logging.Logger.makeRecord

        def make_noted_record(logger: logging.Logger, *given: Any, **more: Any) -> logging.LogRecord:
            record: logging.LogRecord = shielded(functools.partial(make_record, logger, *given, **more))
            frame = _getframe(1)
            if self.findings.outer and self.findings.is_here() and self.findings.guarded(self._is_to_note, frame):
                try:
                    text = record.getMessage()  # The arguments' own methods run here, as a part of the trace.
                except Exception:
                    text = None
                self.findings.guarded(self._note_record, logger, record, text, frame)
            return record

        self._replaced = [(logging.Logger, "makeRecord", make_record, make_noted_record)]
        if type(real := builtins.print) is BuiltinFunctionType:
            self._replaced.append((builtins, "print", real, _Print(self, real)))
        for owner, name, _, ours in self._replaced:
            setattr(owner, name, ours)

    def stop(self) -> None:
        while self._replaced:
            owner, name, real, ours = self._replaced.pop()
            if isinstance(ours, _Print):
                ours.watch = None
            if vars(owner)[name] is ours:
                setattr(owner, name, real)

    def probes(self) -> dict[CodeType, Callable[[FrameType], object]]:
        return {LOG: self._logging}

    def _is_to_note(self, frame: FrameType) -> bool:
        """Whether this is the trace's own output. A module's is not, since a hit imports that again."""
        findings = self.findings
        if not (is_for_watched(frame) and findings.is_in_trace(frame)):
            return False
        if findings.is_importing(frame) and (findings.is_halting or findings.output):
            findings.refuse("it imports a module that prints or logs", frame)
        return not findings.is_importing(frame)

    def stream_for(self, name: str, frame: FrameType) -> _Stream | None:
        if _STREAMS[name] is None or not self.findings.is_in_trace(frame):
            return None
        if not is_for_watched(frame):
            self.findings.refuse("it has JAX's own code print", frame)
        return _Stream(self.findings, name) if self._is_to_note(frame) else None

    def substitute(self, name: str, frame: FrameType) -> _Stream | None:
        """What a frame is to get for that name of `sys`, if it is a stream that the frame means to write to."""
        is_ours = issubclass(type(builtins.print), Intrusion)
        is_to_write = name in ("stdout", "stderr") and is_ours and is_only_written_to(frame, name)
        return self.stream_for(name, frame) if is_to_write else None

    def _logging(self, frame: FrameType) -> None:
        logger: Any = variable(frame, "self")
        is_noted = "handle" not in vars(logger) and getattr(logger.makeRecord, "__func__", None) is self._replaced[0][3]
        is_known = logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger
        if not (is_noted and is_known) and is_for_watched(frame):
            self.findings.refuse("it logs to a logger of its own making", frame)

    def _note_record(
        self, logger: logging.Logger, record: logging.LogRecord, text: str | None, frame: FrameType
    ) -> None:
        caller: FrameType | None = frame
        while caller and (caller.f_code.co_filename, caller.f_lineno) != (record.pathname, record.lineno):
            caller = caller.f_back
        if caller is None or text is None or record.exc_info or record.stack_info or frame.f_code is not LOG:
            self.findings.refuse("it logs more than a message", frame)
            return
        given: Any = [variable(frame, name) for name in ("args", "extra")]
        args = tuple(str(each) if values.is_transient(type(each)) else each for each in given[0])
        place = caller.f_code, caller.f_lasti
        extra = given[1] and dict(given[1])  # It may be used again, with other values.
        self.findings.output.append(Logged(record.name, record.levelno, record.msg, args, extra, text, *place))
        if self.findings.is_halting:
            _drop(logger, record)
        else:
            self.findings.at_records.note(self.findings.source_in_trace(frame) or "")


def _drop(logger: logging.Logger, ours: logging.LogRecord) -> None:
    """Keep a record that has just been made from the logger's filters and handlers."""

    def handle(record: logging.LogRecord) -> None:
        vars(logger).pop("handle") if record is ours else type(logger).handle(logger, record)

    vars(logger)["handle"] = handle
