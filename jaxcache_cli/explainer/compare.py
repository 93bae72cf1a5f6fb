"""What differs between two recorded keys, the cause first and its side effects last."""

from __future__ import annotations

import re
from dataclasses import replace

from ..formats import options, releases
from ..formats.wire import Message
from ..keys.fields import WEAK
from ..keys.record import Record
from ..keys.signature import differences
from ..words import listing
from .components import component_text, describe_backend, describe_devices, flags_of
from .programs.compare import compare_programs
from .reasons import Delta, Difference, What, counted

_PROGRAM_EDITS = ("program", "unknown", "sharding")
_LISTED_DEVICES = 8
_SET_ASIDE = {"build", "input_files"}
"""Components that a key may lack, and yet have the same values."""


def compare(old: Record, new: Record) -> list[Difference]:
    differing = {name for name, _, _ in differences(old.header["digests"], new.header["digests"])}
    found = _environment(old, new, differing)
    upgraded = (
        any(each.reason == "jaxlib-version" for each in found) or old.header["platform"] != new.header["platform"]
    )
    if "compile_options" in differing:
        for each in compare_options(old.components["compile_options"], new.components["compile_options"]):
            found.append(replace(each, side_effect=upgraded or _follows_from_flags(old, new)))
    if "computation" in differing:
        # Another release, other devices or another partitioner lower the same source differently.
        relowered = upgraded or any(map(_changes_lowering, found))
        found += [
            replace(each, side_effect=True) if upgraded or (relowered and each.reason in _PROGRAM_EDITS) else each
            for each in compare_programs(old, new)
        ]
        if upgraded:
            found = [replace(each, side_effect=False) if each.reason == "signature" else each for each in found]
    found += _devices_used(old, new, is_explained=upgraded or _is_spread(old, new, found))
    found += _storage(old, new, differing, upgraded)
    for name in sorted(differing - {each.component for each in found} - _SET_ASIDE):
        found.append(replace(_opaque(name), side_effect=bool(found)))
    if old.header["seen"]["run"] != new.header["seen"]["run"]:
        found = [replace(each, is_cure=all(map(_is_cure, each.deltas))) for each in found]
    found.sort(key=lambda each: each.side_effect)
    return [replace(found[0], side_effect=False), *found[1:]] if found else []


def _is_cure(delta: Delta) -> bool:
    """Whether it is what we would have advised. Within one run, it is the second half of a fault instead."""
    is_typed = delta.what is What.ARGUMENT_WEAKNESS and delta.before == f"{WEAK}{delta.after}"
    return is_typed or delta.what in (What.NOW_TRACED, What.COMMITTED, What.POINTERS_REMOVED, What.LOCATIONS_UNHASHED)


def _changes_lowering(difference: Difference) -> bool:
    return difference.reason == "devices" or any("shardy" in (delta.name or "") for delta in difference.deltas)


def _opaque(component: str) -> Difference:
    """The difference in a component whose bytes differ, when nothing that the records say of it does."""
    if component == "accelerator_config":
        return Difference(component, "devices", [Delta(What.TOPOLOGY)])
    if component == "compile_options":
        return Difference(component, "compile-options", [Delta(What.OPTIONS)])
    return Difference(component, "unknown", [Delta(What.COMPONENT, component)])


def _environment(old: Record, new: Record, differing: set[str]) -> list[Difference]:
    found = _release(old, new, differing)
    if "backend_version" in differing:
        delta = Delta(What.BACKEND, None, describe_backend(old), describe_backend(new))
        if old.facts["backend"] == new.facts["backend"]:
            delta = Delta(What.BACKEND_TEXT, None, _quoted(old, "backend_version"), _quoted(new, "backend_version"))
        is_explained = bool(found) or old.header["platform"] != new.header["platform"]
        found.append(Difference("backend_version", "backend-version", [delta], is_explained))
    was, now = describe_devices(old.facts["devices"]), describe_devices(new.facts["devices"])
    if "accelerator_config" in differing and was != now:
        found.append(Difference("accelerator_config", "devices", [Delta(What.HARDWARE, None, was, now)]))
    if "xla_flags" in differing:
        found += counted("xla_flags", "xla-flags", _flag_deltas(old, new) or [Delta(What.FLAGS)])
    if "input_files" in differing:
        flags = sorted(differences(old.header.get("inputs", {}), new.header.get("inputs", {})))
        found += counted("input_files", "xla-flags", [Delta(What.INPUT_FILE, flag) for flag, _, _ in flags])
    if "custom_hook" in differing:
        delta = Delta(What.CUSTOM_HOOK, None, _quoted(old, "custom_hook"), _quoted(new, "custom_hook"))
        found.append(Difference("custom_hook", "custom-hook", [delta]))
    return found


