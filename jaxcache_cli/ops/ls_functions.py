"""What `ls --long` and `ls --by` add: the function behind each entry, and its signature."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ..errors import FormatError, MissingError, UnsupportedError
from ..explainer.function_identity import display_name, display_source, short_source
from ..explainer.programs.stablehlo import RecordedProgram
from ..formats import entry as entry_format
from ..formats.executable import Executable, read_executable
from ..formats.hlo import Array, SourceLine
from ..hooks.jax.jax_patterns import CONTROL_FLOW, TRACELESS_OPERATIONS, is_in_jax, is_library
from ..keys.fields import WEAK, Header
from ..keys.names import function_of
from ..keys.record import Record
from ..keys.signature import Argument, Signature, by_name, differences, types_by_name
from ..store import parallel
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.parallel import Progress
from ..words import count, listing
from .catalog import Catalog, ProjectRow
from .entry_details import best_seconds, fill_details
from .ls import ORDERS, Ordering

_UNUSED = "unused"
"""Stands for the type of an argument that the program does not use. That is not in the key, so any type will do."""
_SHORT = 70
"""Characters. A signature up to this long is shown whole."""
_SHOWN_PARTS = 4
_LISTED_LEAVES = 3

_Values = Mapping[str, str | None]
"""The parts of one signature, by name."""
_Home = tuple[str | None, str | None]
"""A named function's file and scope, which stay the same when an edit moves its line."""


class EntryDescription(NamedTuple):
    """Which function an entry is of. Its record says, or else its executable, which takes far longer to read."""

    function: str
    source: str | None
    home: _Home | None = None
    is_recorded: bool = False
    precise_seconds: float | None = None
    signature: Signature | None = None


class DescribedEntry(NamedTuple):
    entry: Entry
    description: EntryDescription

    @property
    def seconds(self) -> float | None:
        precise = self.description.precise_seconds
        return self.entry.compile_seconds if precise is None else precise

    @property
    def identity(self) -> Hashable:
        """A value that is equal for the entries of one function."""
        return function_of(self.entry.module), self.description.home or self.description.source


class FunctionRow(NamedTuple):
    function: str
    source: str | None
    project: str | None
    """The id of the project whose source it is."""
    entries: int
    size_bytes: int
    compile_seconds: float | None
    last_used_ns: int
    rounded_times: int
    """How many entries have only whole seconds, rounded down."""
    unknown_times: int


_FUNCTION_ORDERS: dict[str, Callable[[FunctionRow], Any]] = {
    "last-used": attrgetter("last_used_ns"),
    "size": attrgetter("size_bytes"),
    "compile-time": lambda row: -1 if row.compile_seconds is None else row.compile_seconds,
    "module": lambda row: (row.function, row.source or ""),
}


def _home_of(header: Header) -> _Home | None:
    # Lambdas, namesakes and a library's functions are told apart by their lines alone.
    function = header["function"]
    if not function or function["kind"] == "library" or function["name"] == "<lambda>":
        return None
    is_alone = function["position"] is not None and function["position"][1:] == [1]
    return (function["project"] or function["file"], function["scope"]) if is_alone else None


def _from_header(header: Header) -> EntryDescription:
    name = display_name(header, header["key"])
    return EntryDescription(name, display_source(header), _home_of(header), True, header["seconds"])


def _from_sources(name: str, sources: Sequence[SourceLine]) -> EntryDescription:
    """Describe it by a line in the function of that name. An operation outside `jit` is known by its caller."""
    own = [source for source in sources if not is_library(source.file)] or sources
    for source in own:
        *scope, last = source.function.replace(".<locals>", "").split(".")
        if last.strip("_<>") == name:
            home = None if last == "<lambda>" else (source.file, ".".join(scope))
            return EntryDescription(last, short_source(source.file, source.line), home)
    return EntryDescription(name, short_source(own[-1].file, own[-1].line) if own else None)


