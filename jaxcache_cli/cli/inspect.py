"""`inspect` and `extract`, which show what one entry, Exported or AOT pickle holds."""

from __future__ import annotations

import enum
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import JaxCacheError
from ..formats.entry import HEADER_BYTES
from ..formats.executable import Executable
from ..formats.hlo import Array
from ..hooks.jax.jax_patterns import is_library
from ..keys.names import hash_of
from ..ops.inspect import Artifact, open_artifact, read_facts, read_lines
from ..ops.output_files import replacing
from ..units import format_seconds, format_size, iso_time
from ..words import count, listing, printable
from . import options, output

if TYPE_CHECKING:
    from ..formats.exported import Exported

_SHOWN_ARRAYS = 12
_SHOWN_ITEMS = 6


def inspect(
    context: typer.Context,
    subject: options.KeyOrFile,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List every parameter, result, CPU feature or line.")
    ] = False,
    lines: Annotated[bool, typer.Option("--lines", help="Count its program's operations by your source line.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what an entry, an Exported or an AOT pickle holds."""
    artifact = open_artifact(options.location_of(context), subject)
    counted = read_lines(artifact) if lines else None
    if counted and not as_json:
        from .compile_cost import show_lines

        show_lines(counted, everything)
        return
    facts = read_facts(artifact)
    if as_json:
        output.emit(**_data(artifact, facts), **({"lines": counted.lines} if counted else {}))
    elif isinstance(facts, Executable):
        show_executable(artifact, facts, everything)
    else:
        _show_exported(artifact, facts, everything)
    if isinstance(facts, Executable) and facts.unread:
        output.note(f"Some facts are unknown: {'; '.join(facts.unread)}.")


def _data(artifact: Artifact, facts: Executable | Exported) -> dict[str, Any]:
    entry = artifact.entry
    data = {
        "kind": artifact.kind,
        "path": artifact.path,
        "key": entry and entry.key,
        "size_bytes": artifact.size_bytes,
        "compile_seconds": artifact.compile_seconds,
        "codec": artifact.codec,
        "last_used": entry and iso_time(entry.last_used_ns),
        "pinned": entry and entry.pinned,
        "uncompressed_bytes": len(artifact.content) + HEADER_BYTES if artifact.kind == "entry" else None,
        "checksummed": artifact.checksummed,
        "platforms": None,
        **output.plain_data(Executable()),
        **output.plain_data(facts),
    }
    if not isinstance(facts, Executable):
        return data | {"module": facts.name, "platform": facts.platforms[0] if len(facts.platforms) == 1 else None}
    return data | {"module": entry.module if entry else facts.module}


def _show_arrays(title: str, arrays: Sequence[Array] | None, everything: bool) -> None:
    if not arrays:
        return
    output.heading(f"{title} ({len(arrays):,})")
    is_summary = len(arrays) > _SHOWN_ARRAYS and not everything
    shown = arrays[:_SHOWN_ITEMS] if is_summary else arrays
    rows = [
        (a.name or f"#{i}", a.type, a.memory_kind or "unknown", a.sharding or "", "donated" if a.donated else "")
        for i, a in enumerate(shown)
    ]
    header = ("NAME", "TYPE", "MEMORY", "SHARDING" if any(array.sharding for array in shown) else "", "")
    output.table(rows, "fllll", header=header, indent=2)
    if is_summary:
        rest = arrays[len(shown) :]
        kinds = [f"{number} x {kind}" for kind, number in Counter(array.type for array in rest).most_common()]
        marks = Counter(f"in {array.memory_kind} memory" for array in rest if array.memory_kind)
        marks.update("donated" for array in rest if array.donated)
        summary = "; ".join([listing(kinds, ", ", 4), *(f"{number} {mark}" for mark, number in marks.items())])
        output.line(f"and {len(rest):,} more (--all lists them): {summary}", indent=2, hang=2)


def _target(facts: Executable, everything: bool) -> str:
    target = dict(facts.target or {})
    if not everything:
        target.pop("libtpu", None)
        if features := target.pop("features", None):
            target["features"] = count(features.count(",") + 1, "feature")
    words = [
        f"compute capability {value}" if name == "compute_capability" else value.replace(",", ", ")
        for name, value in target.items()
    ]
    devices = count(facts.devices, "device") if facts.devices else None
    return ", ".join(filter(None, [facts.platform or "unknown", devices])) + (f" ({'; '.join(words)})" if words else "")


def _compile_time(artifact: Artifact) -> str | None:
    if artifact.record and (seconds := artifact.record.header["seconds"]):
        return format_seconds(seconds)
    if artifact.compile_seconds is None:
        return None
    return f"{artifact.compile_seconds} s" if artifact.compile_seconds else "under 1 s"


def show_executable(artifact: Artifact, facts: Executable, everything: bool) -> None:
    entry, memory, limit = artifact.entry, facts.memory, sys.maxsize if everything else _SHOWN_ITEMS
    sizes = {"arguments": memory.argument_bytes, "outputs": memory.output_bytes, "temporaries": memory.temp_bytes}
    size = format_size(artifact.size_bytes)
    if artifact.codec:
        checksum = "with" if artifact.checksummed else "no"
        size += f" ({artifact.codec}, {checksum} checksum), {format_size(len(artifact.content))} uncompressed"
    own_first = sorted(facts.sources or (), key=lambda source: (is_library(source.file), source.function == "<module>"))
    sources = [f"{os.path.basename(source.file)}:{source.line} ({source.function})" for source in own_first]
    output.line((entry.module if entry else facts.module) or os.path.basename(artifact.path), bold=True)
    output.labelled(
        [
            ("Hash", hash_of(entry.key) if entry else None),
            ("Kind", "a pickled executable (not unpickled)" if artifact.kind == "aot" else None),
            ("Runs on", _target(facts, everything)),
            ("Compile", _compile_time(artifact)),
            ("Size", size),
            ("Memory", ", ".join(f"{name} {'unknown' if n is None else format_size(n)}" for name, n in sizes.items())),
            ("Last used", iso_time(entry.last_used_ns) + (" (pinned)" if entry.pinned else "") if entry else None),
            ("Source", listing(sources, ", ", limit if everything else 3)),
        ]
    )
    _show_arrays("Parameters", facts.parameters, everything)
    _show_arrays("Results", facts.results, everything)
    if facts.operations:
        operations = [f"{name} {number:,}" for name, number in facts.operations.items() if name != "parameter"]
        constants = [f"{constant.type} {format_size(constant.size_bytes)}" for constant in facts.constants or ()]
        parts = [f"{name} {format_size(size)}" for name, size in (facts.bytes_by_part or {}).items()]
        output.line()
        output.labelled(
            [
                ("Operations", listing(operations, ", ", limit)),
                ("Custom calls", listing(facts.custom_calls or [], ", ", limit)),
                ("Constants", listing(constants, ", ", limit)),
                ("Bytes", ", ".join(parts)),
            ]
        )


def _show_exported(artifact: Artifact, facts: Exported, everything: bool) -> None:
    versions = [
        f"calling convention {facts.calling_convention}",
        facts.stablehlo_version and f"StableHLO {facts.stablehlo_version}",
    ]
    effects = [*(f"{name} (ordered)" for name in facts.ordered_effects), *facts.unordered_effects]
    output.line(facts.name, bold=True)
    output.labelled(
        [
            ("Kind", "a serialized jax.export.Exported"),
            ("Runs on", f"{', '.join(facts.platforms)}; {count(facts.devices, 'device')}"),
            ("Versions", ", ".join(filter(None, [*versions, facts.jax_version and f"JAX {facts.jax_version}"]))),
            ("Size", f"{format_size(artifact.size_bytes)}, of which the module is {format_size(facts.module_bytes)}"),
            ("Takes", facts.in_tree if everything or len(facts.in_tree) < 300 else None),
            ("Returns", facts.out_tree if everything or len(facts.out_tree) < 300 else None),
            ("VJP order", str(facts.vjp_order)),
            ("Effects", ", ".join(effects) or "none"),
            ("Checks off", ", ".join(facts.disabled_checks) or "none"),
        ]
    )
    _show_arrays("Parameters", facts.parameters, everything)
    _show_arrays("Results", facts.results, everything)


class ExtractedPart(str, enum.Enum):
    executable = "executable"
    hlo = "hlo"
    stablehlo = "stablehlo"


def extract(
    context: typer.Context,
    subject: options.KeyOrFile,
    part: Annotated[
        ExtractedPart, typer.Option("--as", help="The raw executable, optimized HLO text or StableHLO text.")
    ],
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Whose jaxlib prints the text. Default: ours, else `python`'s.")
    ] = None,
) -> None:
    """Write out one part of an entry, an Exported or an AOT pickle."""
    from ..ops.extract import extract_executable, extract_hlo, extract_stablehlo

    path = None if path == "-" else path
    if part is ExtractedPart.executable and path is None and sys.stdout.isatty():
        raise JaxCacheError("an executable is binary, and stdout is a terminal. Pass -o FILE, or redirect it.")
    artifact = open_artifact(options.location_of(context), subject)
    if path and os.path.realpath(path) == artifact.path:
        raise JaxCacheError(f"{path} is the file that is being read. Choose another for -o.")
    as_text = extract_hlo if part is ExtractedPart.hlo else extract_stablehlo
    data = extract_executable(artifact) if part is ExtractedPart.executable else memoryview(as_text(artifact, python))
    if path is not None:
        with replacing(path) as file:
            if part is ExtractedPart.executable and file.isatty():
                raise JaxCacheError(f"an executable is binary, and {path} is a terminal. Name a file.")
            file.write(data)
    elif sys.stdout.isatty():
        output.write("\n".join(map(printable, str(data, "utf-8", "replace").split("\n"))))
    else:
        output.write(data)
