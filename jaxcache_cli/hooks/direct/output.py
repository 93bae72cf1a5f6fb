"""What a trace prints or logs, as it is stored, and as a hit says it again."""

from __future__ import annotations

import logging
import sys
from types import CodeType
from typing import Any, NamedTuple

from ..capture.introspection import nested_code
from .allowlist import RefusalError
from .fingerprint import TraceFingerprint
from .serialization import ValueDecoder, ValueEncoder
from .walk import code_digest


class Printed(NamedTuple):
    stream: str
    """Its name in `sys`."""
    text: str | None
    """None for a flush."""

    def repeat(self) -> None:
        if (stream := getattr(sys, self.stream)) is not None:
            stream.flush() if self.text is None else stream.write(self.text)


class Logged(NamedTuple):
    logger: str
    level: int
    message: object
    args: tuple[object, ...]
    extra: dict[str, object] | None
    text: str
    """What the message and the arguments came to, which is not stored."""
    code: CodeType
    offset: int
    """Of the call, whose line may move without changing the fingerprint."""

    def repeat(self) -> None:
        logger, code = logging.getLogger(self.logger), self.code
        line = next(line for start, end, line in code.co_lines() if start <= self.offset < end) or 0
        given = self.level, code.co_filename, line, self.message, self.args, None, code.co_name, self.extra
        logger.handle(logger.makeRecord(logger.name, *given))


def encode_output(said: Printed | Logged, encoder: ValueEncoder) -> list[Any]:
    if isinstance(said, Printed):
        return [said.stream, None if said.text is None else encoder.message(said.text)]
    code = said.code.co_qualname, code_digest(said.code).hex()
    if logging.LogRecord("", 0, "", 0, said.message, said.args, None).getMessage() != said.text:
        raise RefusalError("it logs a value, and then changes that")
    parts = (
        encoder.message(each) if type(each) is str else encoder.encode(each) for each in (said.message, *said.args)
    )
    try:
        return [said.logger, said.level, ["tuple", *parts], encoder.encode(said.extra), *code, said.offset]
    except RefusalError:
        raise RefusalError("it logs a string or an object that it made while tracing") from None


def decode_output(data: list[Any], decoder: ValueDecoder, fingerprint: TraceFingerprint) -> Printed | Logged:
    if len(data) == 2:
        return Printed(data[0], decoder.decode(data[1]))
    logger, level, parts, extra, name, digest, offset = data
    named = (code for outer in fingerprint.codes for code in nested_code(outer) if code.co_qualname == name)
    if (code := next((code for code in named if code_digest(code).hex() == digest), None)) is None:
        raise RefusalError(f"it logs from {name}, whose code a hit could not find")
    message, *args = decoder.decode(parts)
    return Logged(logger, level, message, tuple(args), decoder.decode(extra), "", code, offset)
