"""A key's components, in words."""

from __future__ import annotations

from collections.abc import Sequence

from ..formats import options, releases
from ..keys.fields import Devices
from ..keys.record import Record
from ..keys.signature import Argument, tree_of
from ..words import count, listing
from .function_identity import display_name, display_source
from .programs.stablehlo import RecordedProgram

_LISTED_ARGUMENTS = 16
_LISTED_LEAVES = 6


def describe_arguments(arguments: Sequence[Argument]) -> str:
    """The arguments in words. A large tree is summed up, so that a model does not hide the batch behind it."""
    trees: dict[str, list[Argument]] = {}
    for index, argument in enumerate(arguments):
        trees.setdefault(tree_of(argument.name or f"#{index}"), []).append(argument)
    items: list[str] = []
    for name, leaves in trees.items():
        if len(leaves) <= _LISTED_LEAVES:
            items += map(str, leaves)
        else:
            donated = " donated" if all(leaf.donated for leaf in leaves) else ""
            items.append(f"{name}: {len(leaves)} arrays{donated}")
    return listing(items, ", ", _LISTED_ARGUMENTS) or "no arguments"


def describe_devices(devices: Devices) -> str:
    """All the devices that the backend has, in words, since that is what JAX hashes."""
    kinds = " + ".join(f"{number} x {kind}" for kind, number in devices["kinds"].items())
    processes = count(devices["processes"], "process", "processes") if devices["processes"] > 1 else None
    details = [devices["cpu"], processes]
    return f"{kinds} ({', '.join(filter(None, details))})" if any(details) else kinds


def describe_backend(record: Record) -> str:
    platform, version = record.facts["backend"]
    # A GPU's version names its platform, as in "cuda 13000".
    return " ".join((version if platform in (version, "gpu") else f"{platform} {version}").split())


def describe_changed_options(serialized: bytes, versions: list[str]) -> str:
    changed = [f"{name}={value}" for name, value in releases.changed_options(serialized, versions).items()]
    return ", ".join(changed) or "the defaults"


def describe_options(serialized: bytes, versions: list[str], path_note: str = "cache path") -> str:
    path = options.cache_path(serialized)
    return describe_changed_options(serialized, versions) + (f"; {path_note} {path}" if path is not None else "")


def flags_of(record: Record) -> list[str]:
    return [flag for flags in record.facts["flags"].values() for flag in flags]


def component_text(record: Record, name: str) -> str:
    return record.components.get(name, b"").decode(errors="replace")


def describe_call(record: Record) -> str:
    facts, program = record.facts, RecordedProgram(record)
    given = [Argument(name, kind) for name, kind, used in facts["arguments"] or () if used]
    is_known = program.is_known or facts["arguments"] is not None
    statics = listing([f"{name}={value}" for name, value in (facts["statics"] or {}).items()], ", ", 6)
    arguments = describe_arguments(program.arguments or given) if is_known else "unknown arguments"
    return arguments + (f"; static: {statics}" if statics else "")


def describe_components(record: Record) -> dict[str, str]:
    header, facts, source = record.header, record.facts, display_source(record.header)
    computation = display_name(header, record.key) + (f" ({source})" if source else "") + f" of {describe_call(record)}"
    build = f", build {header['build'][:12]}" if header["build"] else ""
    is_hashed = "backend_version" in record.components
    return {
        "computation": computation,
        "jaxlib_version": f"jaxlib {header['jaxlib']}{build} (with jax {facts['jax']})",
        "backend_version": describe_backend(record) + ("" if is_hashed else " (this release does not hash it)"),
        "xla_flags": " ".join(flags_of(record)) or "none",
        "compile_options": describe_options(record.components["compile_options"], [header["jaxlib"]]),
        "accelerator_config": f"{describe_devices(facts['devices'])}; runs on {len(facts['devices']['used'])}",
        "compression": component_text(record, "compression"),
        "build": "added by the hooks, since another compilation has the key that JAX makes",
        "input_files": "added by the hooks, for what is in the files that XLA's flags name",
        "custom_hook": repr(hook) if (hook := component_text(record, "custom_hook")) else "none",
    }
