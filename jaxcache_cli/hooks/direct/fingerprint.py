"""The fingerprint of a call over what a manifest names, and what differs between two."""

from __future__ import annotations

import builtins
import functools
import hashlib
import json
import logging
import os
import pathlib
import re
import stat
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ModuleSpec
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

from ...debug import swallowing
from ...keys.masking import TAG_DIGITS
from ...words import listing
from ..capture.introspection import (
    OUR_FOLDER,
    closure_of,
    defined_as,
    file_of,
    file_version,
    module_named,
    owner_of_file,
    owner_of_module,
    package_of,
)
from .allowlist import OPTREE, WATCHED, RefusalError
from .describers import CODE_LABEL, describe_logger, new_walk, own_code_label
from .jax import executable
from .jax.patch_scan import PatchScan
from .shortcut import EVERY_FUNCTION, SUBCLASSES, Fact, Manifest, label_of
from .walk import ATOMS, ArrayDigests, Intrusion, LruCache, Place, Position, Reads, Rows, Walk, hashed

# Shortcuts store labels, and how one begins is all that they have of its kind.
_TEXT_LABEL, _PACKAGE_LABEL, _PATCH_LABEL = "the text of ", "the package ", "the patch to "
_JAXS_CODE, _JAXS_PART = "JAX's own code", "what is in "
_ONLY_NOTED = (_TEXT_LABEL, _JAXS_PART)
MARK_LABEL = "an earlier call that fills "
_VAGUE = (_JAXS_CODE, executable.CONTEXT, CODE_LABEL, MARK_LABEL)

_ABSENT = ("no such global",)
_WALKED = ("global", "tested", "ran", "parts")
_ALWAYS_USED = ("jax", "jaxlib", "numpy", "ml_dtypes", "opt_einsum", "scipy")

Roots = list[tuple[str, object]]
"""The function, the options of `jit`, and the arguments' static parts, each with its label."""
SeenParts = dict[int, set[str] | None]
"""By an object's id, the names that were read of it. With None it counts whole, as does one that was never met."""


class TraceFingerprint(NamedTuple):
    """A digest of all that a trace depends on, with what the walk met on the way."""

    manifest: Manifest
    rows: Rows
    """What the walk wrote, which tracing must leave as it is."""
    digest: str
    objects: dict[Any, Any]
    """The objects that it met, by their places in those rows."""
    texts: list[str | bytes]
    codes: list[CodeType]
    walk: Walk

    def parts(self) -> SeenParts:
        names = {fact.subject: set(_names_in(fact.detail)) for fact in self.manifest.of_kind("parts")}
        return {id(each): names.get(_spelled(place)) for place, each in self.objects.items()}

    def notes(self) -> dict[str, str]:
        parts = {_JAXS_PART + place: _tag(checksum) for place, checksum in self.walk.scan.checksums.items()}
        return self.rows.notes() | _notes_on_files(self.walk.codes.values()) | parts


@functools.cache
def own_checksum() -> str:
    """A digest of jaxcache's own files, wherever they are. Another release may watch other things."""
    checksums = [zlib.crc32(path.read_bytes()) for path in pathlib.Path(OUR_FOLDER).rglob("*.py")]
    return hashed(sorted(checksums)).hex()


def read_global(fact: Fact) -> object:
    if not fact.detail:
        return sys.modules.get(fact.subject, _ABSENT)
    if (namespace := module_named(fact.subject)) is None:
        return _ABSENT
    if fact.detail == "__dict__":
        return {name: value for name, value in namespace.items() if not name.startswith("__")}
    if fact.detail.endswith(SUBCLASSES):
        base = defined_as(fact.subject, fact.detail.removesuffix(SUBCLASSES))
        return tuple(type.__subclasses__(base)) if isinstance(base, type) else _ABSENT
    if fact[1:] == ("sys", "modules"):
        # What is read from each is seen, so only which are there counts. The hooks import some of Python's own.
        return tuple(sorted(name for name in list(sys.modules) if owner_of_module(name) in WATCHED))
    value = namespace.get(fact.detail, vars(builtins).get(fact.detail, _ABSENT))
    if fact.detail == "print" and (namespace is vars(builtins) or "print" not in namespace):
        # Only by this name does the trace get the watch's `print`.
        return "print" if type(value) is BuiltinFunctionType or issubclass(type(value), Intrusion) else value
    return value


def add_global(walk: Walk, fact: Fact, value: object) -> None:
    label = label_of(fact)
    if fact[1:] == ("sys", "modules"):  # The trace may add to it.
        walk.lru_caches.append(LruCache(Position(label, False, 0, label), sys, [(value, None)]))
    else:
        walk.add(label, value, is_own=_is_own(fact) or fact.subject == "sys", name=fact.detail)


