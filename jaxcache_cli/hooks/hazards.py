"""What loading an executable will take, as far as its bytes show."""

from __future__ import annotations

from ..formats import entry
from .jax import state

# These link each kernel from inside the last one's call, on a stack of 512 kB. On x86-64, 230 load and 250 do not.
_LOADING_RECURSIVELY = ("0.9.1", "0.9.2")
_MOST_NESTED_KERNELS = 200


def kernels_in(plain: bytes) -> int:
    """A CPU executable has an object file for each."""
    return plain.count(b"\x7fELF")


def has_any() -> bool:
    return state.versions().jaxlib in _LOADING_RECURSIVELY


def known_crash(plain: bytes) -> str | None:
    if not has_any() or (kernels := kernels_in(plain)) <= _MOST_NESTED_KERNELS:
        return None
    from ..formats.executable import platform_of

    if platform_of(memoryview(plain)[entry.HEADER_BYTES :]) != "cpu":
        return None
    return f"jaxlib {state.versions().jaxlib} can overflow its stack when it loads {kernels} kernels"