def _quoted(record: Record, component: str) -> str:
    return repr(component_text(record, component))


def _release(old: Record, new: Record, differing: set[str]) -> list[Difference]:
    if "jaxlib_version" in differing:
        delta = Delta(What.JAXLIB, None, old.header["jaxlib"], new.header["jaxlib"])
        return [Difference("jaxlib_version", "jaxlib-version", [delta])]
    if "build" in differing and old.header["build"] != new.header["build"]:
        was, now = (build[:12] if (build := record.header["build"]) else None for record in (old, new))
        return [Difference("build", "jaxlib-version", [Delta(What.BUILD, None, was, now)])]
    return []


def _flags_by_name(record: Record) -> dict[str, tuple[str, ...]]:
    """Each flag's values, in the order in which they were given. `-flag` and `--noflag` are spellings of `--flag`."""
    values: dict[str, tuple[str, ...]] = {}
    for flag in flags_of(record):
        name, equals, value = flag.partition("=")
        if spelled := re.fullmatch(r"--?(no(?=xla))?(.+)" if not equals else r"--?()(.+)", name):
            name, value = f"--{spelled[2]}", value if equals else "negated" if spelled[1] else "set"
        values[name] = (*values.get(name, ()), value if equals or spelled else "set")
    return values


def _flag_deltas(old: Record, new: Record) -> list[Delta]:
    return [
        Delta(What.FLAG_ORDER if sorted(was or ()) == sorted(now or ()) else What.FLAG, name, was, now)
        for name, was, now in sorted(differences(_flags_by_name(old), _flags_by_name(new)))
    ]


def _follows_from_flags(old: Record, new: Record) -> bool:
    """Whether the options differ only by what XLA parsed from its flags, not always under the same name."""
    if flags_of(old) == flags_of(new):
        return False
    before, after = (Message(record.components["compile_options"]) for record in (old, new))
    changed = differences(*(releases.named_options(record.components["compile_options"]) for record in (old, new)))
    return before.blobs(7) == after.blobs(7) and all(name.startswith(("xla_", "debug ")) for name, _, _ in changed)


def compare_options(old: bytes, new: bytes) -> list[Difference]:
    changed = sorted(differences(releases.named_options(old), releases.named_options(new)))
    return counted("compile_options", "compile-options", [Delta(What.OPTION, *each) for each in changed])


def _is_spread(old: Record, new: Record, found: list[Difference]) -> bool:
    """Whether other hardware, or a sharding over more or fewer devices, already says where it runs."""
    reasons, numbers = {each.reason for each in found}, {len(each.facts["devices"]["used"]) for each in (old, new)}
    return "devices" in reasons or ("sharding" in reasons and len(numbers) > 1)


def _devices_used(old: Record, new: Record, is_explained: bool) -> list[Difference]:
    before, after = old.facts["devices"]["used"], new.facts["devices"]["used"]
    was, now = (
        f"device{'s' * (len(ids) > 1)} {listing([*map(str, ids)], ', ', _LISTED_DEVICES)}" for ids in (before, after)
    )
    # On a GPU, and from JAX 0.12.2 on a CPU too, the options do not say which devices they are for.
    hashed = (options.assigned_devices(record.components["compile_options"]) for record in (old, new))
    if was == now or next(hashed) == next(hashed):
        return []
    return [Difference("compile_options", "devices", [Delta(What.DEVICES_USED, None, was, now)], is_explained)]


def compare_paths(old: bytes, new: bytes) -> list[Difference]:
    was, now = options.cache_path(old), options.cache_path(new)
    if was == now:
        return []
    if was is None or now is None:
        delta = Delta(What.XLA_CACHES, after="off" if now is None else "on")
        return [Difference("compile_options", "compile-options", [delta])]
    return [Difference("compile_options", "cache-path", [Delta(What.CACHE_PATH, None, was, now)])]


def other_codec(was: str, now: str) -> Difference:
    return Difference("compression", "compression", [Delta(What.CODEC, None, was, now)])


def _storage(old: Record, new: Record, differing: set[str], upgraded: bool) -> list[Difference]:
    """Differences in the codec and the cache's path. On their own, they do not stop the hooks serving an entry."""
    found = []
    if "compression" in differing:
        found.append(other_codec(component_text(old, "compression"), component_text(new, "compression")))
    for each in compare_paths(old.components["compile_options"], new.components["compile_options"]):
        found.append(replace(each, side_effect=upgraded and each.reason != "cache-path"))
    return found
