"""What only JAX's own frames know of a call: its function and its arguments. Also the settings in force."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from ...clock import time
from ...encoding import short_digest
from ...keys.fields import WEAK
from ...keys.signature import Argument, Signature, shared_differences
from ...runs.events import InputChange
from ...words import count
from . import names, versions
from .jax_patterns import EQUINOX_JIT, NNX_JIT, jax_folder

_Locals = Mapping[str, Any]

_PASSED_OVER = (os.path.abspath(os.path.join(__file__, "../..")), contextlib.__file__)
_PMAP_WRAPPER = re.compile(r"_fun at .*/_src/pmap\.py:")
_MARK = "<jaxcache>"
_SHARED_IF_ALIGNED = 64
_COMPILING, _CALLING, _TRACING = "from_hlo", "cache_miss", names.TRACING_CALL.path
_SOUGHT = {_COMPILING, _CALLING, _TRACING}


class JittedCall(NamedTuple):
    """A call of a jitted function."""

    source: str | None
    function: object
    statics: dict[str, object]
    others: dict[str, object]
    keywords: list[str]


class CompileInputs(NamedTuple):
    """What JAX compiles a program for, in the form that a record stores."""

    source: str | None
    """Like "step at model.py:12"."""
    arguments: list[tuple[str | None, str, bool]] | None
    """Name, type, and whether the program uses it."""
    placements: dict[str | None, str]
    """Where each argument is, of those that are committed to their devices."""
    on_mesh: set[str | None]
    """The arguments that were on a mesh when they were passed. JAX makes that a part of their type."""

    @property
    def signature(self) -> Signature:
        arguments = (
            Argument(name or "a closed-over array", kind, self.placements.get(name) if name else None)
            for name, kind, _ in self.arguments or ()
        )
        return Signature(tuple(arguments))


class LibraryJitCall(NamedTuple):
    """The user's call of a library's own `jit`."""

    wrapper: object
    args: tuple[object, ...]
    kwargs: dict[str, object]
    hides_function: bool


def frame_variables(frame: FrameType | None) -> _Locals:
    """A frame's variables, with the time at which we first saw it under `_MARK`. Do not keep them."""
    if frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    found = view = frame.f_locals
    if type(view) is dict:
        found = view.copy()
        view.clear()  # Before Python 3.13 the frame keeps this copy, and JAX's leak checker would find tracers there.
    # The time also tells frames apart: an id is soon reused, and holding one would hold its arrays.
    found[_MARK] = view[_MARK] = found.get(_MARK) or time.perf_counter()
    return found


def mark_tracing_call(frame: FrameType | None) -> None:
    """Note when a call began. JAX works on its arguments for a while, before it starts to time the trace."""
    while frame and frame.f_code.co_name.startswith(_TRACING):
        if frame.f_code.co_name == _TRACING:
            frame_variables(frame)
        frame = frame.f_back


def compile_with_source(compile_now: Callable[[], object], source: str) -> object:
    """Compile a lowered program whose function JAX does not know. `JaxFrames` finds `source` in this frame."""
    return compile_now()


_WITH_SOURCE = compile_with_source.__code__