def _is_own(fact: Fact) -> bool:
    return owner_of_module(fact.subject) == "own" or not fact.detail


def add_globals(walk: Walk, facts: list[Fact]) -> None:
    """Add those globals, the program's first, so that what it shares with a library is named as it knows it."""
    for fact in sorted(facts, key=lambda fact: not _is_own(fact)):
        add_global(walk, fact, read_global(fact))


def add_call(walk: Walk, roots: Roots) -> None:
    for label, value in roots:
        walk.add(label, value)


def add_settings(walk: Walk) -> None:
    numpy = sys.modules["numpy"]
    for label, value in executable.describe_settings():
        walk.add(label, value, is_own=False)
    walk.add("Python", (sys.version_info[:3], sys.flags.optimize, os.environ.get("PYTHONHASHSEED")))
    walk.add("jaxcache", own_checksum())
    walk.add("NumPy's settings", (tuple(numpy.geterr().items()), str(numpy.get_printoptions())))
    walk.add(_JAXS_CODE, walk.scan.digest)
    for place, patch in walk.scan.patches:
        walk.add(_PATCH_LABEL + place, patch)


def _packages(walk: Walk, manifest: Manifest) -> Rows:
    modules = (module_named(name) or {} for name in {*_ALWAYS_USED, *manifest.subjects("global")})
    functions = (each for each in walk.objects.values() if type(each) is FunctionType)
    files = {each.__code__.co_filename for each in functions} | {file_of(each) or "" for each in modules}
    if "scipy" not in sys.modules:  # JAX imports it when it first needs it, which may be in this trace.
        files.add(getattr(_find_module("scipy"), "origin", None) or "")
    found = sorted(set(filter(None, map(package_of, files))), key=lambda each: each[::-1])
    return Rows((_PACKAGE_LABEL + name, _releases_of(site, name)) for site, name in found)


def _spelled(place: Place) -> str:
    return f"{place[0]}#{place[1]}"


class _ManifestReads(Reads):
    """What a manifest says was read. Given what a trace has `seen`, by id, it goes by that and finds the places."""

    def __init__(self, manifest: Manifest, seen: SeenParts | None) -> None:
        self._ran, self._seen = frozenset(manifest.subjects("ran")), seen
        self.parts = {fact.subject: fact.detail for fact in manifest if fact.kind == "parts" and seen is None}
        self.is_past_the_manifest = False

    def parts_of(self, walk: Walk, value: Any) -> Collection[str] | None:
        if self.is_past_the_manifest:
            return None
        place = _spelled(walk.place)
        if self._seen and (names := self._seen.get(id(value))) is not None:
            self.parts[place] = json.dumps(sorted(names))
        return _names_in(self.parts[place]) if place in self.parts else None

    def has_run(self, walk: Walk, function: FunctionType) -> bool:
        # JAX keeps the results of some of its functions whatever the context, so a patch to one may not have run.
        is_patch = walk.position.is_own and walk.position.root.startswith(_PATCH_LABEL)
        return is_patch or function.__code__.co_qualname in self._ran or EVERY_FUNCTION in self._ran


_names_in: Callable[[str], list[str]] = functools.lru_cache(1024)(json.loads)


def take_fingerprint(
    roots: Roots, manifest: Manifest, scan: PatchScan, arrays: ArrayDigests, seen: SeenParts | None = None
) -> TraceFingerprint:
    """The fingerprint of a call, over what the manifest names, and the parts that were `seen`. Raises RefusalError."""
    walk = new_walk(arrays, scan, manifest.subjects("tested"))
    walk.reads = reads = _ManifestReads(manifest, seen)
    add_call(walk, roots)
    add_globals(walk, manifest.of_kind("global"))
    add_settings(walk)
    walk.add(*executable.describe_compiler(), is_own=False)
    rows = walk.finish()
    reads.is_past_the_manifest = True  # What `lru_cache`s hold has no fixed places.
    rows += map(_probe, sorted(fact for fact in manifest if fact.kind not in _WALKED))
    rows += _packages(walk, manifest)
    if seen is not None:
        manifest = Manifest(manifest | {Fact("parts", *each) for each in reads.parts.items()})
    objects, codes = dict(walk.objects), list(walk.codes.values())
    return TraceFingerprint(manifest, rows, rows.digest, objects, list(walk.texts), codes, walk)


# The world outside Python's objects.

