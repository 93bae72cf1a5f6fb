"""Looks through JAX's modules, classes and rule tables for what the program or a library has put there.

JAX's own code is not watched, and much of it does not even run, since JAX keeps the traces of its operations.
"""

from __future__ import annotations

import copy
import functools
import gc
import hashlib
import marshal
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter, is_, methodcaller
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ....clock import time
from ...capture.introspection import OUR_FOLDER, module_named, owner_of_file, owner_of_function, owner_of_module
from ...jax.names import DirectNames
from ..allowlist import IMPURE_JAX_PREFIXES, WATCHED
from . import values
from .executable import key_of_nothing
from .jit_call import default_backend

_ALSO_SCANNED = ("numpy", "math", "builtins")
"""The other modules that JAX computes with."""
_PLAIN = frozenset({bool, int, float, complex, str})
_DEPTH, _KEPT_SCANS = 5, 2
_END = object()
_GENERATED = ("_ops_gen", "_gen_ops", "_enum_gen", "_gen_enums")
"""Modules that are passed over: the classes of MLIR's operations have as many members as all of JAX's."""
_WRAPPERS = {"PjitFunction": ("_fun",), "custom_jvp": ("fun", "jvp"), "custom_vjp": ("fun", "fwd", "bwd")}


def _plain(value: object) -> object:
    """A value if it is plain, and no text that may be a path."""
    return value if type(value) in _PLAIN and not (type(value) is str and "/" in value) else None


def _is_native_or_ours(member: Any) -> bool:
    """Whether a member is native, or the hooks' wrapper, which some get at the first request."""
    if type(member) is FunctionType:
        return member.__code__.co_filename.startswith(OUR_FOLDER)
    return type(member).__module__ == "nanobind"


def _is_callable(value: object) -> bool:
    """Whether it is callable and no setting, which is callable as a context manager."""
    return callable(value) and values.codec_for(type(value)) is None


def is_inside_jax(module: str) -> bool:
    return module.startswith(("jax._src", "jaxlib"))


@functools.cache
def _checksum(file: str) -> int:
    """A checksum of one of JAX's files, since its version would not show an edit."""
    with open(file, "rb") as source:
        return zlib.crc32(source.read())


@functools.cache
def _import_dialects() -> None:
    """Import what JAX does with its first program, so that it is no matter whether there has been one."""
    key_of_nothing(default_backend())


def loaded_modules() -> list[str]:
    _import_dialects()
    return sorted(name for name in list(sys.modules) if name == "jax" or name.startswith(("jax.", "jaxlib.")))


