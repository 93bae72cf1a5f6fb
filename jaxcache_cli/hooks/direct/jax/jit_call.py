"""Where direct mode can work, and how it takes over a call whose arguments are new to JAX's fast path."""

from __future__ import annotations

import functools
import operator
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

from ....formats.releases import tested_releases
from ....units import version_tuple
from ...capture.introspection import OUR_FOLDER, attribute, closure_of, source_of, unwrapped
from ...jax import names, signals, state, versions
from ...jax.frames import JaxFrames, static_positions, under_pmap
from ...jax.jax_patterns import jax_folder
from ...jax.names import DirectNames, Name
from ...jax.signals import shielded

_FIRST_PYTHON, _FIRST_JAX = (3, 12), (0, 12, 1)
_SHARED_NAMES = (
    *(names.REQUEST, names.LOOKUP, names.KEY, names.JITTED_CALL, names.TRACE_CONTEXT, names.TIMER),
    *(names.IR_CONTEXT, names.XLA, names.LOWERED, names.LOWERING),
)
# With any of these, JAX is asked to do something while it traces or lowers, or between the operations of a call.
_NEEDING_THE_TRACE = (
    *("jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse", "jax_check_tracer_leaks", "jax_disable_jit"),
    *("jax_no_tracing", "jax_no_execution", "jax_dump_ir_to", "jax_enable_pgle", "jax_compilation_cache_expect_pgle"),
    *("jax_compilation_cache_include_metadata_in_key", state.CHECKS_CONTENTS),
)


def why_not_offered() -> str | None:
    """Why direct mode is off by design, on this release of Python or JAX."""
    if sys.version_info < _FIRST_PYTHON:
        return f"it needs Python 3.12 or later, and this is {sys.version_info[0]}.{sys.version_info[1]}"
    tested = [release for release in tested_releases() if version_tuple(release) >= _FIRST_JAX]
    if (version := versions.installed().jax) not in tested:
        return f"it is tested on JAX {', '.join(tested)}, and this is {version}"
    return None


@functools.cache
def why_broken() -> str | None:
    """Why direct mode cannot work on a release that offers it."""
    if found := versions.losses().get("store") or versions.losses().get("keys"):
        return found
    needed = [*_SHARED_NAMES, *(name for name in vars(DirectNames).values() if isinstance(name, Name))]
    return next((f"JAX has changed ({name.problem})" for name in needed if name.problem), None)


def setting_against() -> str | None:
    """Why a call must be traced, given the settings of this moment."""
    monitoring = vars(sys)["monitoring"]
    # A breakpoint in the function would never be reached, nor its lines covered.
    if sys.gettrace() or monitoring.get_tool(monitoring.DEBUGGER_ID) or monitoring.get_tool(monitoring.COVERAGE_ID):
        return "a debugger or a coverage tool is following the program"
    return next((f"{name} is on" for name in _NEEDING_THE_TRACE if state.setting(name)), None)


def name_if_eligible(frames: JaxFrames) -> str | None:
    """The name by which direct mode would take the call in these frames, unless something rules that out."""
    if why_not_offered() or why_broken() or setting_against() or not (call := frames.plain_call()):
        return None
    jax, name = sys.modules["jax"], attribute(call[0], "__name__")
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree_util.tree_leaves(call[1]))
    is_plain = not is_traced and not is_tracing() and not (source_of(call[0]) or "").count(jax_folder())
    return name if is_plain and isinstance(name, str) and re.fullmatch(r"[\w<>]+", name) else None


# One call.

FastPathResult = tuple[Any, Any, bool]
"""What JAX's fast path expects back: the result, and what it needs to make the same call by itself."""


@dataclass
class CallMemory:
    """What this process has done for one function and one set of argument types. It goes when JAX's trace would."""

    decided: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """By the placements, and whether it was only lowered: the program that serves that, or None where JAX does."""
    loaded: dict[object, Any] = field(default_factory=dict)
    """Executables, by their keys, options and devices."""
    requested: dict[Any, Any] = field(default_factory=dict)
    """By XLA's executable, the request that made it."""
    provenances: list[Any] = field(default_factory=list)
    """What its watched traces depended on, and put in `lru_cache`s."""


@dataclass
class Traces:
    """What stands for JAX's trace of a function, which all options of `jit` share."""

    earlier_calls: list[Any] = field(default_factory=list)
    """The calls whose shortcuts are right only if no later one finds a value changed."""
    is_traced: bool = False
    """Whether stock JAX would have the trace by now, and so would not repeat what it prints or fills."""
    seconds: float = 0.0