class JaxFrames:
    """JAX's own frames, from one of them out to the code that called JAX. Do not keep it: it holds their arrays."""

    def __init__(self, innermost: FrameType | None) -> None:
        self._innermost = self._outermost = innermost
        self._found: dict[str, FrameType] = {}
        self._source: str | None = None
        self.is_inner_call = False
        """Whether JAX itself has called this jitted function, on its way to running another."""
        inside, frame = (jax_folder() + "_src", *_PASSED_OVER), innermost
        while frame and (code := frame.f_code).co_filename.startswith(inside):
            if code.co_name in _SOUGHT and _CALLING not in self._found:
                self._found.setdefault(code.co_name, frame)
            elif code.co_name == _CALLING:
                self.is_inner_call = True
            elif code is _WITH_SOURCE:
                self._source = frame_variables(frame)["source"]
            self._outermost, frame = frame, frame.f_back
        self.outside = frame

    @property
    def is_in_call(self) -> bool:
        return _CALLING in self._found

    def call(self) -> object:
        """A value that is the same object for as long as that one call into JAX lasts."""
        return frame_variables(self._outermost).get(_MARK) or object()

    def tracing_since(self) -> float | None:
        return frame_variables(self._found.get(_TRACING)).get(_MARK)

    def jitted(self) -> JittedCall | None:
        call = frame_variables(self._found.get(_CALLING) or self._found.get(_TRACING))
        info, args, kwargs = call.get("jit_info", call.get("ji")), call.get("args"), call.get("kwargs")
        if args is None or kwargs is None:
            return None
        return jitted_call(info, call["fun"] if "fun" in call else getattr(info, "fun", None), args, kwargs)

    def plain_call(self) -> tuple[object, list[object]] | None:
        """The function and its arguments, if the program called a jitted one with nothing of JAX's around it."""
        calling = self._found.get(_CALLING)
        frame = calling and calling.f_back
        while frame and frame is not self.outside and frame.f_code.co_filename.endswith("/traceback_util.py"):
            frame = frame.f_back
        call = frame_variables(calling) if frame is self.outside else {}
        return (call["fun"], [call["args"], call["kwargs"]]) if {"fun", "args", "kwargs"} <= {*call} else None

    def relay(self) -> LibraryJitCall | None:
        frame = self.outside
        while frame and (file := frame.f_code.co_filename).endswith((EQUINOX_JIT, NNX_JIT)):
            if frame.f_code.co_name in ("__call__", "lower") and {"self", "args", "kwargs"} <= {
                *(call := frame_variables(frame))
            }:
                return LibraryJitCall(call["self"], call["args"], call["kwargs"], file.endswith(EQUINOX_JIT))
            frame = frame.f_back
        return None

    def subject(self) -> tuple[str | None, object]:
        """The source of what the innermost frame traces or lowers, and the function itself if it has it.

        On JAX 0.4.38 a backward pass has no source, so it is listed at the call of `grad`.
        """
        found = frame_variables(self._innermost)
        function, jaxpr = found.get("fun"), found.get("closed_jaxpr")
        holder = getattr(jaxpr, "jaxpr", jaxpr) if _unwrapped(function) is function else function
        debug = found.get("debug_info") or getattr(holder, "debug_info", None)
        return getattr(debug, "func_src_info", None), _unwrapped(function)

    def compiling(self) -> CompileInputs:
        found = compile_inputs(frame_variables(self._found.get(_COMPILING)) if versions.supports("names") else {})
        return found._replace(source=self._source) if self._source else found

    def copied_bytes(self) -> int:
        """From 0.12.1 JAX passes closed-over arrays as arguments, and copies NumPy's for each executable."""
        frame = self._found.get(_COMPILING)
        constants = getattr(frame_variables(frame and frame.f_back).get("self"), "const_args", None)
        if not constants or getattr(frame_variables(frame).get("backend"), "platform", None) != "cpu":
            return 0
        arrays = (each for each in constants if isinstance(each, sys.modules["numpy"].ndarray))
        return sum(
            each.nbytes for each in arrays if each.ctypes.data % _SHARED_IF_ALIGNED or not each.flags.c_contiguous
        )

    def module(self) -> Any:
        return frame_variables(self._found.get(_COMPILING)).get("hlo")


