"""What differs between releases of JAX, and what the hooks can therefore do on this one."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ...debug import swallowing
from ...formats import entry
from ...units import version_tuple
from . import names

_STORES_CALLBACKS_FROM = (0, 11, 2)
# These link each kernel from inside the last one's call, on a stack of 512 kB. On x86-64, 230 load and 250 do not.
_LOADING_RECURSIVELY = ("0.9.1", "0.9.2")
_MOST_NESTED_KERNELS = 200

CACHED_PLATFORMS = ("tpu", "gpu", "cpu", "neuron")
COMPONENT_NAMES = {
    "jax_lib version": "jaxlib_version",
    "backend version": "backend_version",
    "XLA flags": "xla_flags",
}
"""Our names for the components of a key, where JAX's own differ."""
REPEATED_FLAG_MARK = b"\0"
"""What JAX 0.12.2 hashes before each occurrence of a flag that is repeated."""
KV_PIECE_BYTES = 2 << 20
"""The most to post in the key-value store at once. JAX 0.4.38 takes no value over 4 MB."""
SHARES_AUTOTUNING = "jax_share_autotune_config_between_hosts"
"""A setting that only the oldest releases have."""
HLO_PARSER_MODULES = ("jaxlib._hlo", "jaxlib._jax", "jaxlib.xla_extension")
DIALECT_REGISTRY_MODULES = ("_jax_mlir_ext", "register_jax_dialects")


class Versions(NamedTuple):
    jax: str
    jaxlib: str
    build: str | None


@functools.cache
def installed() -> Versions:
    jaxlib = importlib.import_module("jaxlib.version")
    return Versions(sys.modules["jax"].__version__, jaxlib.__version__, getattr(jaxlib, "_git_hash", None))


def installation() -> tuple[str | None, str]:
    """The interpreter, unless PYTHONPATH and not that has chosen jaxlib, and the folder that jaxlib is in."""
    packages = os.path.dirname(os.path.normpath(sys.modules["jaxlib"].__path__[0]))
    is_given = packages in map(os.path.normpath, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return None if is_given else sys.executable, packages


@functools.cache
def stores_callbacks() -> bool:
    if names.WRITE.problem:
        return version_tuple(installed().jax) >= _STORES_CALLBACKS_FROM
    return "host_callbacks" not in names.parameters_of(names.WRITE)


@functools.cache
def stock_codec() -> str | None:
    """The codec that this environment's JAX writes and can read. None if it is not one that we know."""
    if not names.uncallable(names.COMPRESS, "executable"):
        return entry.codec_of(names.call(names.COMPRESS, unwrapped=True, executable=b""))
    for codec in (entry.ZSTD, entry.ZLIB):
        with swallowing(Exception):
            if names.call(names.DECOMPRESS, unwrapped=True, executable=entry.compress(b"?", codec)) == b"?":
                return codec
    return None


def codec_label() -> str:
    """The codec's name that JAX hashes, which need not be that of the one it writes. Call this only in a worker."""
    original, bind = names.KEY.get(), names.binder(names.KEY)
    names.KEY.set(lambda *args, **kwargs: bind(args, kwargs)["compression_algorithm"])
    try:
        return str(names.LABELLED_KEY.get()(**dict.fromkeys(names.required_parameters(names.LABELLED_KEY))))
    finally:
        names.KEY.set(original)


def compress_as_stock(plain: bytes) -> bytes:
    return entry.compress(plain, stock_codec() or entry.ZLIB)


def kernels_in(plain: bytes) -> int:
    """The number of kernels in a CPU executable, which has an object file for each."""
    return plain.count(b"\x7fELF")


def loads_recursively() -> bool:
    return installed().jaxlib in _LOADING_RECURSIVELY


def known_crash(plain: bytes) -> str | None:
    """Why this jaxlib must be expected to crash when it loads the entry."""
    if not loads_recursively() or (kernels := kernels_in(plain)) <= _MOST_NESTED_KERNELS:
        return None
    from ...formats.executable import platform_of

    if platform_of(memoryview(plain)[entry.HEADER_BYTES :]) != "cpu":
        return None
    return f"jaxlib {installed().jaxlib} can overflow its stack when it loads {kernels} kernels"


# What works on this release. Each capability checks the names that it needs, and turns off alone.

Capability = Literal[
    "store",
    "counting",
    "keys",
    "names",
    "previews",
    "rekeying",
    "loading",
    "replaying",
    "pickles",
    "waiting",
    "signals",
    "timing",
]
Losses = dict[Capability, str]
"""Why each capability that does not work here does not."""

DESCRIPTIONS: dict[Capability, str] = {
    "store": "the safe store",
    "counting": "counting requests",
    "keys": "recording keys",
    "names": "argument names",
    "previews": "lookup, warm and fingerprint",
    "rekeying": "rekeying without --codec",
    "loading": "verify --load",
    "replaying": "warm --from",
    "pickles": "pickling an executable that hit",
    "waiting": "waiting for another process's compilation",
    "signals": "passing on a signal handler's exception",
    "timing": "timing each function",
}

REPLAY_ARGUMENTS = ("backend", "computation", "compile_options", "host_callbacks", "devices", "executable_devices")


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)


