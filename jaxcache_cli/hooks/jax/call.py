"""One request for an executable, as JAX's own functions show it."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ...debug import log_swallowed
from ...formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from . import names, state
from .keys import ComputedKey, Hashed

# With any of these and no --xla_dump_to, XLA dumps to standard output.
_DUMP_OPTIONS = (
    *("xla_dump_to", "xla_dump_hlo_as_text", "xla_dump_hlo_as_proto", "xla_dump_hlo_as_dot", "xla_dump_hlo_as_html"),
    *("xla_dump_hlo_as_url", "xla_dump_hlo_pass_re"),
)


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

    def wants_dump(self, module: str) -> bool:
        """Whether XLA was asked to dump this module while it compiles."""
        if self.options is None:
            return False
        debug, overrides = self.options.executable_build_options.debug_options, dict(self.options.env_option_overrides)

        def option(name: str) -> Any:
            return overrides.get(name, getattr(debug, name, None))

        if not (pattern := option("xla_dump_hlo_module_re")):
            return any(map(option, _DUMP_OPTIONS))
        try:
            return re.search(pattern, module) is not None
        except re.error as error:
            log_swallowed(error)
            return True  # XLA has another dialect, and a needless compilation is the lesser harm.

    def stop_xla_writing(self) -> None:
        """On a GPU, XLA has caches of its own in the directory. Call this after the key, which may hash them."""
        if self.options is None:
            return
        debug = self.options.executable_build_options.debug_options
        if getattr(debug, "xla_gpu_per_fusion_autotune_cache_dir", "").endswith(AUTOTUNE_FOLDER):
            mode = debug.xla_gpu_experimental_autotune_cache_mode
            debug.xla_gpu_experimental_autotune_cache_mode = type(mode).READ
        if getattr(debug, "xla_gpu_kernel_cache_file", "").endswith(KERNEL_CACHE_FILE):
            debug.xla_gpu_kernel_cache_file = ""  # It has no mode in which it is only read.


def will_use_cache(backend: Any) -> bool:
    """Asking makes the decision, on releases that make it only once."""
    if backend is None or names.uncallable(names.IS_USED, "backend"):
        return bool(state.setting(state.ENABLED))
    return bool(names.call(names.IS_USED, backend=backend))
