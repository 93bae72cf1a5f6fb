"""One request for an executable, as JAX's own functions show it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from . import names, state
from .keys import ComputedKey, Hashed
from .spellings import CUSTOM_PARTITIONING, INSPECT_SHARDING

_CACHED_PLATFORMS = ("tpu", "gpu", "cpu", "neuron")


class Observer(Protocol):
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
        """Raises FormatError for bytes that JAX could not decode either."""


class Known(NamedTuple):
    """What a shortcut says of a key whose program is not at hand."""

    portable: str
    is_path_hashed: bool


class Call:
    """Each wrapper adds what it sees. What belongs to one that this JAX lacks stays None."""

    def __init__(self, frame: FrameType | None, callbacks: int | None = None) -> None:
        self.frame = frame
        self.callbacks = callbacks
        self.backend: Any = None
        self.options: Any = None
        """Those that JAX will compile with. With PGLE they are not the ones that it was given."""
        self.load_devices: Any = None
        """Those that JAX will load an entry onto, on releases that say so."""
        self.takes_executable = False
        """Whether the lookup can be given an executable in the place of an entry."""
        self.keys: dict[str, ComputedKey] = {}
        """PGLE computes two."""
        self.known: Known | None = None
        """Set if direct mode asks. Nothing is compiled then, and an absent entry is no miss."""
        self.hashed: list[Hashed] = []
        self.has_asked = False
        """Whether JAX has turned to its cache, which it decides in its own way on each release."""
        self.has_looked_up = self.has_compiled = False
        self.has_bytecode = False
        self.compile_callback: str | None = None
        self.has_custom_pass = False
        """Whether the program has added a pass of its own to the compiler."""
        self.observer: Observer | None = None

    def release(self) -> None:
        """These lead back to the program's frames, and would keep its arrays alive until the next collection."""
        self.observer = self.frame = None

    def is_multi_process(self) -> bool:
        if self.backend is None:
            return bool(sys.modules["jax"].process_count() > 1)
        return len(self.backend.devices()) > len(self.backend.local_devices()) > 0 or state.rank() > 0

    def note_bytecode(self, bytecode: bytes) -> None:
        """Searching what JAX hashes costs a hit far less than printing the module would."""
        self.has_bytecode, self.compile_callback = True, compile_callback(lambda target: target.encode() in bytecode)


def compile_callback(has_custom_call: Callable[[str], bool]) -> str | None:
    """What makes XLA call the program while it compiles, where the key holds nothing of that code but its address."""
    if has_custom_call(INSPECT_SHARDING):
        return "inspect_array_sharding"
    is_hashed = not state.setting(state.REMOVES_POINTERS)
    return "custom_partitioning" if is_hashed and has_custom_call(CUSTOM_PARTITIONING) else None


def uncacheable(backend: Any) -> str | None:
    """Says so, if JAX has no cache for this backend whatever its settings."""
    if backend is None or (
        backend.platform in _CACHED_PLATFORMS and getattr(backend, "supports_executable_serialization", True)
    ):
        return None
    return f"JAX cannot cache what it compiles for the backend {backend.platform}"


def why_uncached(backend: Any) -> str:
    return uncacheable(backend) or "JAX's compilation cache is turned off"


def will_use_cache(backend: Any) -> bool:
    """Asking makes the decision, on releases that make it only once."""
    if backend is None or names.uncallable(names.IS_USED, "backend"):
        return bool(state.setting(state.ENABLED))
    return bool(names.call(names.IS_USED, backend=backend))
