"""Worker tasks for the functions and Exported artifacts of a warm spec."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator

from ...encoding import Json
from ...errors import JaxCacheError
from ...hooks import start
from ...hooks.jax.compiling import compile_afresh
from ...hooks.jax.state import ENABLED, SIZE_THRESHOLD, TIME_THRESHOLD
from ...hooks.request import Request
from ...hooks.session import Session
from ..main import describe_error
from .probe import apply_config
from .targets import MistakeError, prepare

_HAS_CALLBACK = {"status": "skipped", "reason": "this JAX never stores a program with a host callback"}
_entered: set[str] = set()


def _enter(folder: str, config: Json) -> None:
    """Once for a worker: the user's module may change a setting as it is imported, just as in the real program."""
    if folder not in _entered:
        sys.path.insert(0, folder)
        apply_config(config)
        _entered.add(folder)


def validate(folder: str, config: Json, item: Json, cases: list[Json]) -> Iterator[Json]:
    """Yield the spec's mistake, if it has one. A failure of the user's code is left for `warm` to report."""
    _enter(folder, {**config, ENABLED: False})
    try:
        for case in cases:
            prepare(item, case)
    except MistakeError as mistake:
        yield {"mistake": str(mistake)}


def hooked_session() -> Session:
    """Warming is a request to store, so JAX's thresholds do not apply."""
    importlib.import_module("jax")
    session: Session = start.in_charge().install()
    apply_config({TIME_THRESHOLD: 0.0, SIZE_THRESHOLD: 0})
    return session


def compile_once(session: Session, compile_now: Callable[[], object]) -> Json:
    """Run one compilation, and say what became of it."""
    requests: list[Request] = []
    session.on_request = requests.append
    try:
        compile_now()
    finally:
        session.on_request = None
    if not requests:
        raise JaxCacheError("JAX did not use the cache: it is disabled, or this backend has none.")
    request = requests[-1]
    found = {"key": request.key, "seconds": request.compile_seconds}
    if request.is_hit or request.outcome == "stored":
        return found | {"status": "cached" if request.is_hit else "compiled"}
    if request.outcome == "host-callback":
        return found | _HAS_CALLBACK
    return found | {"status": "failed", "reason": f"not stored: {request.outcome}, {request.detail or 'see the docs'}"}


def warm(folder: str, config: Json, item: Json, case: Json, check: bool) -> Iterator[Json]:
    session = hooked_session()
    _enter(folder, config)
    function, pairs = prepare(item, case)
    for pair in pairs():
        try:
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], dict)):
                raise JaxCacheError(f"{item['inputs']} must yield (args, kwargs) pairs.")
            lowered = function.lower(*pair[0], **pair[1])
            found = start.in_charge().preview(lowered)
            if found["not_stored"] == "host-callback":
                yield _HAS_CALLBACK
            elif check:
                yield {"status": "cached" if found["exact"] else "missing", "key": found["key"]}
            else:
                yield compile_once(session, compile_afresh(lowered))
        except Exception as error:
            yield {"status": "failed", "reason": describe_error(error)}