@functools.cache
def _kept_like_a_trace(make: Callable[[], object]) -> Any:
    """A cache of JAX's kind, which makes one object for each function and key."""
    return DirectNames.MEMORY_CACHE.get()(lambda function, *key: make())


def forget_calls(frame: FrameType) -> None:
    """Forget a function's calls when JAX forgets its traces. The frame is one of `CLEAR_CACHE`."""
    for cache in (_kept_like_a_trace(CallMemory), _kept_like_a_trace(Traces)):
        cache.evict_weakref(frame.f_locals["self"]._fun)


class JittedFunction(NamedTuple):
    function: Any
    info: Any
    name: str
    source: str | None
    """The file and line of its definition."""


def _jitted(function: Any, info: Any, name: str) -> JittedFunction | None:
    """None for JAX's own, since it also jits each of its operations. `pmap` wraps the program's in one of those."""
    source = str(info.fun_sourceinfo)
    if (mapped := under_pmap(function, source)) is not None:
        name = attribute(mapped, "__name__") or attribute(unwrapped(mapped), "__name__")
        source = source_of(mapped) or ""
    place = source.partition(" at ")[2]
    return None if place.startswith(jax_folder()) else JittedFunction(function, info, str(name), place or None)


class JitCall:
    """One call of a jitted function. Making one raises whatever JAX does for arguments that it cannot take."""

    def __init__(
        self, jitted: JittedFunction, args: tuple[Any, ...], kwargs: dict[str, Any], is_lowering: bool = False
    ) -> None:
        function, info, self.jitted, self.is_lowering = jitted.function, jitted.info, jitted, is_lowering
        self._signature, self.leaves = DirectNames.PARSE_ARGUMENTS.get()(
            args,
            tuple(kwargs.values()),
            tuple(kwargs),
            info.static_argnums,
            info.static_argnames,
            DirectNames.TREES.get(),
        )
        self.placed = tuple(map(DirectNames.ARGUMENT.get(), self.leaves))
        """Each array's type and placement."""
        self.mesh = DirectNames.MESH.get()(info.use_resource_env)
        key = function, info, self._signature, tuple(each.aval for each in self.placed), self.mesh
        self.memory: CallMemory = _kept_like_a_trace(CallMemory)(*key)
        self.traces: Traces = _kept_like_a_trace(Traces)(function, *key[2:])
        self.args, self.kwargs = args, kwargs
        self.static_positions = set(static_positions(info.static_argnums, len(args)))
        self.spelling = len(args), tuple(sorted(kwargs))
        has_tracers = any(isinstance(leaf, sys.modules["jax"].core.Tracer) for leaf in self.leaves)
        self.is_inside_a_trace = has_tracers or is_tracing()

    def arguments(self) -> list[tuple[str, object]]:
        """The static values, and the trees of the rest, by name."""
        info, signature, count = self.jitted.info, self._signature, len(self.args)
        named = [
            each.name
            for each in getattr(info.fun_signature, "parameters", {}).values()
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        ][:count]
        named += [f"argument {index + 1}" for index in range(len(named), count)]
        static = [named[index] for index in sorted(self.static_positions)]
        return [
            *zip([*static, *signature.static_arg_names], signature.static_args, strict=True),
            *zip(
                [*(name for name in named if name not in static), *signature.dynamic_arg_names],
                signature.dynamic_arg_treedefs,
                strict=True,
            ),
        ]


class CallPlan(Protocol):
    """What to do with one call: serve it, or else be entered around JAX's own trace."""

    def serve(self) -> Any:
        """The call's result, or None if JAX must trace. It raises only what the program's own call would."""

    def __enter__(self) -> None:
        """Get ready for JAX's trace."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    def staged(self, lowered: Any) -> Any:
        """What the program is to get for what JAX has lowered."""


Planning = Callable[[JittedFunction, tuple[Any, ...], dict[str, Any], bool], CallPlan | None]
"""Gives the plan for a call or a lowering, or None to leave it to JAX. It raises no error of its own."""


class _SlowPath:
    """Stands in for the function that JAX's fast path calls when it meets new arguments."""

    def __init__(self, original: Callable[..., FastPathResult], jitted: JittedFunction, planner: Planning) -> None:
        self.__wrapped__, self._jitted, self._planner = original, jitted, planner

    def cache_miss(self, /, *args: Any, **kwargs: Any) -> Any:
        fun, jit_info, *_ = self._jitted  # noqa: RUF059 (`JaxFrames` finds these by JAX's names for them)
        if (plan := shielded(self._planner, self._jitted, args, kwargs, False)) is None:
            return self.__wrapped__(*args, **kwargs)
        if served := plan.serve():
            return served
        with plan:
            return self.__wrapped__(*args, **kwargs)

    __call__ = cache_miss

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as JAX's own function, since a jitted one must load where there are no hooks."""
        return operator.getitem, ([self.__wrapped__], 0)