def _uniquely_named(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    # What a function closes over has no name, and the leaves of a custom tree may share one.
    named: dict[str, Argument] = {}
    for index, argument in enumerate(arguments):
        is_unique = argument.name and argument.name not in named
        name = (argument.name or "argument") + ("" if is_unique else f" {index}")
        named[name] = argument._replace(name=name)
    return tuple(named.values())


def _signature_of_record(record: Record) -> Signature | None:
    # The call has the names and the weak types, and the module has the shardings and the donation.
    given, statics, program = record.facts["arguments"], record.facts["statics"], RecordedProgram(record)
    if given is None:
        if not program.is_known:
            return None
        given = [(each.name, each.type, True) for each in program.arguments]
    used = [name for name, _, is_used in given if is_used]
    # The module takes more than the call gave if the program has effects.
    named = {each.name: each for each in program.arguments if each.name}
    in_module = iter(program.arguments if len(program.arguments) == len(used) else [named.get(n or "") for n in used])
    arguments = [
        Argument(name, kind, found.sharding, found.donated)
        if is_used and (found := next(in_module))
        else Argument(name, kind if is_used else _UNUSED)
        for name, kind, is_used in given
    ]
    results = tuple(Argument(None, each.type, each.sharding) for each in program.results)
    return Signature(_uniquely_named(arguments), None if statics is None else tuple(statics.items()), results)


def _placement(array: Array) -> str | None:
    memory = None if array.memory_kind in (None, "device") else f"in {array.memory_kind} memory"
    return " ".join(filter(None, (array.sharding, memory))) or None


def _signature_of_executable(facts: Executable) -> Signature | None:
    if facts.parameters is None:
        return None
    arguments = [Argument(each.name, each.type, _placement(each), bool(each.donated)) for each in facts.parameters]
    results = tuple(Argument(None, each.type, _placement(each)) for each in facts.results or ())
    return Signature(_uniquely_named(arguments), None, results)


def _read_executable(cache: EntryStore, entry: Entry) -> Executable:
    try:
        plain = entry_format.open_plain(cache.reader(entry))
    except (FormatError, UnsupportedError, MissingError, OSError):
        return Executable()
    return read_executable(plain[entry_format.HEADER_BYTES :], with_instructions=False)


def _from_record(cache: EntryStore, key: str, with_signature: bool) -> EntryDescription | None:
    if not with_signature:
        header = cache.record_header(key)
        return _from_header(header) if header and header["key"] == key else None
    if record := cache.usable_record(key):
        with contextlib.suppress(FormatError):
            return _from_header(record.header)._replace(signature=_signature_of_record(record))
    return None


def _describe(cache: EntryStore, with_signature: bool, entry: Entry) -> EntryDescription:
    recorded = _from_record(cache, entry.key, with_signature)
    if recorded and (recorded.signature or not with_signature):
        return recorded
    facts = _read_executable(cache, entry)
    found = recorded or _from_sources(display_name(None, entry.key), facts.sources or ())
    return found._replace(signature=_signature_of_executable(facts)) if with_signature else found


def _describe_all(
    cache: EntryStore, entries: Sequence[Entry], progress: Progress, *, with_signatures: bool
) -> list[DescribedEntry]:
    found = cache.spread(parallel.each(partial(_describe, cache, with_signatures)), entries, progress, is_slow=True)
    return list(map(DescribedEntry, entries, found))


def _by_precise_time(catalog: Catalog, entries: Sequence[Entry], progress: Progress) -> Callable[[Entry], float]:
    fill_details(catalog.cache, entries, progress=progress)
    recorded = catalog.records.of(entries)
    return lambda entry: -1 if (seconds := best_seconds(entry, recorded)) is None else seconds


def list_long(
    catalog: Catalog, entries: Sequence[Entry], ordering: Ordering, progress: Progress
) -> list[DescribedEntry]:
    """The rows of `ls --long`, in order. Only those within the limit are read in full."""
    cache, is_by_time = catalog.cache, ordering.sort == "compile-time"
    key = _by_precise_time(catalog, entries, progress) if is_by_time else ORDERS[ordering.sort]
    shown = sorted(entries, key=key, reverse=ordering.is_descending)[: ordering.limit]
    if not is_by_time:
        fill_details(cache, shown, progress=progress)
    return _describe_all(cache, shown, progress, with_signatures=True)


def by_function(rows: Iterable[DescribedEntry]) -> list[list[DescribedEntry]]:
    groups: dict[Hashable, list[DescribedEntry]] = {}
    for row in rows:
        groups.setdefault(row.identity, []).append(row)
    return list(groups.values())


def _summed(name: str, source: str | None, project: str | None, rows: Sequence[DescribedEntry]) -> FunctionRow:
    times = [row.seconds for row in rows if row.seconds is not None]
    return FunctionRow(
        function=name,
        source=source,
        project=project,
        entries=len(rows),
        size_bytes=sum(row.entry.size for row in rows),
        compile_seconds=round(sum(times), 3) if times else None,
        last_used_ns=max(row.entry.last_used_ns for row in rows),
        rounded_times=sum(row.description.precise_seconds is None and row.seconds is not None for row in rows),
        unknown_times=len(rows) - len(times),
    )


def list_functions(
    catalog: Catalog, entries: Sequence[Entry], ordering: Ordering, progress: Progress
) -> list[FunctionRow]:
    """The rows of `ls --by function`, in order. It gives all of them, whatever the limit."""
    fill_details(catalog.cache, entries, progress=progress)
    recorded = catalog.records.of(entries)
    # Two checkouts of one project give the same name and source, and so one row.
    named: dict[tuple[str, str | None, str | None], list[DescribedEntry]] = {}
    for rows in by_function(_describe_all(catalog.cache, entries, progress, with_signatures=False)):
        entry, latest = max(rows, key=lambda row: (row.description.is_recorded, row.entry.last_used_ns))
        project = catalog.compiler(recorded[entry.key].origin) if entry.key in recorded else None
        named.setdefault((latest.function, latest.source, project.id if project else None), []).extend(rows)
    functions = [_summed(*name, rows) for name, rows in named.items()]
    return sorted(functions, key=_FUNCTION_ORDERS[ordering.sort], reverse=ordering.is_descending)


def list_projects(catalog: Catalog, entries: Sequence[Entry], ordering: Ordering) -> list[ProjectRow]:
    """The rows of `ls --by project`, in order. It gives all of them, whatever the limit."""
    order: Callable[[Any], Any] = _FUNCTION_ORDERS[ordering.sort]
    key = (lambda row: (row.project is None, row.project, row.path)) if ordering.sort == "module" else order
    return sorted(catalog.project_rows(entries), key=key, reverse=ordering.is_descending)


def is_jaxs_own(cache: EntryStore, entry: Entry) -> bool:
    """Whether an entry with no record is of one of JAX's small operations.

    All of such an executable comes from one call in the program, which has no function of its name.
    """
    facts = _read_executable(cache, entry)
    name = function_of(facts.module or entry.module)
    callers = [(each.file, each.function) for each in facts.sources or () if not is_in_jax(each.file)]
    names = {function.rpartition(".")[2].strip("_<>") for _, function in callers}
    if not callers:
        return name in TRACELESS_OPERATIONS
    return any(names) and len(set(callers)) == len(callers) and name not in (*names, *CONTROL_FLOW)


def _root(name: str) -> str:
    """The function's parameter that a leaf came in."""
    return name[: match.end()] if (match := re.match(r"(?:kw)?args\[.*?\]|[^\[.]+", name)) else name


def _trees(signature: Signature) -> dict[str, str]:
    """Each large tree of arrays, summed up."""
    leaves: dict[str, list[bool]] = {}
    for name, argument in by_name(signature.arguments).items():
        leaves.setdefault(_root(name), []).append(argument.donated)
    return {
        root: f"{root}: {count(len(donated), 'array')}{' donated' * all(donated)}"
        for root, donated in leaves.items()
        if len(donated) > _LISTED_LEAVES
    }


def _summary(signature: Signature) -> str:
    trees = _trees(signature)
    parts = dict.fromkeys(trees.get(_root(name), text) for name, text in signature.described().items())
    return listing(list(parts), ", ", 2 * _SHOWN_PARTS) or signature.describe_arguments()


def _differing(rows: Sequence[_Values]) -> list[str]:
    differing = {name for row in rows[1:] for name, _, _ in differences(rows[0], row)}
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name in differing]


