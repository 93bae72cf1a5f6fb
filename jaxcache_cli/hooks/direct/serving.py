"""Serves a call from a shortcut, and checks what that gives against a real trace."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from ...debug import log_swallowed
from ...encoding import to_json
from ...formats.options import with_cache_path
from ..jax import executables
from ..jax.call import Call, ShortcutKey
from ..jax.patches import patches
from .allowlist import RefusalError
from .describers import new_walk
from .fills import Fill
from .fingerprint import TraceFingerprint
from .jax import executable, values
from .jax.executable import DirectExecutable, Dispatch, FreshTrace
from .jax.jit_call import JitCall, JittedFunction
from .jax.staged import compiled_from, dispatch_of, later_lowering, lowered_like
from .output import Logged, Printed, decode_output
from .serialization import ValueDecoder, is_same_memory
from .shortcut import LoadSettings, Manifest, TraceOutcome
from .walk import array_digest

OTHER_PROGRAM, OTHER_CONSTANTS, OTHER_RESULT = "another program", "other constants", "another kind of result"
OTHER_EFFECTS = "other side effects"


def _described(value: object, fingerprint: TraceFingerprint, results: Iterable[object] = ()) -> str:
    """A digest of types, values, and which parts are one. What was there before the trace goes by identity."""
    known = fingerprint.walk
    walk = new_walk(known.arrays, known.scan, is_lenient=True)
    walk.take_as_known([*known.objects.values(), *results])
    return walk.digest_of(value)


class Effects(NamedTuple):
    """What a trace does besides making a program, and a hit does too."""

    fills: list[Fill]
    registered: list[type]
    output: list[Printed | Logged]

    def digest(self, fingerprint: TraceFingerprint) -> str:
        fills = [(holder, key, new) for holder, key, _, new in self.fills]
        output = [tuple(said._replace(text="") if isinstance(said, Logged) else said) for said in self.output]
        return _described([fills, list(self.registered), output], fingerprint)


class ShortcutLoader:
    """Goes from a shortcut to its entry, by the same way as any request, and makes the executable callable."""

    def __init__(
        self, manifest: Manifest, outcome: TraceOutcome, loading: LoadSettings, fingerprint: TraceFingerprint
    ) -> None:
        self._manifest, self._outcome, self._loading = manifest, outcome, loading
        self._fingerprint, self._decoder = fingerprint, ValueDecoder(fingerprint, outcome["shared"])
        self.interface = self._decoder.decode(outcome["interface"])
        # From JAX 0.12.2, one key serves for any devices that are alike.
        self._executable = outcome["key"], loading["options"], executable.placed_on(self.interface)[1]

    def is_loaded(self, call: JitCall) -> bool:
        """Whether its executable is in memory already, as when only an argument's placement is new."""
        return self._executable in call.memory.loaded

    def prepare(self) -> ShortcutLoader:
        if self._loading["needs_lapack"]:
            executable.start_lapack(executable.placed_on(self.interface)[0])
        return self

    def load(self, call: JitCall, directory: str) -> object:
        """XLA's executable. None if the entry is missing or damaged."""
        if (loaded := call.memory.loaded.get(self._executable) or self._look_up(directory)) is None:
            return None
        call.memory.loaded[self._executable] = loaded
        return loaded

    def around(self, loaded: object) -> DirectExecutable:
        constants = list(map(self._decoder.decode, self._outcome["constants"]))
        tree, staged = map(self._decoder.decode, (self._outcome["tree"], self._outcome.get("staged", ())))
        return DirectExecutable(loaded, self.interface, tree, constants, staged)

    @property
    def registered(self) -> list[type]:
        return list(map(self._decoder.decode, self._outcome.get("registered", ())))

    def effects(self) -> Effects:
        fills = map(self._decoder.decode, self._outcome.get("fills", ()))
        output = [decode_output(each, self._decoder, self._fingerprint) for each in self._outcome.get("output", ())]
        return Effects([Fill(holder, key, None, new) for holder, key, new in fills], self.registered, output)

    def _look_up(self, directory: str) -> object:
        call = Call(None, callbacks=0)
        call.backend, call.load_devices = executable.placed_on(self.interface)
        call.options = executables.parse_options(with_cache_path(bytes.fromhex(self._loading["options"]), directory))
        call.shortcut_key = ShortcutKey(self._loading["portable"], self._loading["is_path_hashed"])
        if (loaded := patches.look_up(call, self._outcome["key"])) is not None:
            executable.announce_hit()
        return loaded

    def import_as_the_trace_would(self) -> None:
        """Import the modules that the trace did, since the program may count on them afterwards."""
        for fact in sorted(self._manifest.of_kind("first-import"), key=operator.attrgetter("detail")):
            if not fact.detail.endswith("?"):
                with contextlib.suppress(ImportError):
                    importlib.import_module(fact.subject)