class PatchScan:
    def __init__(self) -> None:
        self.digest = b""
        self.checksums: Counter[str] = Counter()
        """Of each module's and each table's part of that, only for saying which has changed."""
        self.places: dict[int, str] = {}
        """By the id of each of JAX's own functions and primitives, its name."""
        self.patches: list[tuple[str, object]] = []
        """What is not JAX's, in a place that is."""
        self.rules: dict[int, list[object]] = defaultdict(list)
        """By the id of a primitive or a class that is not JAX's, what JAX's tables have for it."""
        self._names: list[object] = []
        self._rows: list[list[object]] = []
        self._ended: list[bytes] = []
        """What goes into the digest, in any order, since JAX fills some of its tables in the order of a set."""
        self._is_foreign = False
        self._seen: set[int] = set()
        self._named: dict[int, str | None] = {}
        self._tables: list[tuple[str, dict[Any, Any]]] = []
        self._primitive = DirectNames.PRIMITIVE.get()
        self._origin_of = functools.cache(owner_of_module)
        self.snapshot = _ScanSnapshot()

    def run(self, modules: list[str], keyed_flattens: dict[int, tuple[type, object]]) -> PatchScan:
        self.snapshot.mappings.append(keyed_flattens)
        for name in (*modules, *_ALSO_SCANNED):
            if namespace := module_named(name):
                self._scan_module(name, namespace)
                self._end(name)
        while self._tables:
            name, table = self._tables.pop()
            self._scan_table(name, table)
            self._end(f"{name}[...]")
        self._add_tree_nodes()
        for kind, flatten in keyed_flattens.values():
            self.rules[id(kind)].append(flatten)
        for _, patch in self.patches:
            self.places.pop(id(patch), None)
        self.digest = hashlib.sha256(b"".join(sorted(self._ended))).digest()
        self._ended.clear()
        self.snapshot.take()
        return self

    def without(self, classes: list[type]) -> PatchScan:
        """This scan as it would be, had those classes not been registered."""
        other, numbers = copy.copy(self), set(map(id, classes))
        other.rules = {number: rules for number, rules in self.rules.items() if number not in numbers}
        return other

    def _begin(self, *parts: object) -> None:
        self._names = list(parts)
        self._rows.append(self._names)

    def _end(self, place: str) -> None:
        if rows := list(map(marshal.dumps, self._rows, repeat(2))):
            self.checksums[place] += sum(map(zlib.crc32, rows))
            self._ended += rows
            self._rows.clear()

    def _scan_module(self, module: str, namespace: dict[str, Any]) -> None:
        is_jaxs, is_public = module not in _ALSO_SCANNED, "._" not in module
        self.snapshot.mappings.append(namespace)
        if is_jaxs and (file := namespace.get("__file__") or "").endswith(".py"):
            self._begin(module, _checksum(file))
        for name, value in list(namespace.items()):
            kind = type(value)
            if name.startswith("__") or (module == "builtins" and kind is not FunctionType):
                continue
            if kind in _PLAIN:
                # The others are JAX's own notes, and change as it runs.
                if (is_public and name[0] != "_") or (name.isupper() and kind is not str):
                    self._begin(module, name, value)
            elif kind is dict or kind is defaultdict:
                if is_jaxs and self._is_new(value):
                    self._tables.append((f"{module}.{name}", value))
            elif not issubclass(kind, ModuleType):
                self._scan(module, name, value)
                if is_jaxs and self._is_jaxs_operation(value) and not name.startswith(IMPURE_JAX_PREFIXES):
                    self.places.setdefault(id(value), f"{module}.{name}")

    def _is_jaxs_operation(self, value: Any) -> bool:
        """Whether it is JAX's own. JAX also imports functions of Python's, which must be judged as those are."""
        if (kind := type(value)) is FunctionType:
            return value.__closure__ is not None and owner_of_file(value.__code__.co_filename) == "jax"
        is_jaxs = self._origin_of(kind.__module__) == "jax" or kind.__module__ == "nanobind"
        return is_jaxs and not issubclass(kind, type) and (issubclass(kind, self._primitive) or _is_callable(value))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _scan(self, owner: str, name: str, value: Any) -> None:
        kind = type(value)
        if not (callable(value) or kind in (property, classmethod) or issubclass(kind, self._primitive)):
            return
        self._begin(owner, name)
        if kind is FunctionType and value.__closure__ is None and self._name_function(value):
            return
        if issubclass(kind, type) and self._origin_of(value.__module__) not in WATCHED:
            # A loop over a set leaves any of its members behind, under a short name or a private one.
            self._names.append(len(name) > 2 and name[0] != "_" and value.__qualname__)
            module = value.__module__
            if self._origin_of(module) == "jax" and not module.endswith(_GENERATED) and self._is_new(value):
                outer, self._rows = self._rows, []
                self._scan_members(value.__name__, vars(value))
                self._end(module)
                self._rows = outer
        elif issubclass(kind, self._primitive):
            self._names.append(value.name)
            if self._is_new(value):
                self._scan_members(f"{value.name}_p", vars(value))
        else:
            self._check(f"{owner}.{name}", value)

    def _scan_members(self, owner: str, members: Any) -> None:
        self.snapshot.mappings.append(members)
        for name, value in list(members.items()):
            if not _is_native_or_ours(value):
                self._scan(owner, name, value)

    def _check(self, place: str, value: object) -> None:
        self._is_foreign = False
        self._look_into(value, _DEPTH)
        if self._is_foreign:
            self.patches.append((place, value))

    def _name_function(self, function: FunctionType) -> bool:
        """Note a function's name unless it is watched, and return whether it did. Ours stand for what they wrap."""
        code = function.__code__
        if id(function) in self._named:
            self._names.append(self._named[id(function)])
            return True
        owner = owner_of_file(code.co_filename)
        if owner == "own":
            owner = owner_of_function(function)
        if owner in WATCHED:
            return False
        name = code.co_qualname if owner != "jaxcache" else None
        self._names.append(name)
        self._named[id(function)] = name
        self.snapshot.functions.append(function)
        if name and (function.__defaults__ or function.__kwdefaults__):
            if (keyword := function.__kwdefaults__) is not None:
                self.snapshot.mappings.append(keyword)
            defaults = *(function.__defaults__ or ()), *(keyword or {}).values()
            self._rows.append([name, *map(_plain, defaults)])
        return True

    def _look_into(self, value: Any, depth: int) -> None:
        kind = type(value)
        inner: Any = ()
        if kind is FunctionType:
            if not self._name_function(value):
                self._is_foreign = True
            elif value.__closure__ and owner_of_file(value.__code__.co_filename) != "jaxcache":
                self.snapshot.holders += value.__closure__
                inner = gc.get_referents(*value.__closure__)
        elif kind in _PLAIN:
            self._names.append(_plain(value))
        elif kind is BuiltinFunctionType:
            self._names.append(value.__name__)
        elif issubclass(kind, tuple):
            inner = tuple.__iter__(value)
        elif issubclass(kind, functools.partial):
            self.snapshot.mappings.append(value.keywords)
            inner = value.func, *value.args, *value.keywords.values()
        elif kind in (MethodType, staticmethod, classmethod):
            inner = (value.__func__,)
        elif kind is property:
            inner = value.fget, value.fset
        elif kind.__name__ in _WRAPPERS:
            self.snapshot.mappings.append(vars(value))
            inner = map(vars(value).get, _WRAPPERS[kind.__name__])
        elif kind.__name__ == "LoweringRuleEntry":
            inner = (value.rule,)
        elif callable(value):
            owner = value if issubclass(kind, type) else kind
            self._names.append(owner.__name__)
            self._is_foreign |= self._origin_of(owner.__module__) in WATCHED
        if depth:
            for each in inner:
                self._look_into(each, depth - 1)

    def _scan_table(self, name: str, table: dict[Any, Any]) -> None:
        self.snapshot.mappings.append(table)
        for key, value in list(table.items()):
            kind = type(key)
            if kind is str and type(value) is dict:
                self._tables.append((f"{name}[{key}]", value))  # One for each platform.
            elif issubclass(kind, self._primitive):
                if id(key) not in self._seen:
                    self.rules[id(key)].append(value)
                else:
                    self._begin(name, key.name)
                    self._check(f"{name}[{key.name}]", value)
            elif issubclass(kind, type):
                if self._origin_of(key.__module__) in ("jax", "numpy", "python"):
                    self._begin(name, key.__name__)
                    self._check(f"{name}[{key.__name__}]", value)
                else:
                    self.rules[id(key)].append(value)

    def _add_tree_nodes(self) -> None:
        """Add pytrees' rules. The registry lists none, but the collector sees each class twice, then its rules."""
        found: list[object] = []
        self.snapshot.holders.append(DirectNames.TREES.get())
        for each in gc.get_referents(DirectNames.TREES.get()):
            if issubclass(type(each), type):
                found = self.rules[id(each)]
            else:
                found.append(each)


