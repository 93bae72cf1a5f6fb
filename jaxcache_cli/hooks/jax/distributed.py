"""What JAX knows of a multi-process job, and where it makes one rank's compilation wait for another's."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

from ...formats import options
from . import names, state, versions
from .call import Call

AUTOTUNING_PLATFORMS = {"gpu"}

_SHARES_BINARY = "jax_share_binary_between_hosts"


class Coordinator(NamedTuple):
    client: Any
    """The client of the key-value store that all ranks share."""
    rank: int
    ranks: int


class Dependence(NamedTuple):
    """Whom a rank may wait for, once it has missed."""

    ranks: int
    """How many ranks the program spans."""
    sharer: int | None
    """The rank that compiles for all of them. With None, each may wait for any other."""


def coordinator() -> Coordinator | None:
    return (
        None
        if versions.job_problem() or _is_alone()
        else Coordinator(names.CLIENT.get(), state.rank(), names.RANKS.get())
    )


def _is_alone() -> bool:
    """Whether this process is known to be in no job."""
    has_no_client = not names.CLIENT.problem and names.CLIENT.get() is None
    return has_no_client or (not names.RANKS.problem and names.RANKS.get() < 2)


def is_later_rank(call: Call | None) -> bool:
    """Whether this is not rank 0. On a TPU only the backend knows, unless the program has connected the ranks."""
    return state.rank() > 0 or bool(call and call.backend and call.backend.process_index() > 0)


def _shards_autotuning(call: Call) -> bool:
    """Whether each rank tunes a share of the kernels and waits for the rest, as on a GPU."""
    if call.backend is None or call.backend.platform not in AUTOTUNING_PLATFORMS or call.options is None:
        return False
    override = dict(call.options.env_option_overrides).get(options.SHARD_AUTOTUNING)
    if override is None:
        return options.shards_autotuning(call.options.SerializeAsString())
    return str(override).lower() != "false"


def dependence(call: Call, key: str, *, is_probe: bool) -> Dependence | None:
    """Whom this call would wait for if it missed, or None.

    PGLE probes for its optimised key. A rank that finds it stops profiling, and the others wait for its profile.
    """
    if _is_alone():
        return None
    is_shared = state.setting(_SHARES_BINARY) and not is_probe
    if not (is_shared or is_probe or state.setting(versions.SHARES_AUTOTUNING) or _shards_autotuning(call)):
        return None
    devices = computed.devices if (computed := call.keys.get(key)) else (call.backend or sys.modules["jax"]).devices()
    if (ranks := len({device.process_index for device in devices})) < 2:
        return None
    return Dependence(ranks, min(devices, key=lambda device: device.id).process_index if is_shared else None)


def options_of_program(call: Call, hashed: bytes) -> str:
    """The options that the program chose for one compilation. XLA's flags may differ between its ranks."""
    overrides = sorted(str(each) for each in call.options.env_option_overrides if not each[0].startswith("xla_dump"))
    level = call.options.executable_build_options.debug_options.xla_backend_optimization_level
    return repr([overrides, level, options.build_options(hashed)])


def sharing_timeout() -> float:
    """How long JAX itself waits for the rank that compiles for all."""
    return float(state.setting(f"{_SHARES_BINARY}_timeout_ms", 1_200_000)) / 1000


def compile_alone(call: Call, held: contextlib.ExitStack) -> None:
    """Keep this compilation from waiting for other ranks. Call this after the key, which hashes the options."""
    for sharing in (names.SHARING, names.OLD_SHARING):
        if not sharing.problem:
            held.enter_context(sharing.get()(False))
    if _shards_autotuning(call):
        others = [each for each in call.options.env_option_overrides if each[0] != options.SHARD_AUTOTUNING]
        call.options.env_option_overrides = [*others, (options.SHARD_AUTOTUNING, False)]
