"""The tasks for the functions and Exported artifacts of a warm spec."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

from ...debug import log_swallowed
from ...errors import JaxCacheError
from ...hooks import start
from ...hooks.jax.call import why_uncached
from ...hooks.jax.compiling import compile_afresh
from ...hooks.jax.state import ENABLED, SIZE_THRESHOLD, TIME_THRESHOLD, get_backend
from ...hooks.listeners.base import Listener
from ...hooks.request import Request
from ...hooks.session import Session
from ...keys.record import Record
from ..protocol import Mistake, Settings, ValidateArguments, WarmArguments, Warmed
from .setting_up import apply_config, describe_error, import_jax
from .targets import MistakeError, prepare

_HAS_CALLBACK = Warmed(status="skipped", reason="this JAX never stores a program with a host callback")
_entered: set[str] = set()


def _enter(folder: str, config: Settings) -> None:
    """Once for a worker: the user's module may change a setting as it is imported, just as in the real program."""
    if folder not in _entered:
        sys.path.insert(0, folder)
        apply_config(config)
        _entered.add(folder)


def validate(asked: ValidateArguments) -> Iterator[Mistake]:
    """A failure of the user's code is no mistake of the spec's, and is left for `warm` to report."""
    _enter(asked["folder"], {**asked["config"], ENABLED: False})
    try:
        for case in asked["cases"]:
            prepare(asked["item"], case)
    except MistakeError as mistake:
        yield {"mistake": str(mistake)}


def hooked_session() -> Session:
    """Warming asks for everything to be stored, so JAX's thresholds do not apply."""
    import_jax()
    session: Session = start.in_charge().install()
    apply_config({TIME_THRESHOLD: 0.0, SIZE_THRESHOLD: 0})
    return session


class _LastRequest(Listener):
    def __init__(self, replayed: Record | None) -> None:
        self._replayed = replayed
        self.request: Request | None = None

    def began(self, request: Request) -> None:
        request.replayed = self._replayed

    def hit(self, request: Request) -> None:
        self.request = request

    missed = hit


def compile_once(session: Session, compile_now: Callable[[], object], replayed: Record | None = None) -> Warmed:
    """Run one compilation, and say what became of it."""
    with session.listening(last := _LastRequest(replayed)):
        compile_now()
    if (request := last.request) is None:
        raise JaxCacheError(f"{why_uncached(get_backend())}.")
    found = Warmed(status="cached" if request.is_hit else "compiled", key=request.key, seconds=request.compile_seconds)
    if request.is_hit or request.outcome == "stored":
        return found
    if request.outcome == "host-callback":
        return found | _HAS_CALLBACK
    return found | {"status": "failed", "reason": f"not stored: {request.outcome}, {request.detail or 'see the docs'}"}


def warm(asked: WarmArguments) -> Iterator[Warmed]:
    session = hooked_session()
    _enter(asked["folder"], asked["config"])
    function, pairs = prepare(asked["item"], asked["case"])
    for pair in pairs():
        try:
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], dict)):
                raise JaxCacheError(f"{asked['item']['inputs']} must yield (args, kwargs) pairs.")
            lowered = function.lower(*pair[0], **pair[1])
            found = start.in_charge().preview(lowered)
            if found["not_stored"] == "host-callback":
                yield _HAS_CALLBACK
            elif asked["check"]:
                yield {"status": "cached" if found["exact"] else "missing", "key": found["key"]}
            else:
                yield compile_once(session, compile_afresh(lowered))
        except Exception as error:
            log_swallowed(error)
            yield {"status": "failed", "reason": describe_error(error)}
