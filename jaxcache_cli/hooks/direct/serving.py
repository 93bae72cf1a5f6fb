"""Goes from a shortcut to its entry, by the same way as any request, and makes the executable callable."""

from __future__ import annotations

import contextlib
import importlib
import operator

from ...formats.options import with_cache_path
from ..jax import compiling
from ..jax.call import Call, Known
from ..jax.direct import program
from ..jax.direct.call import JitCall
from ..jax.direct.program import Program
from ..jax.patches import patches
from .data import Decoder
from .fingerprint.fingerprint import Fingerprint
from .manifest import Manifest
from .shortcut import Loading, Outcome


class Serving:
    def __init__(self, manifest: Manifest, outcome: Outcome, loading: Loading, fingerprint: Fingerprint) -> None:
        self._manifest, self._outcome, self._loading = manifest, outcome, loading
        self._decoder = Decoder(fingerprint, outcome["shared"])
        self.interface = self._decoder.decode(outcome["interface"])
        # From JAX 0.12.2, one key serves for any devices that are alike.
        self._executable = outcome["key"], loading["options"], program.placed_on(self.interface)[1]

    def is_loaded(self, call: JitCall) -> bool:
        """As when only an argument's placement is new."""
        return self._executable in call.memory.loaded

    def load(self, call: JitCall, directory: str) -> Program | None:
        """None if the entry is missing or damaged."""
        if self._loading["needs_lapack"]:
            program.start_lapack()
        if (loaded := call.memory.loaded.get(self._executable) or self._look_up(directory)) is None:
            return None
        call.memory.loaded[self._executable] = loaded
        return self.around(loaded)

    def around(self, loaded: object) -> Program:
        constants = list(map(self._decoder.decode, self._outcome["constants"]))
        return Program(loaded, self.interface, self._decoder.decode(self._outcome["tree"]), constants)

    def _look_up(self, directory: str) -> object:
        request = Call(None, callbacks=0)
        request.backend, request.load_devices = program.placed_on(self.interface)
        request.options = compiling.parse_options(with_cache_path(bytes.fromhex(self._loading["options"]), directory))
        request.known = Known(self._loading["portable"], self._loading["is_path_hashed"])
        if (loaded := patches.look_up(request, self._outcome["key"])) is not None:
            program.announce_hit()
        return loaded

    def import_as_the_trace_would(self) -> None:
        """The program may count on those modules afterwards."""
        for fact in sorted(self._manifest.of_kind("first-import"), key=operator.attrgetter("detail")):
            if not fact.detail.endswith("?"):
                with contextlib.suppress(ImportError):
                    importlib.import_module(fact.subject)