def _telling(rows: Mapping[Signature, _Values]) -> dict[Signature, list[str]]:
    """For each row, a few names such that any two rows that differ do so in a name that both are given.

    The name with the most values splits the rows, and each share is split again.
    """
    found: dict[Signature, list[str]] = {signature: [] for signature in rows}
    pending = [list(rows)]
    while pending:
        share = pending.pop()
        if names := _differing([rows[signature] for signature in share]):
            best = max(names, key=lambda name: len({rows[signature].get(name) for signature in share}))
            split: dict[str | None, list[Signature]] = {}
            for signature in share:
                found[signature].append(best)
                split.setdefault(rows[signature].get(best), []).append(signature)
            pending += split.values()
    return found


def _plain_types(signature: Signature) -> _Values:
    types = types_by_name(signature.arguments)
    return {name: None if kind == _UNUSED else kind.removeprefix(WEAK) for name, kind in types.items()}


def _comparable(parts: Mapping[Signature, _Values]) -> list[dict[Signature, _Values]]:
    """The sets of rows to compare. An executable says less than a record, so between those only types count."""
    kinds = [
        {signature: values for signature, values in parts.items() if (signature.statics is None) == is_partial}
        for is_partial in (False, True)
    ]
    if all(kinds):
        kinds.append({signature: _plain_types(signature) for signature in parts})
    return kinds


