"""Finds what an item of a warm spec names, and the calls to compile it for."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import JaxCacheError
from ..hooks.jax.frames import static_parameters
from .protocol import Compilable, FunctionItem, MatrixCase

_SHAPE = re.compile(r"\s*(\w+)\s*\[([^\]]*)\]\s*")
_SHORT_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "i": "int", "u": "uint", "c": "complex"}

_Call = tuple[tuple[Any, ...], Mapping[str, Any]]
"""A call's args and kwargs."""


class SpecError(JaxCacheError):
    """The spec is wrong, as against the user's code failing."""


def _dtype(name: str) -> Any:
    jax = sys.modules["jax"]
    if name == "key":
        return jax.eval_shape(lambda: jax.random.key(0)).dtype
    if short := re.fullmatch(r"(bf|[fsiuc])(\d+)(e\w+)?", name):
        name = _SHORT_DTYPES[short[1]] + short[2] + (f"_{short[3]}" if short[3] else "")
    name = "bool_" if name in ("pred", "bool") else name
    if re.fullmatch(r"bool_|(?:b?float|u?int|complex)\d\w*", name) and hasattr(jax.numpy, name):
        return jax.numpy.dtype(getattr(jax.numpy, name))
    return None


def _parse_shape(text: str) -> Any:
    match = _SHAPE.fullmatch(text)
    if not match:
        raise JaxCacheError(f'{text!r} is not a shape like "f32[8,16]". A string is allowed only as a static argument.')
    dtype = _dtype(match[1].lower())
    if dtype is None:
        raise JaxCacheError(f"{text!r} has the unknown dtype {match[1]!r}. Try f32, bf16, s32, u8, bool or key.")
    sizes = [size.strip() for size in match[2].strip().removesuffix(",").split(",")] if match[2].strip() else []
    for size in sizes:
        if not re.fullmatch(r"[0-9]{1,18}", size):
            raise JaxCacheError(
                f"{text!r} has the dimension {size!r}. Write a whole number, or a matrix name in braces."
            )
    return sys.modules["jax"].ShapeDtypeStruct(tuple(map(int, sizes)), dtype)


def _abstract(value: Any, field: str, *, is_static: bool | None) -> Any:
    """An argument of the spec's, as `lower` takes it.

    `is_static` is None where JAX will not say. A string that does not look like a shape is then taken as static.
    """
    if is_static:
        return _hashable(value)
    if isinstance(value, dict):
        return {name: _abstract(item, f"{field}.{name}", is_static=is_static) for name, item in value.items()}
    if isinstance(value, list):
        return [_abstract(item, f"{field}[{index}]", is_static=is_static) for index, item in enumerate(value)]
    if not isinstance(value, str) or (is_static is None and "[" not in value):
        return value
    try:
        return _parse_shape(value)
    except JaxCacheError as error:
        raise SpecError(f"{field}: {error}") from None


def _hashable(value: Any) -> Any:
    # TOML has no tuples, and JAX takes no list as a static argument.
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _resolve(reference: str, field: str) -> Any:
    module, _, path = reference.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise SpecError(f"{field}: there is no module {module!r} in the spec's folder or installed.") from None
        raise
    for name in path.split("."):
        if not hasattr(found, name):
            raise SpecError(f"{field}: {module} has no {path!r}.")
        found = getattr(found, name)
    if not callable(found):
        raise SpecError(f"{field}: {reference} is a {type(found).__name__}, not a function.")
    return found


