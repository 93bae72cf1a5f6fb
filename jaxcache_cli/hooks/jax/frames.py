"""What only JAX's own frames know of a request: its function, and that function's arguments."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from . import capabilities
from .spellings import jax_folder

_Locals = Mapping[str, Any]

_PASSED_OVER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Traced(NamedTuple):
    source: str | None = None
    """Like "step at model.py:12"."""
    arguments: list[tuple[str | None, Any, bool]] | None = None
    """Name, abstract value, and whether the program uses it."""
    function: object = None
    statics: dict[str, object] | None = None


def traced(frame: FrameType | None) -> Traced:
    if not capabilities.has("names"):
        return Traced()
    found: dict[str, _Locals] = {}
    inside = jax_folder() + "_src", _PASSED_OVER
    while frame is not None and frame.f_code.co_filename.startswith(inside) and "cache_miss" not in found:
        if frame.f_code.co_name in ("from_hlo", "cache_miss"):
            found.setdefault(frame.f_code.co_name, frame.f_locals)
        frame = frame.f_back
    lowering, call = found.get("from_hlo", {}), found.get("cache_miss", {})
    debug = getattr(lowering.get("all_args_info"), "debug_info", None)
    function = call.get("fun") or getattr(call.get("jit_info"), "fun", None)
    return Traced(getattr(debug, "func_src_info", None), _arguments(lowering, debug), function, _static_values(call))


def _arguments(lowering: _Locals, debug: Any) -> list[tuple[str | None, Any, bool]] | None:
    if not lowering.get("all_args_info"):
        return None
    names, types = getattr(debug, "arg_names", None), lowering["all_args_info"].in_avals
    names = [f"argument {index}" for index in range(len(types))] if names is None else names
    if len(names) != len(types):
        return None
    used = lowering["kept_var_idx"]
    return [(name, kind, index in used) for index, (name, kind) in enumerate(zip(names, types, strict=True))]


def _static_values(call: _Locals) -> dict[str, object] | None:
    info, args, kwargs = call.get("jit_info"), call.get("args"), call.get("kwargs")
    if args is None or kwargs is None or (statics := _static_parameters(info)) is None:
        return None
    names = list(getattr(getattr(info, "fun_signature", None), "parameters", ()))
    positions = [index % len(args) for index in statics[0] if -len(args) <= index < len(args)]
    values = {names[index] if index < len(names) else f"number {index}": args[index] for index in positions}
    return values | {name: kwargs[name] for name in statics[1] if name in kwargs}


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
