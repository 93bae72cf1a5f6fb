"""`.lower().compile()`: the stages that the program gets, and what a shortcut needs of JAX's own."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...jax.names import DirectNames
from ..allowlist import RefusalError
from .executable import DirectExecutable, Dispatch
from .jit_call import JitCall, JittedFunction, trace_as_placed
from .values import jax_module


def dispatch_of(compiled: Any) -> Dispatch:
    """What stands for a call of something that was compiled ahead of time."""
    given, executable = compiled._params, compiled._executable
    if given.is_high:
        raise RefusalError("it takes or returns values of a type of its own")
    arguments = DirectNames.TREES.get().flatten(compiled.args_info)[0]
    types, names = executable._all_args_info.in_avals, executable._all_args_info.debug_info.arg_names
    staged = given.in_tree, tuple((each._aval, each.donated) for each in arguments), tuple(types), names
    results = [jax_module().ShapeDtypeStruct(each.shape, each.dtype) for each in executable.out_avals]
    return Dispatch(executable, given.out_tree, results, len(arguments), (), list(given.const_args), staged)


def compiled_from(program: DirectExecutable, jitted: JittedFunction) -> Any:
    tree, arguments, types, names = program.staged
    executable, debug = program.executable, DirectNames.DEBUG_INFO.get()("jit", jitted.info.fun_sourceinfo, names, None)
    executable._all_args_info = DirectNames.ALL_ARGUMENTS.get()(types, debug)
    executable._unloaded_executable.all_args_info = executable._all_args_info
    args_info = tree.unflatten([jax_module().stages.ArgInfo(*each) for each in arguments])
    return jax_module().stages.Compiled(executable, list(program.constants), args_info, program.out_tree)


@functools.cache
def _lowered_class() -> Any:
    base: Any = jax_module().stages.Lowered

    class Lowered(base):  # type: ignore[misc]
        """It can be compiled. For anything more, it takes the rest from a real one."""

        _lower: Any
        _compile: Any

        def __getattr__(self, name: str) -> Any:
            if name not in base.__slots__:
                raise AttributeError(f"'Lowered' object has no attribute {name!r}")
            real = self._lower()
            for slot in base.__slots__:
                setattr(self, slot, getattr(real, slot))
            self._lower = self._compile = None
            return getattr(real, name)

        def compile(self, compiler_options: Any = None, **options: Any) -> Any:
            if self._compile and compiler_options is None and not options:
                return self._compile()
            return super().compile(compiler_options, **options)

    return Lowered


def lowered_like(stage: Any, compile_it: Callable[[], Any], lower: Callable[[], Any]) -> Any:
    """A `Lowered` with that stage's arguments and results."""
    made = object.__new__(_lowered_class())
    made.args_info, made.out_tree, made._compile, made._lower = stage.args_info, stage.out_tree, compile_it, lower
    return made


class AwaitedCompile:
    """What JAX has lowered under watch. Its first plain `compile` goes through `finish`, which ends the recording."""

    def __init__(self, lowered: Any, finish: Callable[[Any], tuple[Any, Any]], on_more: Callable[[], None]) -> None:
        self._lowered, self._on_more = lowered, on_more
        self._finish: Callable[[Any], tuple[Any, Any]] | None = finish

    def stand_in(self) -> Any:
        return lowered_like(self._lowered, self._compile, self._hand_over)

    def _compile(self) -> Any:
        finish, self._finish = self._finish, None
        if finish is None:
            return self._lowered.compile()
        compiled, on_more = finish(self._lowered)
        self._on_more = on_more or self._on_more
        return compiled

    def _hand_over(self) -> Any:
        self._on_more()
        return self._lowered


def later_lowering(call: JitCall, on_trace: Callable[[], object]) -> Callable[[], Any]:
    """A way to lower that call as now: with JAX's settings and mesh of this moment, and holding none of its arrays."""
    info, placed, count = call.jitted.info, call.placed, len(call.args)
    static = {*call.static_positions, *info.static_argnames}
    given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
    trees = {name: DirectNames.TREES.get().flatten(each) for name, each in given.items() if name not in static}
    types = {id(leaf): each.aval for leaf, each in zip(call.leaves, placed, strict=True)}
    for name, (leaves, tree) in trees.items():
        given[name] = tree, [types.get(id(leaf)) or DirectNames.ARGUMENT.get()(leaf).aval for leaf in leaves]
    jitted, context = call.jitted, _context_of_now()

    def lower() -> Any:
        on_trace()
        made = {name: each if name in static else each[0].unflatten(each[1]) for name, each in given.items()}
        args = [made.pop(index) for index in range(count)]
        with context():
            return trace_as_placed(jitted, args, made, placed).lower()

    return lower


def _context_of_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    modules = (vars(sys.modules[f"jax._src.{name}"]) for name in ("config", "mesh"))
    kind, mesh = DirectNames.SETTING.get(), DirectNames.OLD_MESH.get().env.physical_mesh
    values = [(each, each.value) for module in modules for each in module.values() if issubclass(type(each), kind)]

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.nullcontext() if mesh.empty else mesh)
            for setting, value in values:
                stack.callback(setting.set_local, setting.swap_local(value))
            yield

    return context
