"""A key that JAX has computed, and the bytes that it hashed to get it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from ...encoding import digest
from ...keys.names import hash_of
from ...keys.record import Components
from .names import Arguments, UnrecognisedError

_COMPONENT_NAMES = {
    "jax_lib version": "jaxlib_version",
    "backend version": "backend_version",
    "XLA flags": "xla_flags",
}
# JAX 0.12.2 hashes this before each occurrence of a flag that is repeated.
_REPEAT_MARK = b"\0"


class Hashed(NamedTuple):
    """One component, as JAX reports it just after hashing it."""

    name: str
    feed: Callable[[Any], None]
    so_far: Any
    """A copy of JAX's hash object."""


class _Chunks(list[bytes]):
    update = list.append


def _chunks(component: Hashed) -> list[bytes]:
    component.feed(chunks := _Chunks())
    return chunks


class ComputedKey:
    def __init__(self, key: str, arguments: Arguments, hashed: list[Hashed]) -> None:
        self.key = key
        self.module, self.backend = arguments["module"], arguments["backend"]
        self.options, self._devices = arguments["compile_options"], arguments["devices"]
        self._hashed = hashed

    @property
    def devices(self) -> list[Any]:
        """JAX gives an array up to 0.12.1, and then a list."""
        return list(self._devices.flat if hasattr(self._devices, "flat") else self._devices)

    @cached_property
    def components(self) -> Components:
        """Raises UnrecognisedError unless they hash to the key."""
        if not self._hashed or self._hashed[0].name != "computation":
            raise UnrecognisedError("its keys do not start with the computation")
        chunks = {_COMPONENT_NAMES.get(each.name, each.name): _chunks(each) for each in self._hashed[1:]}
        if not chunks.keys() >= {"compile_options", "compression"}:
            raise UnrecognisedError("its keys have other components")
        flags = [flag.decode(errors="replace") for flag in chunks.get("xla_flags", ()) if flag != _REPEAT_MARK]
        components = Components(self._hashed[0].so_far, {name: b"".join(each) for name, each in chunks.items()}, flags)
        if components.hash() != hash_of(self.key):
            raise UnrecognisedError("the components of a key do not hash to it")
        return components

    def bytecode(self) -> bytes:
        """The computation component. This serializes the module again, so call it before the compiler changes that."""
        found = b"".join(_chunks(self._hashed[0]))
        if digest(found) != self.components.module_digest:
            raise UnrecognisedError("the components of a key do not hash to it")
        return found
