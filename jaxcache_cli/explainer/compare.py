"""What differs between two recorded keys, the cause first and its side effects last."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..formats import options, releases
from ..formats.wire import Message
from ..keys.record import Record
from ..words import clipped, listing
from .changes import Change
from .compare_programs import compare_programs
from .components import component_text, describe_backend, describe_devices, flags_of

_PROGRAM_EDITS = ("program", "unknown", "sharding")


def compare(old: Record, new: Record) -> list[Change]:
    before, after = old.header["digests"], new.header["digests"]
    differing = {name for name in {*before, *after} if before.get(name) != after.get(name)}
    changes = _environment_changes(old, new, differing)
    reasons = {change.reason for change in changes}
    upgraded = "jaxlib-version" in reasons or old.header["platform"] != new.header["platform"]
    if "compile_options" in differing:
        for change in option_changes(old.components["compile_options"], new.components["compile_options"]):
            changes.append(replace(change, side_effect=upgraded or _follows_from_flags(old, new)))
    if "computation" in differing:
        # Another release, other devices or another partitioner lower the same source differently.
        relowered = upgraded or "devices" in reasons or any("shardy" in change.message for change in changes)
        changes += [
            replace(change, side_effect=True) if upgraded or (relowered and change.reason in _PROGRAM_EDITS) else change
            for change in compare_programs(old, new)
        ]
        if upgraded:
            changes = [replace(c, side_effect=False) if c.reason == "signature" else c for c in changes]
    changes += _device_choice_changes(old, new, is_explained=bool(changes))
    changes += _storage_changes(old, new, differing, upgraded)
    for name in sorted(differing - {change.component for change in changes}):
        reason = {"accelerator_config": "devices", "compile_options": "compile-options"}.get(name, "unknown")
        changes.append(Change(name, reason, _OPAQUE.get(name, f"its {name} changed"), side_effect=bool(changes)))
    changes.sort(key=lambda change: change.side_effect)
    return [replace(changes[0], side_effect=False), *changes[1:]] if changes else []


_OPAQUE = {
    "accelerator_config": "the devices have the same names, but their features or their topology differ",
    "compile_options": "the compile options that JAX sets for each program changed",
}


def _environment_changes(old: Record, new: Record, differing: set[str]) -> list[Change]:
    changes = []
    if "jaxlib_version" in differing:
        message = f"jaxlib changed from {old.header['jaxlib']} to {new.header['jaxlib']}"
        changes.append(Change("jaxlib_version", "jaxlib-version", message, "Pin jaxlib, or warm the cache again."))
    elif "build" in differing:
        was, now = ((record.header["build"] or "unknown")[:12] for record in (old, new))
        changes.append(Change("build", "jaxlib-version", f"the build of jaxlib changed from {was} to {now}"))
    upgraded = bool(changes)
    devices = []
    was, now = describe_devices(old.facts["devices"]), describe_devices(new.facts["devices"])
    if "accelerator_config" in differing and was != now:
        remedy = "Entries fit only the hardware that compiled them."
        devices = [Change("accelerator_config", "devices", f"the devices changed from {was} to {now}", remedy)]
    other_platform = old.header["platform"] != new.header["platform"]
    backend = []
    if "backend_version" in differing:
        message = f"the backend changed from {describe_backend(old)} to {describe_backend(new)}"
        if old.facts["backend"] == new.facts["backend"]:
            was, now = (repr(component_text(record, "backend_version")) for record in (old, new))
            message = f"the backend's version, as JAX hashes it, changed from {clipped(was)} to {clipped(now)}"
        backend = [Change("backend_version", "backend-version", message, side_effect=upgraded or other_platform)]
    changes += backend + devices
    if "xla_flags" in differing:
        items = _flag_changes(_flags_by_name(old), _flags_by_name(new))
        message = f"the XLA flag {listing(items)}" if items else "the XLA flags changed"
        changes.append(Change("xla_flags", "xla-flags", message, weight=max(1, len(items))))
    if "custom_hook" in differing:
        was, now = (clipped(repr(component_text(record, "custom_hook"))) for record in (old, new))
        changes.append(Change("custom_hook", "custom-hook", f"cache_key.custom_hook changed from {was} to {now}"))
    return changes


def _flags_by_name(record: Record) -> dict[str, list[str]]:
    """Each flag's values, in the order in which they were given. `-flag` and `--noflag` are spellings of `--flag`."""
    values: dict[str, list[str]] = {}
    for flag in flags_of(record):
        name, equals, value = flag.partition("=")
        if spelled := re.fullmatch(r"--?(no(?=xla))?(.+)" if not equals else r"--?()(.+)", name):
            name, value = f"--{spelled[2]}", value if equals else "negated" if spelled[1] else "set"
        values.setdefault(name, []).append(value if equals or spelled else "set")
    return values