def _lack(*needed: names.Name) -> str | None:
    return _first(name.problem for name in needed)


def _unless_either(first: str | None, second: str | None) -> str | None:
    return f"{first}, and {second}" if first and second else None


def loading_ahead_problem() -> str | None:
    lack = losses().get("store") or losses().get("keys") or _lack(names.REQUEST, names.LOOKUP, names.XLA)
    return lack or names.uncallable(names.HARDWARE, "hash_obj", "accelerators", "backend")


def job_problem() -> str | None:
    """Why the ranks of a job cannot agree on this JAX."""
    needed = (names.CLIENT, names.RANK, names.RANKS, names.JOIN, names.LEAVE, names.SHARING)
    return _lack(*needed, names.REQUEST, names.WRITE, names.KEY) or losses().get("store")


def slot_problem() -> str | None:
    return _lack(names.SLOT, names.IS_OPENED)


def _interface_problem() -> str | None:
    methods = () if names.INTERFACE.problem else getattr(names.INTERFACE.get(), "__abstractmethods__", ())
    return _first(f"{names.INTERFACE} needs {method}" for method in sorted(methods) if method not in ("get", "put"))


def _monitoring_problem() -> str | None:
    monitoring = getattr(sys.modules["jax"], "monitoring", None)
    needed = ("register_event_listener", "register_event_duration_secs_listener")
    return _first(f"it has no jax.monitoring.{name}" for name in needed if not hasattr(monitoring, name))


@functools.cache
def losses() -> Losses:
    codec = None if stock_codec() else "its entries have a codec that is not known"
    store = _unless_either(slot_problem(), _lack(names.OPEN)) or _interface_problem() or codec
    # A request needs an end, and a key with an outcome. Each has a second source.
    counting = _unless_either(_lack(names.REQUEST), _monitoring_problem()) or _unless_either(
        _lack(names.LOOKUP), store or _monitoring_problem()
    )
    components = _lack(names.KEY, names.COMPONENT)
    keys = components or counting
    previews = components or _lack(names.LOWERED, names.LOWERING)
    replaying = (
        previews
        or keys
        or names.uncallable(names.REQUEST, *REPLAY_ARGUMENTS)
        or names.uncallable(names.FLAG_PREFIXES, "flag_prefixes")
        or names.uncallable(names.IR_CONTEXT)
        or _lack(names.CUSTOM_HOOK, names.XLA)
    )
    problems: dict[Capability, str | None] = {
        "store": store,
        "counting": counting,
        "keys": keys,
        "names": keys or _lack(names.FROM_HLO, names.ARGUMENT_TYPES, names.JITTED_CALL),
        "previews": previews,
        "rekeying": _lack(names.KEY, names.LABELLED_KEY) or codec,
        "loading": previews or _lack(names.XLA) or codec,
        "replaying": replaying,
        "pickles": counting or _lack(names.LOOKUP, names.XLA) or codec,
        "waiting": store or _lack(names.REQUEST) or counting,
        "signals": _lack(names.REQUEST),
        "timing": _lack(names.TIMER),
    }
    return {capability: problem for capability, problem in problems.items() if problem}


def without_keys(problem: str) -> Losses:
    """The losses, once a key has turned out not to be what its components say."""
    with_keys: list[Capability] = ["keys", "names", "previews", "loading", "replaying"]
    return {**dict.fromkeys(with_keys, problem), **losses()}


def supports(capability: Capability) -> bool:
    return capability not in losses()


def require(capability: Capability) -> None:
    if not supports(capability):
        raise names.UnrecognisedError(explain_loss(installed().jax, capability, losses()[capability]))


def explain_loss(version: str, capability: Capability, problem: str) -> str:
    return (
        f"JAX {version} has changed ({problem}), so it does without {DESCRIPTIONS[capability]}. Upgrade jaxcache-cli."
    )


def describe(lost: Losses) -> str:
    """The one warning that says what this JAX has lost."""
    causes = "; ".join(dict.fromkeys(lost.values()))
    gone = "; ".join(text for capability, text in DESCRIPTIONS.items() if capability in lost)
    kept = "; ".join(text for capability, text in DESCRIPTIONS.items() if capability not in lost)
    return (
        f"JAX {installed().jax} has changed ({causes}). Lost: {gone}. Still working: {kept or 'nothing'}. "
        "Upgrade jaxcache-cli."
    )