_MAX_FILE_BYTES = 2 << 30


def _file_digest(path: str) -> object:
    found = os.stat(path)
    if stat.S_ISDIR(found.st_mode):
        return None
    if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_FILE_BYTES:
        raise RefusalError(f"it reads {path}, which is not a plain file of under 2 GiB")
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _file_status(path: str) -> object:
    return [(*found[:7], found.st_mtime_ns, found.st_ctime_ns) for found in (os.lstat(path), os.stat(path))]


def _file_type(path: str) -> object:
    return stat.S_IFMT(os.lstat(path).st_mode), os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode)


def _find_module(name: str) -> ModuleSpec | None:
    """A module's spec. Unlike `importlib.util.find_spec`, it imports no parent."""
    path: Any = None
    if parent := name.rpartition(".")[0]:
        loaded = module_named(parent)
        path = loaded.get("__path__") if loaded else getattr(_find_module(parent), "submodule_search_locations", None)
        if path is None:
            return None
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


def _module_source(name: str) -> object:
    if sys.modules.get(name, True) is None or (spec := _find_module(name)) is None:
        return "absent"
    if not (spec.has_location and spec.origin) or owner_of_file(spec.origin) == "python":
        return "present"
    package = package_of(spec.origin)
    return _file_digest(spec.origin) if spec.origin.endswith(".py") or not package else None, package and _releases_of(
        *package
    )


def _logger_level(name: str) -> object:
    """A logger's description, without asking for the logger, which would make it."""
    known, nearest = logging.root.manager.loggerDict, name
    while nearest and not isinstance(known.get(nearest), logging.Logger):
        nearest = nearest.rpartition(".")[0]
    logger = logging.getLogger(nearest)
    if nearest != name and name != "root":
        logger = logging.Logger(name)
        logger.parent = logging.getLogger(nearest)
    return describe_logger(logger)


def _optrees_order(space: str) -> object:
    return (optree := module_named(OPTREE)) and optree["is_dict_insertion_ordered"](space)


_PROBES: dict[str, tuple[str, Callable[[str], object]]] = {
    "variable": ("the environment variable {}", os.environ.get),
    "file": ("the file {}", _file_digest),
    "status": ("the file {}", _file_status),
    "file-type": ("the file {}", _file_type),
    "folder": ("the folder {}", os.listdir),
    "cwd": ("the working directory", lambda _: os.getcwd()),
    "hash-seed": ("PYTHONHASHSEED", lambda _: hash("any string")),
    "tree-order": ("optree's order of dicts", _optrees_order),
    "logger": ("the level of the logger {}", _logger_level),
    "import": ("the module {}", lambda name: sys.modules.get(name) is not None),
    "first-import": ("the module {}", _module_source),
}


def _probe(fact: Fact) -> tuple[str, object]:
    """The label of a fact, and a token for what it comes to now."""
    if fact.kind not in _PROBES:
        raise RefusalError("a later release of jaxcache recorded it")
    label, look = _PROBES[fact.kind]
    try:
        found = look(fact.subject)
    except OSError as error:
        found = ["error", error.errno]
    return label.format(fact.subject), found


def _lines_for(folder: str, package: str) -> list[bytes]:
    """A package's lines of a RECORD that have a hash. The rest are what the installer added."""
    with swallowing(OSError), open(f"{folder}/RECORD", "rb") as record:
        starts = f"{package}/".encode(), f"{package}.".encode()
        return sorted(line for line in record.read().splitlines() if line.startswith(starts) and b",sha" in line)
    return []


@functools.cache
def _releases_of(site: str, package: str) -> tuple[tuple[str, int], ...]:
    """Each distribution with files in that package, by its name and version, and a checksum of their hashes.

    Sizes and times of files would not travel between machines.
    """
    names = sorted(name for name in os.listdir(site) if name.endswith((".dist-info", ".egg-info")))
    likely = [name for name in names if name.lower().startswith(package.lower())]
    for tried in (likely, names):
        listed = ((name, _lines_for(f"{site}/{name}", package)) for name in tried)
        if found := tuple((name, zlib.crc32(b"".join(lines))) for name, lines in listed if lines):
            return found
    return tuple((name, 0) for name in likely)


# What differs between two fingerprints, from their notes.


def _tag(checksum: int) -> str:
    return f"{checksum:08x}"[-TAG_DIGITS:]