SLOW_PATH = _SlowPath.cache_miss.__code__
_BESIDE = ("/jax/_src/monitoring.py", "/jaxlib/lapack.py", signals.__file__)
_GO_BETWEENS = tuple(f"/jax/_src/{name}.py" for name in ("tree", "tree_util", "numpy/lax_numpy"))


class JitPatch:
    """Gives a `_SlowPath` to each wanted function that the program jits from now on."""

    def __init__(self, is_wanted: Callable[[str], bool], planner: Planning) -> None:
        self._is_wanted, self._planner = is_wanted, planner
        self._original = DirectNames.MAKE_JIT.get()
        for exclude in (DirectNames.NOT_THE_PROGRAMS, DirectNames.NOT_IN_TRACEBACKS):
            exclude.get()(OUR_FOLDER + "hooks")
        DirectNames.MAKE_JIT.set(self._make_jit)
        # JAX puts this on the class of jitted functions each time that it makes one.
        self._original_lower = original = DirectNames.LOWER.get()

        @functools.wraps(original)
        def lower(jit_func: Any, /, *args: Any, **kwargs: Any) -> Any:
            jitted = self.wanted(jit_func)
            if not jitted or (plan := shielded(planner, jitted, args, kwargs, True)) is None:
                return original(jit_func, *args, **kwargs)
            if served := plan.serve():
                return served
            with plan:
                lowered = _trace(jitted, args, kwargs).lower()
            return plan.staged(lowered)

        DirectNames.LOWER.set(lower)
        self._lower = lower

    def wanted(self, jit_func: Any) -> JittedFunction | None:
        jitted = _jitted(jit_func._fun, jit_func._jit_info, getattr(jit_func, "__name__", ""))
        return jitted if jitted and self._is_wanted(jitted.name) else None

    def _make_jit(self, name: str, function: Any, slow_path: Callable[..., FastPathResult], *rest: Any) -> Any:
        is_candidate = self._is_wanted(name) or name == "_fun"
        info = closure_of(unwrapped(slow_path)).get("jit_info") if is_candidate else None
        if info is not None and (jitted := _jitted(function, info, name)) and self._is_wanted(jitted.name):
            slow_path = _SlowPath(slow_path, jitted, self._planner)
        return self._original(name, function, slow_path, *rest)

    def remove(self) -> None:
        self._is_wanted = lambda _: False
        if DirectNames.MAKE_JIT.get() == self._make_jit:
            DirectNames.MAKE_JIT.set(self._original)
        if DirectNames.LOWER.get() is self._lower:
            DirectNames.LOWER.set(self._original_lower)

    def call_to_stage(self, frame: FrameType) -> JitCall | None:
        """The wanted call in a frame of `TRACE`, which `.lower`, `.trace` and `.eval_shape` use."""
        given = frame.f_locals
        jitted = hasattr(staged := given["jit_func"], "lower") and self.wanted(staged)
        return JitCall(jitted, given["args"], given["kwargs"]) if jitted else None


def _trace(jitted: JittedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """JAX's trace of a call that we know of, which `call_to_stage` therefore passes by."""
    return DirectNames.TRACE.get()(SimpleNamespace(_fun=jitted.function, _jit_info=jitted.info), *args, **kwargs)


def trace_as_placed(jitted: JittedFunction, args: Sequence[Any], kwargs: dict[str, Any], placed: Sequence[Any]) -> Any:
    """The same, with its arrays placed as they were then. They may since have been donated, or let go."""
    traced = _trace(jitted, args, kwargs)
    traced._meta_tys_flat = list(placed)
    return traced


def code_of(name: Name) -> CodeType:
    code: CodeType = unwrapped(name.get()).__code__
    return code


def is_beside_the_trace(code: CodeType) -> bool:
    """Whether what this calls is the hooks' work, a listener's, a signal handler's or LAPACK's start, as on a hit."""
    return code.co_filename.endswith(_BESIDE)


def passes_calls_on(code: CodeType) -> bool:
    """Whether this is JAX's code that calls what the program gives it, or NumPy's function of the same name."""
    return code.co_filename.endswith(_GO_BETWEENS)


def is_tracing() -> bool:
    return not DirectNames.IS_OUTERMOST.get()()


def default_backend() -> Any:
    return sys.modules["jax"].devices()[0].client
