"""Turns the arguments of a warm spec into what `lower` takes."""

from __future__ import annotations

import re
import sys
from typing import Any

from ...errors import JaxCacheError

_SHAPE = re.compile(r"\s*(\w+)\s*\[([^\]]*)\]\s*")
_SHORT_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "i": "int", "u": "uint", "c": "complex"}


def looks_like_shape(text: str) -> bool:
    return "[" in text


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


def parse_shape(text: str) -> Any:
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


def abstract(value: Any, field: str, *, is_static: bool | None) -> Any:
    """`is_static` is None where JAX will not say. A string that does not look like a shape is then taken as static."""
    if is_static:
        return _hashable(value)
    if isinstance(value, dict):
        return {name: abstract(item, f"{field}.{name}", is_static=is_static) for name, item in value.items()}
    if isinstance(value, list):
        return [abstract(item, f"{field}[{index}]", is_static=is_static) for index, item in enumerate(value)]
    if not isinstance(value, str) or (is_static is None and not looks_like_shape(value)):
        return value
    try:
        return parse_shape(value)
    except JaxCacheError as error:
        raise JaxCacheError(f"{field}: {error}") from None


def _hashable(value: Any) -> Any:
    """TOML has no tuples, and JAX takes no list as a static argument."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