def _notes_on_files(codes: Iterable[CodeType]) -> dict[str, str]:
    """A tag for each source file, which no fingerprint has. It tells an edit from a choice of another function."""
    checksums: dict[str, int] = {}
    for path in sorted({code.co_filename for code in codes if own_code_label(code)}):
        with swallowing(OSError), open(path, "rb") as file:
            label = _TEXT_LABEL + os.path.basename(path)
            checksums[label] = zlib.crc32(file.read(), checksums.get(label, 0))
    return {label: _tag(checksum) for label, checksum in checksums.items()}


def differing_labels(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """The differing labels that say most. One that only one side has mostly follows from some other change."""
    changed = [label for label in after if before.get(label, after[label]) != after[label]]
    one_sided = [label for label in sorted(before.keys() ^ after.keys()) if not label.startswith(_ONLY_NOTED)]
    edited = [
        label
        for label in changed
        if label.startswith(_TEXT_LABEL) and label.replace(_TEXT_LABEL, CODE_LABEL) in changed
    ]
    changed = [label for label in changed if not label.startswith(_ONLY_NOTED)]
    return (
        edited + [label for label in changed if label.startswith(_PACKAGE_LABEL)]
        or sorted((label for label in one_sided if label.startswith(_PATCH_LABEL)), key=len)[:1]
        or [label for label in changed if not label.startswith(_VAGUE)]
        or changed
        or one_sided
    )


def _change_in_jax(before: dict[str, str], after: dict[str, str]) -> str:
    """The modules that only one side has imported, or else the places in which something has been replaced."""
    earlier, now = ({each for each in notes if each.startswith(_JAXS_PART)} for notes in (before, after))
    for verb, labels in (("now", now - earlier), ("no longer", earlier - now)):
        if modules := sorted(label.removeprefix(_JAXS_PART) for label in labels if "[" not in label):
            public = [name for name in modules if "._" not in name]
            return f"the program {verb} imports {listing(public or modules, ', ')}"
    places = sorted(label.removeprefix(_JAXS_PART) for label in now if before.get(label) != after[label])
    return f"something in {listing(places, ', ') or 'JAX'} was patched or edited"


def describe_change(before: dict[str, str], after: dict[str, str], readers: dict[str, str] | None = None) -> str:
    """`readers` has, for each global of a library's, the program's line that leads to it."""

    def phrase(label: str) -> str:
        if label.startswith(_TEXT_LABEL):
            return f"{label.removeprefix(_TEXT_LABEL)} was edited"
        if label == _JAXS_CODE:
            return _change_in_jax(before, after)
        lines = (line for name, line in (readers or {}).items() if re.search(rf"(^| ){re.escape(name)}\b", label))
        return f"{label} changed" + (f" (reached from {line})" if (line := next(lines, None)) else "")

    return listing(list(map(phrase, differing_labels(before, after)))) or "something that it reads changed"


# A quick stand-in for the fingerprint, which tells whether a refusal may have lapsed. If it misses a change, a function
# stays refused, which is safe.

_MAX_PARTS = 200


def _outline(value: Any, depth: int, read: Collection[str] = ()) -> object:
    """A value's shallow parts. Of those that have names, only the ones that were `read`, if there are any."""
    kind: Any = type(value)
    if id(kind) in ATOMS:
        return value
    parts: Iterable[object] = ()
    if depth and kind is FunctionType:
        parts = closure_of(value).values()
    elif depth and (kind is list or kind is tuple):
        parts = value
    elif depth and (kind is dict or (kind.__dictoffset__ and kind.__getattribute__ is object.__getattribute__)):
        table = value if kind is dict else vars(value)
        parts = [each for name, each in table.items() if type(name) is str and name in read]
        parts = parts or (table.values() if kind is dict or not read else ())
    return [kind.__name__, *(_outline(part, depth - 1, read) for part in islice(parts, _MAX_PARTS))]


def file_stamps(files: list[str]) -> str:
    return hashed([own_checksum(), *map(file_version, files)]).hex()


def outline(roots: Roots) -> str:
    """A tag for the call's shallow values, only for choosing which shortcut to try first."""
    return hashed([_outline(value, 2) for _, value in roots]).hex()[:TAG_DIGITS]


def shallow_fingerprint(roots: Roots, manifest: Manifest) -> str:
    read = {"", *(name for fact in manifest if fact.kind == "parts" for name in _names_in(fact.detail))}
    tokens: list[object] = [_outline(value, 2, read) for _, value in roots]
    for fact in sorted(manifest):
        if fact.kind == "global":
            tokens.append(_outline(read_global(fact), 2 * (owner_of_module(fact.subject) == "own"), read))
        elif fact.kind in ("variable", "logger", "file-type"):
            tokens.append(_probe(fact)[1])
    return hashed(tokens).hex()