def _flag_changes(before: dict[str, list[str]], after: dict[str, list[str]]) -> list[str]:
    items = []
    for name in sorted({*before, *after}):
        was, now = (flags.get(name, ["unset"]) for flags in (before, after))
        if was != now and sorted(was) == sorted(now):
            orders = (clipped(" then ".join(values)) for values in (was, now))
            items.append("{} is repeated in another order: it was {}, and is now {}".format(name, *orders))
        elif was != now:
            items.append(f"{name} changed from {clipped(' and '.join(was))} to {clipped(' and '.join(now))}")
    return items


def _differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]


def _setting_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [
        f"{name} changed from {clipped(before.get(name, 'unset'))} to {clipped(after.get(name, 'unset'))}"
        for name in _differing(before, after)
    ]


def _follows_from_flags(old: Record, new: Record) -> bool:
    """XLA parses its flags into the debug options, not always under the same name."""
    if flags_of(old) == flags_of(new):
        return False
    before, after = (Message(record.components["compile_options"]) for record in (old, new))
    names = _differing(*(releases.named_options(record.components["compile_options"]) for record in (old, new)))
    return before.blobs(7) == after.blobs(7) and all(name.startswith(("xla_", "debug ")) for name in names)


def option_changes(old: bytes, new: bytes) -> list[Change]:
    items = _setting_changes(releases.named_options(old), releases.named_options(new))
    message = f"the compile option {listing(items)}"
    return [Change("compile_options", "compile-options", message, weight=len(items))] if items else []


def _device_choice_changes(old: Record, new: Record, is_explained: bool) -> list[Change]:
    was, now = (listing(list(map(str, record.facts["devices"]["used"])), ", ", 8) for record in (old, new))
    # On a GPU, and from JAX 0.12.2 on a CPU too, the options do not say which devices they are for.
    hashed = (options.assigned_devices(record.components["compile_options"]) for record in (old, new))
    if was == now or next(hashed) == next(hashed):
        return []
    message = f"the devices that it runs on changed from [{was}] to [{now}]"
    return [Change("compile_options", "devices", message, side_effect=is_explained)]


def path_changes(old: bytes, new: bytes) -> list[Change]:
    was, now = options.cache_path(old), options.cache_path(new)
    if was == now:
        return []
    if was is None or now is None:
        message = (
            f"XLA's own caches were turned {'off' if now is None else 'on'} (jax_persistent_cache_enable_xla_caches)"
        )
        return [Change("compile_options", "compile-options", message)]
    message = f"the cache's path, which this JAX hashes, changed from {was} to {now}"
    return [Change("compile_options", "cache-path", message, "Spell it the same way, or run `jaxcache relocate`.")]


def codec_change(was: str, now: str) -> Change:
    remedy = "Install zstandard here, or run `jaxcache relocate --codec zlib`." if now == "zlib" else None
    return Change("compression", "compression", f"the codec changed from {was} to {now}", remedy)


def _storage_changes(old: Record, new: Record, differing: set[str], upgraded: bool) -> list[Change]:
    """These come last: on their own, they do not stop the hooks from serving an entry."""
    changes = []
    if "compression" in differing:
        changes.append(codec_change(component_text(old, "compression"), component_text(new, "compression")))
    for change in path_changes(old.components["compile_options"], new.components["compile_options"]):
        changes.append(replace(change, side_effect=upgraded and change.reason != "cache-path"))
    return changes