def _worded(parts: Mapping[str, str], telling: Sequence[str], differing: Sequence[str]) -> str:
    """The parts to show. One leaf stands for its tree, so that a wider model does not hide a larger batch."""
    shown = dict.fromkeys(telling)
    for name in differing:
        if len(shown) < _SHOWN_PARTS and _root(name) not in map(_root, shown):
            shown[name] = None
    if len(shown.keys() | differing) <= _SHOWN_PARTS:
        shown |= dict.fromkeys(differing)
    texts = [text for name, text in parts.items() if name in shown]
    texts += [f"no {name}" for name in shown if name not in parts]
    return ", ".join([*texts, "..."] if parts.keys() - shown.keys() else texts)


def _contrast_arguments(signatures: Sequence[Signature]) -> dict[Signature, str]:
    """The arguments in which each differs from the others. Where none does, each is summed up."""
    whole = {signature: signature.describe_arguments() for signature in signatures}
    if all(len(text) <= _SHORT for text in whole.values()):
        return whole
    parts = {signature: _trees(signature) | signature.described() for signature in signatures}
    telling: dict[Signature, list[str]] = {signature: [] for signature in parts}
    differing: dict[Signature, dict[str, None]] = {signature: {} for signature in parts}
    for rows in _comparable(parts):
        # Leaves that come and go show in their tree's count.
        names = [
            name
            for name in _differing(list(rows.values()))
            if all(name in row or _root(name) not in row for row in rows.values())
        ]
        for signature, own in _telling(rows).items():
            telling[signature] += own
            differing[signature] |= dict.fromkeys(name for name in names if name in parts[signature])
    return {
        signature: _worded(own, telling[signature], list(differing[signature]))
        if telling[signature]
        else _summary(signature)
        for signature, own in parts.items()
    }


def _contrast_results(signatures: Sequence[Signature]) -> dict[Signature, str]:
    """The results in which each differs, for signatures with the same arguments, such as those of `jnp.zeros`."""
    rows = {
        each: {name: str(result) for name, result in by_name(each.results, "result").items()} for each in signatures
    }
    texts = {}
    for signature, names in _telling(rows).items():
        if len(signature.results) <= _LISTED_LEAVES:
            texts[signature] = ", ".join(rows[signature].values()) or "no results"
        else:
            texts[signature] = ", ".join([*(f"{name}: {rows[signature].get(name, 'none')}" for name in names), "..."])
    return texts


def shorten_signatures(signatures: Iterable[Signature]) -> dict[Signature, str]:
    """One function's signatures, each cut to the part in which it differs. Results show only if nothing else does."""
    by_arguments: dict[Signature, list[Signature]] = {}
    for signature in dict.fromkeys(signatures):
        by_arguments.setdefault(signature._replace(results=()), []).append(signature)
    texts = {}
    for arguments, takes in _contrast_arguments(list(by_arguments)).items():
        if len(alike := by_arguments[arguments]) == 1:
            texts[alike[0]] = takes
        else:
            texts |= {signature: f"{takes} -> {gives}" for signature, gives in _contrast_results(alike).items()}
    return texts
