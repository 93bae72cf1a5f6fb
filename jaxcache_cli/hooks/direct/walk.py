"""Follows all that can be reached from some values, and writes it down as rows of plain tokens.

It calls nothing of the program's: no `repr`, no `hash`, no `==`. It does not follow a function's globals or a module's
attributes, since the manifest says which of those are read.
"""

from __future__ import annotations

import enum
import hashlib
import marshal
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ...keys.masking import TAG_DIGITS
from .allowlist import RefusalError
from .jax import values
from .jax.patch_scan import PatchScan

Describer = Callable[["Walk", Any], None]
"""Writes down the parts of one object."""
Place = tuple[str, int]
"""The label under which an object was first met, and how many were met under it before."""
ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, type(...))))
"""The classes whose values are their own tokens. By id, since hashing a class may run its metaclass's code."""

_MAX_OBJECTS = 500_000
_MAX_ARRAY_BYTES = 2 << 30
_MAX_NOTES = 10_000
_MAX_NAMED_FIELDS = 1000
_NAMED_DEPTH = 3
_LONGEST_INLINE = 8
_LOWEST_ADDRESS = 1 << 32
_ADDRESS = re.compile(r"\d{10,}$")


class Position(NamedTuple):
    """Where the walk is."""

    label: str
    """What a message calls the place, such as `cfg.LR`."""
    is_own: bool
    """Whether it is among the program's values, and not inside a library's code and globals."""
    depth: int = 0
    root: str = ""
    """The label that the walk started from."""

    @property
    def names_parts(self) -> bool:
        return self.is_own and self.depth < _NAMED_DEPTH

    def inner(self, suffix: str) -> Position:
        return Position(self.label + suffix, True, self.depth + 1, self.root)


def hashed(tokens: object) -> bytes:
    """A digest of plain tokens, in marshal's format 2, since later ones depend on reference counts."""
    return hashlib.sha256(marshal.dumps(tokens, 2)).digest()  # type: ignore[arg-type]


class Rows(list[tuple[str, object]]):
    """What a walk has written: labels, each with its tokens."""

    @property
    def digest(self) -> str:
        return hashed(list(self)).hex()

    def notes(self) -> dict[str, str]:
        """A tag for each label: enough to say what has changed, and too little to confirm a guess of its value."""
        grouped: dict[str, list[object]] = defaultdict(list)
        for label, tokens in self:
            grouped[label].append(tokens)
        return {label: hashed(tokens).hex()[:TAG_DIGITS] for label, tokens in list(grouped.items())[:_MAX_NOTES]}


def _constant(value: object) -> object:
    if type(value) is CodeType:
        return [code_digest(value)]
    if type(value) is frozenset:
        return ["set", *sorted(hashed(_constant(each)) for each in value)]
    if type(value) is slice:
        return ["slice", value.start, value.stop, value.step]
    return tuple(map(_constant, value)) if type(value) is tuple else value


def variables_of(code: CodeType) -> tuple[str, ...]:
    """Its variables' names. Generated code may name one after an address, and then it goes by its number."""
    if not code.co_filename.startswith("<"):
        return code.co_varnames
    return tuple(_ADDRESS.sub(f"<{number}>", name) for number, name in enumerate(code.co_varnames))


def code_digest(code: CodeType) -> bytes:
    """A digest of what some code does, which is the same wherever its file is and whatever line it starts on."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, variables_of(code), code.co_freevars, code.co_cellvars
    return hashed((code.co_code, code.co_exceptiontable, counts, names, _constant(code.co_consts)))


def array_digest(array: Any) -> bytes:
    return hashlib.sha256(sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("u1")).digest()


class ArrayDigests:
    """Arrays by content, for all the walks of one call. JAX's cannot change, and the call may donate them."""

    def __init__(self) -> None:
        self._of_jax: dict[int, tuple[Any, tuple[object, ...]]] = {}
        self._bytes: dict[int, int] = {}

    def _digest(self, array: Any, on_host: Any) -> bytes:
        self._bytes[id(array)] = array.nbytes
        if array.nbytes > 1 << 20 and sum(self._bytes.values()) > _MAX_ARRAY_BYTES:
            raise RefusalError("it can reach more than 2 GiB of arrays, which take too long to fingerprint")
        return array_digest(on_host(array))

    def of_jax(self, array: Any) -> tuple[object, ...]:
        if id(array) not in self._of_jax:
            parts = () if array.is_deleted() else (values.placement_of(array), self._digest(array, values.on_host))
            self._of_jax[id(array)] = array, parts
        return self._of_jax[id(array)][1]

    def of_numpy(self, array: Any) -> tuple[object, ...]:
        plain = sys.modules["numpy"].ndarray.view(array, sys.modules["numpy"].ndarray)
        contents = plain.tolist() if plain.dtype.hasobject else self._digest(array, lambda _: plain)
        return plain.dtype, plain.shape, plain.strides, contents