def serve_from(program: DirectExecutable, call: JitCall, on_trace: Callable[[], object] = lambda: None) -> Any:
    """What the call returns: its result for JAX's fast path, or what stands for its lowering."""
    if not call.is_lowering:
        return program.call(call)
    compile_it = functools.partial(compiled_from, program, call.jitted)
    return lowered_like(compile_it(), compile_it, later_lowering(call, on_trace))


def _contents(constants: list[Any]) -> list[object]:
    return [(each.shape, each.dtype, array_digest(each)) for each in map(values.on_host, constants)]


class RealTrace:
    """What a call's real trace gave, to hold the fresh trace and any shortcut against."""

    def __init__(
        self,
        key: str,
        real: Dispatch,
        fresh: FreshTrace,
        fingerprint: TraceFingerprint,
        effects: str,
        jitted: JittedFunction,
    ) -> None:
        self._key, self._real, self._fresh, self._fingerprint = key, real, fresh, fingerprint
        self._effects, self._jitted = effects, jitted

    def _described(self, value: object) -> str:
        return _described(value, self._fingerprint, self._real.results)

    def _result_of(self, tree: Any) -> str | None:
        results = self._real.results
        return self._described((tree, tree.unflatten(results))) if tree.num_leaves == len(results) else None

    @cached_property
    def _real_result(self) -> str | None:
        return self._result_of(self._real.out_tree)

    def _which_arrays(self, constants: list[Any]) -> list[int | None]:
        live = self._fingerprint.objects.values()
        own = ((id(one) for one in live if one is each or is_same_memory(one, each)) for each in constants)
        return [next(found, None) for found in own]

    def difference_of_fresh(self) -> str | None:
        if self._fresh.key != self._key:
            return OTHER_PROGRAM
        if _contents(self._fresh.constants) != _contents(self._real.constants):
            return OTHER_CONSTANTS
        return None if self._result_of(self._fresh.out_tree) == self._real_result else OTHER_RESULT

    def difference_of(self, outcome: TraceOutcome, loading: LoadSettings) -> str | None:
        """How a shortcut differs. It goes through all that serves a hit, but for loading and running."""
        if outcome["key"] != self._key:
            return OTHER_PROGRAM
        try:
            loader = ShortcutLoader(Manifest(), json.loads(to_json(outcome)), loading, self._fingerprint)
            program = loader.around(self._real.executable.xla_executable)
            if loader.effects().digest(self._fingerprint) != self._effects:
                return OTHER_EFFECTS
            is_staged = bool(self._real.staged)
            served = (
                dispatch_of(compiled_from(program, self._jitted)) if is_staged else program.as_dispatched(self._real)
            )
            is_same_array = self._which_arrays(program.given_constants) == self._which_arrays(self._fresh.constants)
            if not is_same_array or _contents(served.constants) != _contents(self._real.constants):
                return OTHER_CONSTANTS
            is_alike = len({self._described((each.interface, each.staged)) for each in (served, self._real)}) == 1
            return None if is_alike and self._result_of(served.out_tree) == self._real_result else OTHER_RESULT
        except Exception as error:
            log_swallowed(error)
            return f"an error ({error if isinstance(error, RefusalError) else type(error).__name__})"
