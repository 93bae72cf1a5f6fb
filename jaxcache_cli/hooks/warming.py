"""Worker tasks for the functions and Exported artifacts of a warm spec."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import JaxCacheError
from ..keys.record import Json
from . import jax_internals, start
from .arguments import abstract
from .probing import apply_config
from .request import SIZE_THRESHOLD, TIME_THRESHOLD, Request
from .session import Session
from .worker import describe_error

Case = tuple[tuple[Any, ...], dict[str, Any]]


class _MistakeError(JaxCacheError):
    """The spec is wrong, as against the user's code failing."""


def _resolve(reference: str, field: str) -> Any:
    module, _, path = reference.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise _MistakeError(f"{field}: there is no module {module!r} in the spec's folder or installed.") from None
        raise
    for name in path.split("."):
        if not hasattr(found, name):
            raise _MistakeError(f"{field}: {module} has no {path!r}.")
        found = getattr(found, name)
    if not callable(found):
        raise _MistakeError(f"{field}: {reference} is a {type(found).__name__}, not a function.")
    return found


def _jitted(item: Json) -> Any:
    target, options = _resolve(item["target"], "target"), item["jit"]
    if hasattr(target, "lower"):
        if options:
            raise _MistakeError(f"{next(iter(options))}: the target is jitted already, and has its own options.")
        return target
    for field, value in options.items():
        try:
            sys.modules["jax"].jit(target, **{field: value})
        except (TypeError, ValueError) as error:
            raise _MistakeError(f"{field}: {error}") from None
    try:
        return sys.modules["jax"].jit(target, **options)
    except ValueError as error:
        raise _MistakeError(f"{' and '.join(options)}: {error}") from None


def _check_binding(function: Any, args: list[Any], kwargs: Json) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    field = "kwargs"
    try:
        signature.bind_partial(**kwargs)
        field = "args"
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise _MistakeError(f"{field}: {error}. The function takes {signature}.") from None


def _written_case(function: Any, case: Json) -> Case:
    args, kwargs = case["args"], case["kwargs"]
    _check_binding(function, args, kwargs)
    statics = jax_internals.static_parameters(function)
    try:
        return (
            tuple(
                abstract(value, f"args[{i}]", is_static=statics and (i in statics[0] or i - len(args) in statics[0]))
                for i, value in enumerate(args)
            ),
            {
                name: abstract(value, f"kwargs.{name}", is_static=statics and name in statics[1])
                for name, value in kwargs.items()
            },
        )
    except JaxCacheError as error:
        raise _MistakeError(str(error)) from None


def _exported(item: Json, case: Json) -> tuple[Any, Case]:
    jax, export = sys.modules["jax"], importlib.import_module("jax.export")
    with open(item["path"], "rb") as file:
        exported = export.deserialize(bytearray(file.read()))
    function = jax.jit(exported.call)
    if case["args"] or case["kwargs"]:
        args, kwargs = _written_case(function, case)
        given = len(jax.tree_util.tree_leaves((args, kwargs)))
        if given != len(exported.in_avals):
            raise _MistakeError(f"args: {given} arrays are given, and the artifact takes {len(exported.in_avals)}.")
        return function, (args, kwargs)
    for value in exported.in_avals:
        if not all(isinstance(size, int) for size in value.shape):
            raise _MistakeError(f"args: needed, because the artifact has the symbolic shape {value.str_short()}.")
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in exported.in_avals]
    args, kwargs = jax.tree_util.tree_unflatten(exported.in_tree, shapes)
    return function, (args, kwargs)


def _prepare(item: Json, case: Json) -> tuple[Any, Callable[[], Any]]:
    """Return the jitted function, and a way to get its (args, kwargs) pairs."""
    if item["kind"] == "exported":
        function, pair = _exported(item, case)
        return function, lambda: [pair]
    function = _jitted(item)
    if item["inputs"]:
        return function, _resolve(item["inputs"], "inputs")
    pair = _written_case(function, case)
    return function, lambda: [pair]


def _enter(folder: str, config: Json) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
        apply_config(config)


def validate(folder: str, config: Json, item: Json, cases: list[Json]) -> Iterator[Json]:
    """Yield the spec's mistake, if it has one. A failure of the user's code is left for `warm` to report."""
    _enter(folder, {**config, "jax_enable_compilation_cache": False})
    try:
        for case in cases:
            _prepare(item, case)
    except _MistakeError as mistake:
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
        raise JaxCacheError("JAX did not use the cache: it is disabled, or this JAX is not one that we recognise.")
    request = requests[-1]
    found = {"key": request.key, "seconds": request.compile_seconds}
    if request.is_hit or request.outcome == "stored":
        return found | {"status": "cached" if request.is_hit else "compiled"}
    if request.outcome == "host-callback":
        return found | {"status": "skipped", "reason": "this JAX never stores a program with a host callback"}
    return found | {"status": "failed", "reason": f"not stored: {request.outcome}, {request.detail or 'see the docs'}"}


def warm(folder: str, config: Json, item: Json, case: Json, check: bool) -> Iterator[Json]:
    session = hooked_session()
    _enter(folder, config)
    function, pairs = _prepare(item, case)
    for pair in pairs():
        try:
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], dict)):
                raise JaxCacheError(f"{item['inputs']} must yield (args, kwargs) pairs.")
            lowered = function.lower(*pair[0], **pair[1])
            found = start.in_charge().preview(lowered)
            if found["not_stored"] == "host-callback":
                yield {"status": "skipped", "reason": "this JAX never stores a program with a host callback"}
            elif check:
                yield {"status": "cached" if found["exact"] else "missing", "key": found["key"]}
            else:
                yield compile_once(session, jax_internals.compile_afresh(lowered))
        except Exception as error:
            yield {"status": "failed", "reason": describe_error(error)}