class PatchScanner:
    """Keeps a process's latest scans, and scans again only if something has been replaced."""

    def __init__(self, keyed_flattens: dict[int, tuple[type, object]]) -> None:
        self._keyed_flattens = keyed_flattens
        self._latest: dict[tuple[str, ...], PatchScan] = {}
        self.seconds = 0.0
        """What the first scan took."""

    def of(self, modules: list[str]) -> PatchScan:
        scan = self._latest.pop(key := tuple(modules), None)
        if scan is None or not scan.snapshot.is_current():
            started = time.perf_counter()
            scan = PatchScan().run(modules, self._keyed_flattens)
            self.seconds = self.seconds or time.perf_counter() - started
        self._latest = dict([*self._latest.items(), (key, scan)][-_KEPT_SCANS:])
        return scan


class FunctionEdits:
    """Counts the times that a function's code or defaults are set, once there is an audit hook to hear of that."""

    EVENTS = frozenset({"object.__setattr__", "object.__delattr__"})
    count: int | None = None


class _ScanSnapshot:
    """Tells, far sooner than another scan could, that nothing which a scan looked at has been replaced."""

    def __init__(self) -> None:
        self.mappings: list[Mapping[Any, Any]] = []
        self.functions: list[FunctionType] = []
        self.holders: list[object] = []
        """Cells, and whatever else only the collector can see into."""
        self._values: list[object] = []
        self._parts: list[object] = []
        self._edits: int | None = None

    def _values_now(self) -> Iterator[object]:
        values = chain.from_iterable(map(methodcaller("values"), self.mappings))
        return chain(values, gc.get_referents(*self.holders), [_END])

    def _parts_now(self) -> Iterator[object]:
        return chain.from_iterable(map(attrgetter("__code__", "__defaults__", "__kwdefaults__"), self.functions))

    def take(self) -> None:
        self._edits, self._values, self._parts = FunctionEdits.count, list(self._values_now()), list(self._parts_now())

    def is_current(self) -> bool:
        # Each read of a function's parts calls the audit hook, which makes those most of the time.
        if (edits := FunctionEdits.count) is None or edits != self._edits:
            if not all(map(is_, self._parts_now(), self._parts)):
                return False
            self._edits = edits
        return all(map(is_, self._values_now(), self._values))