def jitted_call(info: Any, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> JittedCall | None:
    if (statics := _static_parameters(info)) is None:
        return None
    named = list(getattr(getattr(info, "fun_signature", None), "parameters", ()))
    named += [f"number {index}" for index in range(len(named), len(args))]
    others = dict(zip(named, args, strict=False)) | dict(sorted(kwargs.items()))
    chosen = [named[index] for index in static_positions(statics[0], len(args))]
    values = {name: others.pop(name) for name in (*chosen, *statics[1]) if name in others}
    source = getattr(info, "fun_sourceinfo", None)
    if source and (mapped := under_pmap(function, source)) is not None:
        source, function = None, mapped
    return JittedCall(source, function, values, others, sorted(kwargs))


def static_positions(numbers: Iterable[int], count: int) -> list[int]:
    """Which of so many arguments `static_argnums` means."""
    return [index % count for index in numbers if -count <= index < count]


def under_pmap(function: Any, source: str) -> object:
    """The program's function, if this is the one of JAX's that `pmap` jits in its place."""
    if not _PMAP_WRAPPER.match(source):
        return None
    return _unwrapped(inspect.getclosurevars(inspect.unwrap(function)).nonlocals.get("fun"))


def compile_inputs(lowering: _Locals) -> CompileInputs:
    """Read the arguments that JAX compiles a lowering with."""
    debug = getattr(lowering.get("all_args_info"), "debug_info", None)
    arguments = _arguments(lowering, debug)
    used, shardings = [name for name, _, is_used in arguments or () if is_used], lowering.get("in_shardings", ())
    places = zip(used, map(_placement, shardings), strict=True) if len(used) == len(shardings) else ()
    placements = {name: place for name, place in places if place}
    types = zip(arguments, lowering["all_args_info"].in_avals, strict=True) if arguments and placements else ()
    on_mesh = {name for (name, _, _), kind in types if _is_on_mesh(kind)}
    return CompileInputs(getattr(debug, "func_src_info", None), arguments, placements, on_mesh)


def _is_on_mesh(kind: object) -> bool:
    return bool(getattr(getattr(getattr(kind, "sharding", None), "mesh", None), "axis_names", ()))


def _unwrapped(function: Any) -> object:
    return function.f if type(function).__name__ == "WrappedFun" else function


def _arguments(lowering: _Locals, debug: Any) -> list[tuple[str | None, str, bool]] | None:
    if not lowering.get("all_args_info"):
        return None
    named, types = getattr(debug, "arg_names", None), lowering["all_args_info"].in_avals
    named = [f"argument {index}" for index in range(len(types))] if named is None else named
    if len(named) != len(types):
        return None
    used = lowering["kept_var_idx"]
    texts = map(describe_type, types)
    return [(name, text, index in used) for index, (name, text) in enumerate(zip(named, texts, strict=True))]


def describe_type(kind: object) -> str:
    return _type(getattr(kind, "dtype", "token"), getattr(kind, "shape", ()), getattr(kind, "weak_type", False))


@functools.lru_cache(maxsize=1024)
def _type(dtype: object, shape: tuple[int, ...], is_weak: bool) -> str:
    name = str(dtype)
    if name.startswith("key"):
        short = name
    elif name == "bool":
        short = "pred"
    else:
        short = re.sub(r"^(?:(bf|f)loat|(u)int|(c)omplex)", r"\1\2\3", re.sub(r"^int", "s", name)).replace("_", "")
    return f"{WEAK if is_weak else ''}{short}[{','.join(map(str, shape))}]"


def _placement(sharding: Any) -> str | None:
    if not isinstance(sharding, sys.modules["jax"].sharding.Sharding):
        return None
    mesh, spec = getattr(sharding, "mesh", None), getattr(sharding, "spec", None)
    if mesh is not None and spec is not None:
        return f"P({', '.join(map(repr, spec))}) on {count(mesh.size, 'device')}"
    devices = sharding.device_set
    return f"device {next(iter(devices)).id}" if len(devices) == 1 else count(len(devices), "device")


def _static_parameters(info: Any) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    try:
        return info.static_argnums, info.static_argnames
    except AttributeError:
        return None


def static_parameters(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """A jitted function's static positions and names, or None if this release hides them."""
    try:
        return _static_parameters(inspect.getclosurevars(inspect.unwrap(jitted._cache_miss)).nonlocals["jit_info"])
    except (AttributeError, KeyError, TypeError):
        return None


def _meshes(parts: tuple[Any, ...]) -> list[Any]:
    flat = (each for part in parts for each in (part if type(part) is tuple else [part]))
    return [each for each in flat if type(each).__name__ in ("Mesh", "AbstractMesh")]


def _describe_mesh(parts: tuple[Any, ...]) -> str | None:
    meshes = [mesh for mesh in _meshes(parts) if mesh.axis_names]
    return ", ".join(f"{name}={size}" for name, size in meshes[-1].shape.items()) if meshes else None


class TraceContext(NamedTuple):
    """The mesh and the settings that JAX's memory cache goes by."""

    mesh: str | None
    settings: dict[tuple[str, int], object]
    """By name and position, since some releases give them no names."""
    digest: str = ""

    def changes_since(self, earlier: TraceContext) -> list[InputChange]:
        changes: list[InputChange] = [("mesh", "", earlier.mesh, self.mesh)] if self.mesh != earlier.mesh else []
        settings = shared_differences(earlier.settings, self.settings)
        return changes + [("setting", name, str(was), str(now)) for (name, _), was, now in settings]


@functools.lru_cache(maxsize=16)
def _context_in_force(parts: tuple[Any, ...]) -> TraceContext:
    # Most releases do not name the parts, so a setting counts if its value is among them.
    mesh, among = _describe_mesh(parts), set(map(id, parts))
    settings = {name: str(value) for name, value in sys.modules["jax"].config.values.items() if id(value) in among}
    return TraceContext(mesh, {(name, 0): text for name, text in settings.items()}, short_digest(f"{mesh} {settings}"))


def trace_context() -> TraceContext:
    """The context that is in force."""
    return _context_in_force(() if names.TRACE_CONTEXT.problem else names.TRACE_CONTEXT.get()())


def kept_context(parts: tuple[Any, ...]) -> TraceContext:
    """A context that JAX has kept with a trace, and which need not be in force."""
    labels = () if names.CONTEXT_NAMES.problem else names.CONTEXT_NAMES.get()()
    labels = labels if len(labels) == len(parts) else ["a setting of JAX's"] * len(parts)
    settings = {(labels[index], index): part for index, part in enumerate(parts) if not _meshes((part,))}
    return TraceContext(_describe_mesh(parts), settings)
