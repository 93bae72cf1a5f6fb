"""One call of a jitted function that JAX's fast path does not know, and how direct mode gets between the two."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from .. import signals
from ..names import Direct, Name
from ..signals import shielded
from ..spellings import jax_folder
from . import origins

Outcome = tuple[Any, Any, bool]
"""What JAX's fast path expects back: the result, and what it needs to make the same call by itself."""


@dataclass
class Memory:
    """What this process has done for one function and one set of argument types. It goes when JAX's trace would."""

    decided: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """By the arguments' placements: the program that serves them, or None where JAX does."""
    loaded: dict[object, Any] = field(default_factory=dict)
    """Executables, by their keys, options and devices."""
    requested: dict[Any, Any] = field(default_factory=dict)
    """By JAX's executable, the request that made it."""
    bases: list[Any] = field(default_factory=list)
    """What its watched traces depended on."""


@functools.cache
def _memories() -> Any:
    return Direct.MEMORY_CACHE.get()(lambda function, *key: Memory())


@functools.cache
def _reliances() -> Any:
    return Direct.MEMORY_CACHE.get()(lambda function, *key: [])


def forget(frame: FrameType) -> None:
    """From a frame of `CLEAR_CACHE`, as JAX forgets that function's traces."""
    for cache in (_memories(), _reliances()):
        cache.evict_weakref(frame.f_locals["self"]._fun)


class Jitted(NamedTuple):
    function: Any
    info: Any
    name: str

    @property
    def source(self) -> str | None:
        """File and line."""
        return str(self.info.fun_sourceinfo).partition(" at ")[2] or None


class JitCall:
    """Raises whatever JAX does for arguments that it cannot take."""

    def __init__(self, jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.jitted, (function, info, _) = jitted, jitted
        self._signature, self.leaves = Direct.PARSE_ARGUMENTS.get()(
            args, tuple(kwargs.values()), tuple(kwargs), info.static_argnums, info.static_argnames, Direct.TREES.get()
        )
        self.placed = tuple(map(Direct.ARGUMENT.get(), self.leaves))
        """Each array's type and placement."""
        self.mesh = Direct.MESH.get()(info.use_resource_env)
        key = function, info, self._signature, tuple(each.aval for each in self.placed), self.mesh
        self.memory: Memory = _memories()(*key)
        self.relying: list[Any] = _reliances()(function, *key[2:])
        """The calls whose shortcuts are right only if no later one finds a value changed. Any options share a trace."""
        self.args, self.kwargs = args, kwargs
        self.spelling = len(args), tuple(sorted(kwargs))
        has_tracers = any(isinstance(leaf, sys.modules["jax"].core.Tracer) for leaf in self.leaves)
        self.is_inside_a_trace = has_tracers or not Direct.IS_OUTERMOST.get()()

    def arguments(self) -> list[tuple[str, object]]:
        """The static values, and the trees of the rest, by name."""
        info, signature, count = self.jitted.info, self._signature, len(self.args)
        named = [
            each.name
            for each in getattr(info.fun_signature, "parameters", {}).values()
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        ][:count]
        named += [f"argument {index + 1}" for index in range(len(named), count)]
        static = [named[index] for index in info.static_argnums if -count <= index < count]
        return [
            *zip([*static, *signature.static_arg_names], signature.static_args, strict=True),
            *zip(
                [*(name for name in named if name not in static), *signature.dynamic_arg_names],
                signature.dynamic_arg_treedefs,
                strict=True,
            ),
        ]


class Handler(Protocol):
    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        """None leaves the call to JAX. It raises no error of its own."""


class Plan(Protocol):
    def serve(self) -> Outcome | None:
        """None if JAX must trace. It raises only what the program's own call would."""

    def __enter__(self) -> None:
        """JAX is about to trace."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...


class _SlowPath:
    """Stands in for the function that JAX's fast path calls when it meets new arguments."""

    def __init__(self, original: Callable[..., Outcome], jitted: Jitted, handler: Handler) -> None:
        self.__wrapped__, self._jitted, self._handler = original, jitted, handler

    def cache_miss(self, /, *args: Any, **kwargs: Any) -> Outcome:
        fun, jit_info, _ = self._jitted  # noqa: RUF059 (`Frames` finds these by the names that JAX gives them)
        if (plan := shielded(self._handler.before, args, kwargs)) is None:
            return self.__wrapped__(*args, **kwargs)
        if served := plan.serve():
            return served
        with plan:
            return self.__wrapped__(*args, **kwargs)

    __call__ = cache_miss

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of a jitted function must load where there are no hooks."""
        return operator.getitem, ([self.__wrapped__], 0)


SLOW_PATH = _SlowPath.cache_miss.__code__
_BESIDE = ("/jax/_src/monitoring.py", "/jaxlib/lapack.py", signals.__file__)
_GO_BETWEENS = tuple(f"/jax/_src/{name}.py" for name in ("tree", "tree_util", "numpy/lax_numpy"))
Chooser = Callable[[Jitted], Handler | None]


class JitPatch:
    """Offers each function that the program jits from now on."""

    def __init__(self, choose: Chooser) -> None:
        self.choose: Chooser | None = choose
        self._original = Direct.MAKE_JIT.get()
        for exclude in (Direct.NOT_THE_PROGRAMS, Direct.NOT_IN_TRACEBACKS):
            exclude.get()(origins.OUR_FOLDER + "hooks")
        Direct.MAKE_JIT.set(self._make_jit)

    def _make_jit(self, name: str, function: Any, slow_path: Callable[..., Outcome], *rest: Any) -> Any:
        if self.choose and (handler := self.choose(jitted := Jitted(function, _options(slow_path), name))):
            slow_path = _SlowPath(slow_path, jitted, handler)
        return self._original(name, function, slow_path, *rest)

    def remove(self) -> None:
        self.choose = None
        if Direct.MAKE_JIT.get() == self._make_jit:
            Direct.MAKE_JIT.set(self._original)


def _options(slow_path: Callable[..., Outcome]) -> Any:
    inner = inspect.unwrap(slow_path)
    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    return cells["jit_info"].cell_contents if "jit_info" in cells else None


def code_of(name: Name) -> CodeType:
    code: CodeType = inspect.unwrap(name.get()).__code__
    return code


def call_to_stage(frame: FrameType) -> tuple[Jitted, tuple[Any, ...], dict[str, Any]] | None:
    """From a frame of `TRACE`, which `.lower`, `.trace` and `.eval_shape` go through. None if the trace is ours."""
    given = frame.f_locals
    if not hasattr(staged := given["jit_func"], "lower"):
        return None
    return Jitted(staged._fun, staged._jit_info, getattr(staged, "__name__", "")), given["args"], given["kwargs"]


def is_the_programs(jitted: Jitted) -> bool:
    """JAX also jits each of its own operations."""
    return jitted.info is not None and not (jitted.source or "").startswith(jax_folder())


def is_beside_the_trace(code: CodeType) -> bool:
    """What runs below it is the hooks' work, a listener's or a signal handler's, or LAPACK's start, as on a hit."""
    return code.co_filename.endswith(_BESIDE)


def passes_calls_on(code: CodeType) -> bool:
    """JAX's code that calls what the program gives it, or NumPy's function of the same name."""
    return code.co_filename.endswith(_GO_BETWEENS)


def default_backend() -> Any:
    return sys.modules["jax"].devices()[0].client