class LruCache(NamedTuple):
    """The results that an `lru_cache` has kept, which a trace may add to. `sys.modules` counts as one."""

    position: Position
    holder: object
    entries: list[tuple[object, object]]
    own_name: str = ""
    """Its function's, if the cache is the program's own, whose entries may follow from any of its values."""

    @property
    def label(self) -> str:
        return f"what {self.position.label} has kept"


class WalkError(RefusalError):
    """A refusal, with where the walk was."""

    def __init__(self, reason: str, position: Position) -> None:
        super().__init__(reason)
        self.position = position


class Intrusion:
    """What the watch has put in a class, which is no part of it."""


class Reads:
    """Says which parts of an object count, and which functions have run. Here all do."""

    def parts_of(self, walk: Walk, value: Any) -> Collection[str] | None:
        """The names that count, or None for all of it."""
        return None

    def has_run(self, walk: Walk, function: FunctionType) -> bool:
        return True

    def reach(self, value: object) -> None:
        """Hear of each way to an object."""


class Walk:
    def __init__(
        self,
        scan: PatchScan,
        arrays: ArrayDigests,
        tested: Iterable[str],
        choose: Callable[[type], Describer],
        is_lenient: bool,
    ) -> None:
        self.scan, self.arrays, self._choose = scan, arrays, choose
        self._tested = frozenset(tested)
        self.reads = Reads()
        self.position = Position("", is_own=True)
        self.place: Place = ("", 0)
        """That of the object which is being described."""
        self.rows = Rows()
        self.objects: dict[Place, Any] = {}
        self.own_places: list[Place] = []
        """Those of the objects that are among the program's values."""
        self.texts: list[str | bytes] = []
        self.codes: dict[int, CodeType] = {}
        """The code of the functions that were met, if they are the program's or a library's."""
        self.lru_caches: list[LruCache] = []
        self.serial_numbers: dict[int, int] = {}
        """Linen's numbers of modules, each with its place in the order that they were met."""
        self.is_lenient = is_lenient
        """Whether it passes over what it would refuse."""
        self._tokens: dict[int, object] = {}
        self._alive: list[object] = []
        self._addresses: list[list[Any]] = []
        self._met: Counter[str] = Counter()
        self._waiting: deque[tuple[Position, Place]] = deque()
        self._by_kind: dict[int, tuple[values.ValueCodec | None, Describer]] = {}

    def add(self, label: str, value: object, *, is_own: bool = True, name: str = "") -> None:
        self.add_at(Position(label, is_own, 0, label), value, name)

    def add_at(self, position: Position, value: object, name: str = "") -> None:
        self.position = position
        try:
            self.rows.append((position.label, self._named_token(name, value)))
        except RefusalError as error:
            self._refuse(error)

    def _refuse(self, error: RefusalError) -> None:
        if not self.is_lenient:
            raise WalkError(str(error), self.position) from None

    def take_as_known(self, values: Iterable[object]) -> None:
        """Let each value go by its identity, and not be followed. The caller keeps them alive."""
        self._tokens |= {id(value): id(value) for value in values}

    def finish(self, most_objects: int = sys.maxsize) -> Rows:
        """Follow all that was added, and hand over the rows since the last call."""
        while self._waiting and len(self.objects) < most_objects:
            self.position, self.place = self._waiting.popleft()
            if name := self.scan.places.get(id(value := self.objects[self.place])):
                self.write(name)
            else:
                self.guarded(self._by_kind[id(type(value))][1], value)
        modules = {id(each): name for name, each in list(sys.modules.items())} if self._addresses else {}
        while self._addresses:
            address = self._addresses.pop()
            address[1] = modules.get(address[1]) or self._tokens.get(address[1], address[1])
        rows, self.rows = self.rows, Rows()
        return rows

    def guarded(self, describe: Callable[..., None], *what: object) -> None:
        try:
            describe(self, *what)
        except RefusalError as error:
            self._refuse(error)

    def digest_of(self, value: object, label: str = "") -> str:
        self.add(label, value, is_own=False)
        return self.finish().digest

    def give_up(self) -> None:
        """Drop what was waiting when it refused."""
        self._waiting.clear()

    def has_met(self, value: object) -> bool:
        return id(value) in self._tokens

    def holders_of(self, place: Place) -> int:
        return sys.getrefcount(self.objects[place]) - 3  # `objects`, `_alive`, and the argument.

    def token(self, value: Any) -> object:
        """What stands for a value. An immutable one is spelled out. Others get a place, which shows which are one."""
        if id(kind := type(value)) in ATOMS:
            if kind is str or kind is bytes:
                self.texts.append(value)
            return value
        self.reads.reach(value)
        if (found := self._tokens.get(id(value))) is None:
            if id(kind) not in self._by_kind:
                self._alive.append(kind)
                self._by_kind[id(kind)] = values.codec_for(kind), self._choose(kind)
            if kind is tuple:
                found = tuple(map(self.token, value))
                found = found if len(found) <= _LONGEST_INLINE else [hashed(found)]
            elif kind is frozenset and len(value) < 2:
                found = ["frozenset", *map(self.token, value)]
            elif codec := self._by_kind[id(kind)][0]:
                found = [hashed([codec.name, *map(self.token, codec.take_apart(value))])]
            else:
                found = list(self._place(value))
            self._tokens[id(value)] = found
            self._alive.append(value)
        return found

    def _place(self, value: object) -> Place:
        if len(self.objects) >= _MAX_OBJECTS:
            raise RefusalError(f"it can reach more than {_MAX_OBJECTS:,} objects, which take too long to fingerprint")
        label = self.position.label
        self._met[label] += 1
        self.objects[place := (label, self._met[label])] = value
        self._waiting.append((self.position, place))
        if self.position.is_own:
            self.own_places.append(place)
        return place

    def write(self, *parts: object) -> None:
        self.rows.append((self.position.label, list(map(self.token, parts))))

    def write_items(self, items: Iterable[tuple[object, object]]) -> None:
        """Write a dict's items. A key that is the `id` of a module, or of an object that is met, stands for it."""
        tokens = []
        for key, value in items:
            if is_address := type(key) is int and key > _LOWEST_ADDRESS:
                self._addresses.append(["id", key])
            tokens.append((self._addresses[-1] if is_address else self.token(key), self.token(value)))
        self.rows.append((self.position.label, tokens))

    def write_fields(self, fields: dict[Any, object], spelling: str = ".{}", unnamed: str = "__") -> None:
        """Write named parts. Near the top of the program's own values, each gets a label, unless it begins so."""
        position = self.position
        if position.names_parts and len(fields) <= _MAX_NAMED_FIELDS and all(type(name) is str for name in fields):
            self.write(*fields)
            for name, value in fields.items():
                self.position = position if name.startswith(unnamed) else position.inner(spelling.format(name))
                if type(value) in (set, frozenset) and name.startswith(unnamed):  # Like any set of a library's.
                    self.position = position._replace(is_own=False)
                self.rows.append((self.position.label, self._named_token(name, value)))
            self.position = position
        else:
            tokens = [(self.token(name), self._named_token(name, value)) for name, value in fields.items()]
            self.rows.append((position.label, tokens))

    def _named_token(self, name: object, value: Any) -> object:
        """The token of a named value.

        A set's order differs from run to run, unless it has only numbers. It is no matter to a mere `in`.
        """
        is_set = type(value) is set or type(value) is frozenset
        if not (is_set and type(name) is str and self.position.is_own) or all(
            type(each) in (int, float) for each in value
        ):
            return self.token(value)
        members = [type(value).__name__, *map(self.token, in_fixed_order(value))]
        if name not in self._tested:
            self.rows.append((f"the order of the set {self.position.label}", list(map(self.token, value))))
        return members


def _sort_key(member: Any) -> str:
    kind = type(member)
    if id(kind) in ATOMS:
        return repr(member)
    if kind is tuple:
        return " ".join(map(_sort_key, member))
    if issubclass(kind, enum.Enum):
        return str(member._name_)
    if issubclass(kind, sys.modules["numpy"].dtype):
        return str(member)
    is_named = issubclass(kind, type) or kind is type(_sort_key)
    return f"{member.__module__}.{member.__qualname__}" if is_named else kind.__qualname__


def in_fixed_order(members: Iterable[object]) -> list[object]:
    """A set's members, sorted. Where two sort alike the order may still differ, which costs a hit and no more."""
    return sorted(members, key=_sort_key)