class _Bound:
    """A jitted method, or a partial of a jitted function. Jitting either again would give another key."""

    def __init__(self, target: Any, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.__signature__, self.function, self.skipped = inspect.signature(target), function, len(args)
        self.lower = functools.partial(function.lower, *args, **kwargs)

    def __call__(self) -> None:
        """Do nothing. `inspect.signature` takes only what can be called."""


def _unbound(target: Any) -> Any:
    # Equinox has classes of its own for both.
    if hasattr(function := getattr(target, "__func__", None), "lower") and hasattr(target, "__self__"):
        return _Bound(target, function, (target.__self__,), {})
    if hasattr(function := getattr(target, "func", None), "lower") and hasattr(target, "keywords"):
        return _Bound(target, function, target.args, target.keywords)
    if hasattr(function := inspect.getattr_static(type(target), "__call__", None), "lower"):
        return _Bound(target.__call__, function, (target,), {})
    return target


def _stand_in(value: Any) -> Any:
    """An array for a shape, with no memory of its own unless it needs a device's."""
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        array = jax.numpy.zeros(value.shape, value.dtype)
    elif getattr(value, "weak_type", False):
        array = jax.numpy.broadcast_to(numpy.zeros((), value.dtype).item(), value.shape)
    else:
        array = numpy.broadcast_to(numpy.zeros((), value.dtype), value.shape)
    return array if value.sharding is None else jax.device_put(array, value.sharding)


def lower(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    jitted = function.function if isinstance(function, _Bound) else function
    if type(jitted).__module__.partition(".")[0] == "equinox":  # It takes all but arrays as static, shapes too.
        args, kwargs = sys.modules["jax"].tree_util.tree_map(_stand_in, (args, kwargs))
    return function.lower(*args, **kwargs)


def _jitted(item: FunctionItem) -> Any:
    target, options = _unbound(_resolve(item["target"], "target")), item["jit"]
    if hasattr(target, "lower"):
        if options:
            raise SpecError(f"{next(iter(options))}: the target is jitted already, and has its own options.")
        return target
    for field, value in options.items():
        try:
            sys.modules["jax"].jit(target, **{field: value})
        except (TypeError, ValueError) as error:
            raise SpecError(f"{field}: {error}") from None
    try:
        return sys.modules["jax"].jit(target, **options)
    except ValueError as error:
        raise SpecError(f"{' and '.join(options)}: {error}") from None


def _check_binding(function: Any, args: list[Any], kwargs: Mapping[str, Any]) -> None:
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
        raise SpecError(f"{field}: {error}. The function takes {signature}.") from None


def _written_case(function: Any, case: MatrixCase) -> _Call:
    args, kwargs = case["args"], case["kwargs"]
    if "Partial" not in type(function).__name__:  # That of `nnx.jit_partial` has the whole function's signature.
        _check_binding(function, args, kwargs)
    jitted, skipped = (function.function, function.skipped) if isinstance(function, _Bound) else (function, 0)
    statics = static_parameters(getattr(jitted, "jitted_fn", jitted))  # Flax's NNX wraps JAX's own.

    def positional(index: int) -> Any:
        is_static = statics and (index + skipped in statics[0] or index - len(args) in statics[0])
        return _abstract(args[index], f"args[{index}]", is_static=is_static)

    def keyword(name: str) -> Any:
        return _abstract(kwargs[name], f"kwargs.{name}", is_static=statics and name in statics[1])

    return tuple(map(positional, range(len(args)))), {name: keyword(name) for name in kwargs}


def _exported_case(exported: Any, function: Any, case: MatrixCase) -> _Call:
    jax = sys.modules["jax"]
    if exported.nr_devices > 1:
        raise SpecError(f"inputs: needed to give shardings, as the artifact is for {exported.nr_devices} devices.")
    if case["args"] or case["kwargs"]:
        args, kwargs = _written_case(function, case)
        given = len(jax.tree_util.tree_leaves((args, kwargs)))
        if given != len(exported.in_avals):
            raise SpecError(f"args: {given} arrays are given, and the artifact takes {len(exported.in_avals)}.")
        return args, kwargs
    for value in exported.in_avals:
        if not all(isinstance(size, int) for size in value.shape):
            raise SpecError(f"args: needed, because the artifact has the symbolic shape {value.str_short()}.")
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in exported.in_avals]
    args, kwargs = jax.tree_util.tree_unflatten(exported.in_tree, shapes)
    return args, kwargs


def prepare(item: Compilable, case: MatrixCase) -> tuple[Any, Callable[[], Any]]:
    """Return the jitted function, and a way to get its (args, kwargs) pairs."""
    exported = None
    if item["kind"] == "exported":
        with open(item["path"], "rb") as file:
            exported = importlib.import_module("jax.export").deserialize(bytearray(file.read()))
        function = sys.modules["jax"].jit(exported.call)
    else:
        function = _jitted(item)
    if item["inputs"]:
        return function, _resolve(item["inputs"], "inputs")
    pair = _exported_case(exported, function, case) if exported else _written_case(function, case)
    return function, lambda: [pair]
