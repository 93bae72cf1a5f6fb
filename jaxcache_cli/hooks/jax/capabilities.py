"""What the hooks can do on this JAX. Each capability checks the names that it needs, and turns off alone."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Literal

from . import names, state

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
    codec = None if state.stock_codec() else "its entries have a codec that is not known"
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


def has(capability: Capability) -> bool:
    return capability not in losses()


def require(capability: Capability) -> None:
    if not has(capability):
        raise names.UnrecognisedError(explain_loss(state.versions().jax, capability, losses()[capability]))


def explain_loss(version: str, capability: Capability, problem: str) -> str:
    return (
        f"JAX {version} has changed ({problem}), so it does without {DESCRIPTIONS[capability]}. Upgrade jaxcache-cli."
    )


def describe(lost: Losses) -> str:
    """The one warning."""
    causes = "; ".join(dict.fromkeys(lost.values()))
    gone = "; ".join(text for capability, text in DESCRIPTIONS.items() if capability in lost)
    kept = "; ".join(text for capability, text in DESCRIPTIONS.items() if capability not in lost)
    return (
        f"JAX {state.versions().jax} has changed ({causes}). Lost: {gone}. Still working: {kept or 'nothing'}. "
        "Upgrade jaxcache-cli."
    )
