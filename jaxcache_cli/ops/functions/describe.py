"""Which function an entry is of. Its record says, or else its executable, which takes far longer to read."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from ...errors import FormatError, MissingError, UnsupportedError
from ...explainer.identity import display_name, display_source
from ...explainer.stablehlo import short_source
from ...formats import entry as entry_format
from ...formats.executable import Executable, read_executable
from ...formats.hlo import SourceLine
from ...hooks.jax.spellings import is_library
from ...keys.fields import Header
from ...keys.names import function_of
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.parallel import Progress, each
from . import signature
from .signature import Signature

_Home = tuple[str | None, str | None]
"""A named function's file and scope, which stay the same when an edit moves its line."""


class Description(NamedTuple):
    function: str
    source: str | None
    home: _Home | None = None
    is_recorded: bool = False
    precise_seconds: float | None = None
    signature: Signature | None = None


class Described(NamedTuple):
    entry: Entry
    description: Description

    @property
    def seconds(self) -> float | None:
        precise = self.description.precise_seconds
        return self.entry.compile_seconds if precise is None else precise

    @property
    def identity(self) -> Hashable:
        """Equal for the entries of one function."""
        return function_of(self.entry.module), self.description.home or self.description.source


def _home_of(header: Header) -> _Home | None:
    """Lambdas, namesakes and a library's functions are told apart by their lines alone."""
    function = header["function"]
    if not function or function["kind"] == "library" or function["name"] == "<lambda>":
        return None
    is_alone = function["position"] is not None and function["position"][1:] == [1]
    return (function["project"] or function["file"], function["scope"]) if is_alone else None


def _from_header(header: Header) -> Description:
    name = display_name(header, header["key"])
    return Description(name, display_source(header), _home_of(header), True, header["seconds"])


def _from_sources(name: str, sources: Sequence[SourceLine]) -> Description:
    """A line in the function of that name. An operation outside `jit` has none, and is known by its caller."""
    own = [source for source in sources if not is_library(source.file)] or sources
    for source in own:
        *scope, last = source.function.replace(".<locals>", "").split(".")
        if last.strip("_<>") == name:
            home = None if last == "<lambda>" else (source.file, ".".join(scope))
            return Description(last, short_source(source.file, source.line), home)
    return Description(name, short_source(own[-1].file, own[-1].line) if own else None)


def _read_executable(cache: EntryStore, entry: Entry) -> Executable:
    try:
        plain = entry_format.open_plain(cache.reader(entry))
    except (FormatError, UnsupportedError, MissingError, OSError):
        return Executable()
    return read_executable(plain[entry_format.HEADER_BYTES :], with_instructions=False)


def _from_record(cache: EntryStore, key: str, with_signature: bool) -> Description | None:
    if not with_signature:
        header = cache.record_header(key)
        return _from_header(header) if header and header["key"] == key else None
    if record := cache.usable_record(key):
        with contextlib.suppress(FormatError):
            return _from_header(record.header)._replace(signature=signature.of_record(record))
    return None


def _describe(cache: EntryStore, with_signature: bool, entry: Entry) -> Description:
    recorded = _from_record(cache, entry.key, with_signature)
    if recorded and (recorded.signature or not with_signature):
        return recorded
    facts = _read_executable(cache, entry)
    found = recorded or _from_sources(display_name(None, entry.key), facts.sources or ())
    return found._replace(signature=signature.of_executable(facts)) if with_signature else found


def describe(
    cache: EntryStore, entries: Sequence[Entry], progress: Progress, *, with_signatures: bool
) -> list[Described]:
    found = cache.spread(each(partial(_describe, cache, with_signatures)), entries, progress, is_slow=True)
    return list(map(Described, entries, found))
