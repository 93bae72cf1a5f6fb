"""`inspect`: opens an entry, an Exported or an AOT pickle, telling which by its content."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..errors import FormatError, JaxCacheError, MissingError, UnsupportedError
from ..formats import entry as entry_format
from ..formats.executable import Executable, read_executable
from ..formats.hlo import Array
from ..keys.names import entry_key
from ..keys.record import Record
from ..settings import Location, is_url, locate
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.local import LocalEntryStore
from .resolve import cache_of, resolve_in

if TYPE_CHECKING:
    from ..explainer.profile.lines import Line
    from ..formats.exported import Exported


@dataclass(frozen=True)
class Artifact:
    """An opened entry, Exported or pickle."""

    kind: Literal["entry", "exported", "aot"]
    path: str
    size_bytes: int
    content: memoryview
    """The executable, or the whole of an Exported."""
    codec: str | None = None
    checksummed: bool | None = None
    compile_seconds: int | None = None
    entry: Entry | None = None
    record: Record | None = None


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Put the file's path into the errors that reading it raises."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{path} is damaged: {error}. In a cache, `jaxcache verify --fix` removes it.") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot read {path}: {error}.") from None


def _open_compressed(cache: EntryStore, name: str, size: int, entry: Entry | None) -> Artifact:
    path, head = f"{cache.place}/{name}", cache.store.read(name, 32)
    with naming(path):
        plain = entry_format.open_plain(lambda: cache.store.stream(name))
    return Artifact(
        "entry",
        path,
        size,
        plain[entry_format.HEADER_BYTES :],
        entry_format.codec_of(head),
        entry_format.has_checksum(head),
        entry_format.compile_seconds(plain),
        entry,
        cache.usable_record(entry.key) if entry else None,
    )


def open_entry(cache: EntryStore, entry: Entry) -> Artifact:
    return _open_compressed(cache, entry.name, entry.size, entry)


def _open_file(path: str) -> Artifact:
    from ..formats import aot, exported

    folder, name = os.path.split(path)
    cache, size, key = LocalEntryStore(folder), os.path.getsize(path), entry_key(name)
    is_compressed = entry_format.codec_of(cache.store.read(name, 32)) is not None
    if size and not (key and is_compressed):
        with open(path, "rb") as file, naming(path):
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            # An Exported has no magic number, and its first bytes can look like anything.
            if exported.find_module(data) is not None:
                return Artifact("exported", path, size, data)
            if aot.is_pickle(data) and (executable := aot.find_executable(data)) is not None:
                return Artifact("aot", path, size, executable)
    if not key and not is_compressed:
        raise UnsupportedError(f"{path} is not a cache entry, a serialized Exported or a pickled executable.")
    return _open_compressed(cache, name, size, cache.find(key) if key else None)


def open_artifact(location: Location, text: str) -> Artifact:
    if text and not is_url(text):
        path = locate(text).place
        if os.path.isfile(path):
            return _open_file(path)
        if "/" in text and os.path.exists(path):
            raise JaxCacheError(f"{text} is not a file. To see what a directory holds, run `jaxcache ls --dir {text}`.")
    cache, text = cache_of(location, text)
    return open_entry(cache, resolve_in(cache, text))


def read_facts(artifact: Artifact) -> Executable | Exported:
    if artifact.kind == "exported":
        from ..formats.exported import read_exported

        with naming(artifact.path):
            return read_exported(artifact.content)
    facts = read_executable(artifact.content)
    if artifact.record:
        from ..explainer.programs.stablehlo import RecordedProgram

        program = RecordedProgram(artifact.record)
        facts.parameters = _named(facts.parameters, [slot.name for slot in program.arguments])
        facts.results = _named(facts.results, [slot.name for slot in program.results])
    return facts


class CountedLines(NamedTuple):
    function: str
    lines: list[Line]
    changed: list[str]
    """The files that have been edited since, so that their lines may have moved."""


def read_lines(artifact: Artifact) -> CountedLines:
    from ..explainer.evidence import Evidence
    from ..explainer.function_identity import display_name
    from ..explainer.profile.lines import ProgramSource, lines_of_program
    from ..explainer.programs.counts import OperationCounts

    note = artifact.record
    if artifact.entry and not (note and note.text):
        note = Evidence(artifact.path.rpartition("/")[0]).note(artifact.entry.key)
    if note is None:
        cure = "Run its program once under `jaxcache run`." if artifact.entry else "Give a key of a cache."
        raise MissingError(f"--lines reads an entry's record, and {artifact.path} has none. {cure}")
    if not note.text:
        raise MissingError(f"the record of {artifact.path} lacks its program, which was too large to keep.")
    with naming(artifact.path):
        lines, source = lines_of_program(OperationCounts(note)), ProgramSource(note)
    changed = sorted({line.place.file for line in lines if line.place and source.has_changed(line.place.file)})
    return CountedLines(display_name(note.header, note.key), lines, changed)


def _named(arrays: list[Array] | None, names: list[str | None]) -> list[Array] | None:
    """The arrays with the record's names. An executable names no results, nor its parameters if it was replayed."""
    if arrays is None or len(arrays) != len(names):
        return arrays
    return [replace(array, name=array.name or name) for array, name in zip(arrays, names, strict=True)]
