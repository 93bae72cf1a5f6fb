"""One call of JAX's for an executable, as its own functions show it, with its keys and what it hashed to get them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from types import FrameType
from typing import Any, ClassVar, NamedTuple, Protocol

from ...encoding import digest
from ...keys.names import hash_of
from ...keys.record import Components
from . import names, state
from .jax_patterns import CUSTOM_PARTITIONING, INSPECT_SHARDING
from .names import Arguments, UnrecognisedError
from .versions import CACHED_PLATFORMS, COMPONENT_NAMES, REPEATED_FLAG_MARK

_KEPT_BYTECODE = 8 << 20


class CallObserver(Protocol):
    """Follows one request. No method raises an error of its own."""

    def start_lookup(self, key: str) -> None: ...
    def end_lookup(self, executable: Any, error: Exception | None) -> None: ...
    def note_hit(self) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...
    def compiled(self, seconds: float, executable: Any) -> None: ...
    def finish(self) -> None: ...
    @property
    def was_served(self) -> bool: ...
    @property
    def may_hit(self) -> bool: ...

    def already_loaded(self) -> tuple[Any, int] | None:
        """What JAX's lookup would return for the entry that was just served, if another thread has loaded it."""

    def decode(self, data: bytes) -> bytes:
        """The entry, decompressed. Raises FormatError for bytes that JAX could not decode either."""


class ShortcutKey(NamedTuple):
    """What a shortcut says of a key whose program is not at hand."""

    portable: str
    is_path_hashed: bool


class Call:
    """What the wrappers have seen of one call. What belongs to a wrapper that this JAX lacks stays None."""

    def __init__(self, frame: FrameType | None, callbacks: int | None = None) -> None:
        self.frame = frame
        self.callbacks = callbacks
        self.backend: Any = None
        self.options: Any = None
        """The options that JAX will compile with. With PGLE they are not the ones that it was given."""
        self.load_devices: Any = None
        """The devices that JAX will load an entry onto, on releases that say so."""
        self.takes_executable = False
        """Whether the lookup can be given an executable in the place of an entry."""
        self.keys: dict[str, ComputedKey] = {}
        """The keys that JAX has computed, of which PGLE has two."""
        self.shortcut_key: ShortcutKey | None = None
        """Set if direct mode asks. Nothing is compiled then, and an absent entry is no miss."""
        self.hashed: list[HashedComponent] = []
        self.has_asked = False
        """Whether JAX has turned to its cache, which it decides in its own way on each release."""
        self.has_looked_up = self.has_compiled = False
        self.has_bytecode = False
        self.bytecode = b""
        """What JAX has last hashed for the module, unless that is large."""
        self.plain_size: int | None = None
        """The size of its entry before JAX compressed it."""
        self.compile_callback: str | None = None
        self.has_custom_pass = False
        """Whether the program has added a pass of its own to the compiler."""
        self.observer: CallObserver | None = None

    def release(self) -> None:
        """Drop what leads back to the program's frames, and would keep its arrays alive until a collection."""
        self.observer = self.frame = None

    def is_multi_process(self) -> bool:
        if self.backend is None:
            return bool(sys.modules["jax"].process_count() > 1)
        return len(self.backend.devices()) > len(self.backend.local_devices()) > 0 or state.rank() > 0

    def note_bytecode(self, bytecode: bytes) -> None:
        """Look for compile-time callbacks in what JAX hashes, which costs far less than printing the module."""
        self.has_bytecode, self.compile_callback = True, compile_callback(lambda target: target.encode() in bytecode)
        self.bytecode = bytecode if len(bytecode) <= _KEPT_BYTECODE else b""


def compile_callback(has_custom_call: Callable[[str], bool]) -> str | None:
    """What makes XLA call the program while it compiles, where the key holds nothing of that code but its address."""
    if has_custom_call(INSPECT_SHARDING):
        return "inspect_array_sharding"
    is_hashed = not state.setting(state.REMOVES_POINTERS)
    return "custom_partitioning" if is_hashed and has_custom_call(CUSTOM_PARTITIONING) else None


def uncacheable(backend: Any) -> str | None:
    """Why JAX has no cache for this backend whatever its settings, if it has none."""
    if backend is None or (
        backend.platform in CACHED_PLATFORMS and getattr(backend, "supports_executable_serialization", True)
    ):
        return None
    return f"JAX cannot cache what it compiles for the backend {backend.platform}"


def why_uncached(backend: Any) -> str:
    return uncacheable(backend) or "JAX's compilation cache is turned off"


def will_use_cache(backend: Any) -> bool:
    """Whether JAX will turn to its cache. Asking makes the decision, on releases that make it only once."""
    if backend is None or names.uncallable(names.IS_USED, "backend"):
        return bool(state.setting(state.ENABLED))
    return bool(names.call(names.IS_USED, backend=backend))


class HashedComponent(NamedTuple):
    """One component, as JAX reports it just after hashing it."""

    name: str
    feed: Callable[[Any], None]
    so_far: Any
    """A copy of JAX's hash object."""


class _Chunks(list[bytes]):
    update = list.append


def _chunks(component: HashedComponent) -> list[bytes]:
    component.feed(chunks := _Chunks())
    return chunks


class ComputedKey:
    """A key that JAX has computed, and the bytes that it hashed to get it."""

    _last: ClassVar[Components | None] = None

    def __init__(self, key: str, arguments: Arguments, hashed: list[HashedComponent], bytecode: bytes) -> None:
        self.key, self._bytecode = key, bytecode
        self.module, self.backend = arguments["module"], arguments["backend"]
        self.options, self._devices = arguments["compile_options"], arguments["devices"]
        self._hashed = hashed

    @property
    def devices(self) -> list[Any]:
        """The devices, which JAX gives as an array up to 0.12.1, and then as a list."""
        return list(self._devices.flat if hasattr(self._devices, "flat") else self._devices)

    @cached_property
    def components(self) -> Components:
        """The components that were hashed. Raises UnrecognisedError unless they hash to the key."""
        if not self._hashed or self._hashed[0].name != "computation":
            raise UnrecognisedError("its keys do not start with the computation")
        # Most keys differ from the last only in the computation, which the hash proves sooner than asking JAX again.
        if (last := self._last) and (like := last._replace(module_hash=self._hashed[0].so_far)).hash() == hash_of(
            self.key
        ):
            return like
        chunks = {COMPONENT_NAMES.get(each.name, each.name): _chunks(each) for each in self._hashed[1:]}
        if not chunks.keys() >= {"compile_options", "compression"}:
            raise UnrecognisedError("its keys have other components")
        flags = [flag.decode(errors="replace") for flag in chunks.get("xla_flags", ()) if flag != REPEATED_FLAG_MARK]
        components = Components(self._hashed[0].so_far, {name: b"".join(each) for name, each in chunks.items()}, flags)
        if components.hash() != hash_of(self.key):
            raise UnrecognisedError("the components of a key do not hash to it")
        ComputedKey._last = components
        return components

    def bytecode(self) -> bytes:
        """The computation component. It may serialize the module again, so call it before the compiler changes that."""
        if digest(self._bytecode) == self.components.module_digest:
            return self._bytecode
        found = b"".join(_chunks(self._hashed[0]))
        if digest(found) != self.components.module_digest:
            raise UnrecognisedError("the components of a key do not hash to it")
        return found
