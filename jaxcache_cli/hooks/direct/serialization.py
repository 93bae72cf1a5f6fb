"""Turns what JAX needs for a call into JSON, and back. Reading it runs none of the program's code.

An object that the fingerprint met is named by its place there. One that the trace made is spelled out, if it is plain.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import cycle, repeat
from types import CodeType, MethodType, ModuleType
from typing import Any

from ..capture.introspection import defined_as, namespace_of, owner_of_module, registered_name
from .allowlist import FRAME_NUMBER, SERIAL_NUMBER, WATCHED, RefusalError
from .fills import Fill
from .fingerprint import TraceFingerprint
from .jax import values
from .layouts import is_native, layout_of
from .walk import array_digest, hashed, in_fixed_order

_MAX_STORED_BYTES = 16 << 20
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (object, tuple, list, set, frozenset, dict, OrderedDict)}
_BYTES_FOR_A_CHARACTER, _SECRET_DIGITS = 40, 6
_WORD, _PLACEHOLDER = re.compile(r"[^\W\d_]+|\d+|\s+|.", re.DOTALL), re.compile(r"%[-+.\d]*\w")
_JAXS_WORDS = frozenset(
    """
    Array BatchTracer GradTracer JVPTracer JitTracer LinearizeTracer PyTreeDef ShapeDtypeStruct ShapedArray VmapTracer
    False None True array bf bfloat bool c class complex dtype e f float fry i inf int j key nan shape type u uint weak
    """.split()  # noqa: SIM905
)
"""Those in which Python and JAX print numbers and arrays."""
_SINGLETONS = {"ellipsis": ..., "NotImplementedType": NotImplemented}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _numpy() -> Any:
    return sys.modules["numpy"]


class ValueEncoder:
    def __init__(self, fingerprint: TraceFingerprint) -> None:
        self._objects, self._texts = fingerprint.objects, _StringNames(fingerprint)
        self._places = {id(value): place for place, value in self._objects.items()}
        self._words = _WordNames(fingerprint)
        self._stored_bytes = 0
        self._is_fill, self._has_read_files = False, bool(fingerprint.manifest.subjects("file"))
        self._arrays = [each for each in self._objects.values() if issubclass(type(each), _numpy().ndarray)]
        self.shared: list[Any] = []
        """JAX's values, and the objects that the trace made, each once."""
        self._equal: dict[str, Any] = {}
        self._made: dict[int, tuple[object, Any]] = {}

    def encode(self, value: Any, is_name: bool = False) -> Any:
        """A value as JSON. A string is spelled out only if it `is_name`: a key, an attribute, or in JAX's value."""
        kind = type(value)
        is_text = kind is str or kind is bytes
        if is_text and (not is_name or self._is_fill):  # A memo's keys are often the program's values.
            is_made = is_name and kind is str and not self._texts.has(value)
            return self.message(value) if is_made else ["text", self._texts.name_of(value)]
        if value is None or kind is bool or kind is int or kind is str:
            return value
        if kind is float or kind is complex:
            return ["float", value.hex()] if kind is float else ["complex", value.real.hex(), value.imag.hex()]
        if kind is bytes:
            return ["bytes", _base64(value)]
        if kind is tuple:
            return ["tuple", *(self.encode(each, is_name) for each in value)]
        if value is ... or value is NotImplemented:
            return [kind.__name__]
        if codec := values.codec_for(kind):
            if codec.put_together:
                parts = codec.take_apart(value)
                are_names = values.keys_in_tree(parts) if codec.name == "tree" else repeat(True)
                was_fill, self._is_fill = self._is_fill, self._is_fill and codec.name == "tree"
                encoded, self._is_fill = list(map(self.encode, parts, are_names)), was_fill
                return self._share_equal(["jax", codec.name, *encoded])
        elif place := self._places.get(id(value)):
            return ["place", *place]
        if id(value) not in self._made:
            self._made[id(value)] = value, self._share(self._new(value, is_name))
        return self._made[id(value)][1]

    def fill(self, fill: Fill) -> Any:
        """Encode what a trace has left in an object, which a hit makes only once, as the trace did."""
        if id(fill.holder) not in self._places:
            raise RefusalError(f"it changes a {type(fill.holder).__qualname__} that an lru_cache holds")
        try:
            self._is_fill = True
            return ["tuple", self.encode(fill.holder), self.encode(fill.key, is_name=True), self.encode(fill.new)]
        except RefusalError:
            label, what = self._places[id(fill.holder)][0], type(fill.new).__qualname__
            raise RefusalError(f"it changes {label} while tracing, and a hit could not make that {what}") from None
        finally:
            self._is_fill = False

    def message(self, text: str) -> Any:
        """Encode what a trace has printed or logged. Each word of the program's is named, and not spelled out."""
        self._stored_bytes += len(text) * _BYTES_FOR_A_CHARACTER
        if self._stored_bytes > _MAX_STORED_BYTES:
            raise RefusalError("it prints or logs more than a hit could repeat")
        return ["message", *map(self._word, _WORD.findall(text))]

    def _word(self, word: str) -> Any:
        if self._words.has(word):
            return [self._words.name_of(word)]
        may_be_from_a_file = self._has_read_files and len(word) >= _SECRET_DIGITS and word.isdigit()
        if (word[0].isalpha() and word not in _JAXS_WORDS) or may_be_from_a_file:
            raise RefusalError("it prints or logs a string that it made or read while tracing")
        return word

    def _share(self, parts: list[Any]) -> Any:
        self.shared.append(parts)
        return ["shared", len(self.shared) - 1]

    def _share_equal(self, parts: list[Any]) -> Any:
        """Share equal parts. A model's arguments repeat a few types and placements thousands of times."""
        if (text := repr(parts)) not in self._equal:
            self._equal[text] = self._share(parts)
        return self._equal[text]

    def _new(self, value: Any, is_name: bool) -> Any:
        kind: Any = type(value)
        numpy = _numpy()
        if issubclass(kind, type) and owner_of_module(value.__module__) not in WATCHED:
            named = value.__module__, value.__qualname__
            if value is type(None) or defined_as(*named) is value:
                return ["class", *named]
        elif constant := values.name_of_constant(value):
            return ["constant", *constant]
        elif issubclass(kind, numpy.dtype) and value.kind not in "SUT" and numpy.dtype(value.name) == value:
            return ["dtype", value.name]
        elif issubclass(kind, numpy.generic) and value.dtype.kind not in "SUT":
            return ["scalar", *self._contents(numpy.asarray(value))]
        elif kind is numpy.ndarray and value.dtype.kind not in "SUT":
            # A copy of a view would not follow the array behind it.
            if value.flags.c_contiguous and not any(numpy.may_share_memory(value, each) for each in self._arrays):
                self._arrays.append(value)
                array = ["array", *self._contents(value)]
                return array if value.flags.writeable else ["read-only", array]
        elif kind is ModuleType and (name := registered_name(namespace_of(value))):
            return ["module", name]
        elif kind is MethodType:
            return ["method", self.encode(value.__func__), self.encode(value.__self__)]
        elif kind is slice:
            return ["slice", *map(self.encode, (value.start, value.stop, value.step))]
        elif not callable(value) or not is_native(kind):
            layout = layout_of(kind)
            # One that is equal only to itself would not match the same object in another of JAX's results.
            can_match = kind.__eq__ is not object.__eq__ or (
                self._is_fill and owner_of_module(kind.__module__) in WATCHED
            )
            is_plain = layout.base in _CONTAINERS.values() and not issubclass(kind, type) and can_match
            if is_plain and not _has_serial_number(value, layout.fields(value)):
                contents = _in_order(value) if layout.base in (set, frozenset) else layout.contents(value)
                are_names = cycle([True, False]) if issubclass(layout.base, dict) else repeat(is_name)
                fields = (
                    ["tuple", self.encode(name, True), self.encode(each)] for name, each in layout.fields(value).items()
                )
                items = map(self.encode, contents, are_names)
                return ["object", self.encode(kind), ["tuple", *items], ["tuple", *fields]]
        cure = "return only the arrays, such as a TrainState's params, or make that before the call"
        raise RefusalError(
            f"the static part of its result has a {kind.__qualname__} that it made while tracing ({cure})"
        )

    def _contents(self, array: Any) -> list[Any]:
        self._stored_bytes += array.nbytes
        if self._stored_bytes > _MAX_STORED_BYTES or array.dtype.hasobject:
            raise RefusalError("it works out more than 16 MiB of constants while tracing")
        return [self.encode(array.dtype), list(array.shape), _base64(array.tobytes())]

    def constant(self, constant: Any) -> Any:
        """Encode an array that JAX passes as an argument. Most are the program's own, perhaps in a narrower type."""
        if values.is_array(type(constant)) and (place := self._places.get(id(constant))):
            return ["place", *place]
        wanted = values.on_host(constant)
        # JAX may go on to use the very memory of one of NumPy's.
        if place := next((place for place, value in self._objects.items() if is_same_memory(value, constant)), None):
            return ["place", *place]
        digest = array_digest(wanted)
        for place, value in self._objects.items():
            array = _on_host(value)
            if _may_convert(array, wanted) and array_digest(array.astype(wanted.dtype)) == digest:
                return ["copy", ["place", *place], wanted.dtype.name]
        return ["array", *self._contents(wanted)]


def _has_serial_number(value: object, fields: dict[str, object]) -> bool:
    """Whether it took a number from a library's counter, which a hit would not move on."""
    return (type(value).__module__, type(value).__qualname__) == SERIAL_NUMBER or FRAME_NUMBER in fields


def _in_order(members: Any) -> list[object]:
    """A set's members. If they are numbers it has the same order in each run, and so must one that is made of them."""
    if not all(type(each) in (int, float) for each in members):
        return in_fixed_order(members)
    for order in (list(members), sorted(members), sorted(members, reverse=True)):
        if list(set(order)) == list(members):
            return order
    raise RefusalError("it makes a set whose order a hit could not repeat")


def is_same_memory(given: Any, constant: Any) -> bool:
    if type(given) is not _numpy().ndarray or values.is_array(type(constant)):
        return False
    return bool(given.__array_interface__ == values.on_host(constant).__array_interface__)


def _may_convert(given: Any, wanted: Any) -> bool:
    is_alike = given is not None and (given.shape, given.dtype.kind) == (wanted.shape, wanted.dtype.kind)
    return is_alike and not given.dtype.hasobject


def _on_host(value: Any) -> Any:
    if values.is_array(type(value)):
        return None if value.is_deleted() else values.on_host(value)
    return _numpy().asarray(value) if issubclass(type(value), _numpy().ndarray) else None


class ValueDecoder:
    def __init__(self, fingerprint: TraceFingerprint, shared: list[Any]) -> None:
        self._objects, self._texts, self._shared = fingerprint.objects, _StringNames(fingerprint), shared
        self._words = _WordNames(fingerprint)
        self._made: dict[int, Any] = {}

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        match data:
            case ["shared", number]:
                if number not in self._made:
                    self._made[number] = self.decode(self._shared[number])
                return self._made[number]
            case ["tuple", *parts]:
                return tuple(map(self.decode, parts))
            case ["jax", name, *parts]:
                return values.put_together(name, tuple(map(self.decode, parts)))
            case ["place", label, number]:
                return self._objects[label, number]
            case ["text", name]:
                return self._texts.named(name)
            case ["message", *words]:
                return "".join(word if type(word) is str else str(self._words.named(*word)) for word in words)
            case ["module", name]:
                return sys.modules[name]
            case ["object", *parts]:
                return _build_object(*map(self.decode, parts))
            case ["class", module, name]:
                found = type(None) if name == "NoneType" else defined_as(module, name)
                if not isinstance(found, type):
                    raise RefusalError(f"there is no class {module}.{name}")
                return found
            case ["constant", *name]:
                return values.constant_named(*name)
            case ["float", text]:
                return float.fromhex(text)
            case ["complex", real, imaginary]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["slice", *parts]:
                return slice(*map(self.decode, parts))
            case ["method", function, bound_to]:
                return MethodType(self.decode(function), self.decode(bound_to))
            case ["dtype", name]:
                return _numpy().dtype(name)
            case ["array" | "scalar" as tag, dtype, shape, text]:
                array = _numpy().frombuffer(bytearray(base64.b64decode(text)), self.decode(dtype)).reshape(shape)
                return array if tag == "array" else array[()]
            case ["read-only", stored]:
                (array := self.decode(stored)).flags.writeable = False
                return array
            case ["copy", array, dtype]:  # The program may go on to change that array, or to donate it.
                return _on_host(self.decode(array)).astype(dtype)
        return _SINGLETONS[data[0]]


def _build_object(kind: Any, contents: tuple[Any, ...], fields: tuple[Any, ...]) -> Any:
    layout = layout_of(kind)
    base = _CONTAINERS[layout.base.__name__]
    if base is tuple or base is frozenset:
        made = base.__new__(kind, contents)
    else:
        made = base.__new__(kind)
        if base is not object:
            base.__init__(made, zip(contents[::2], contents[1::2], strict=True) if issubclass(base, dict) else contents)
    slots = dict(layout.slots)
    for name, value in fields:
        if name in slots:
            slots[name].__set__(made, value)
        else:
            base.__getattribute__(made, "__dict__")[name] = value
    return made


def _literals(constants: Iterable[object]) -> Iterator[str | bytes]:
    for each in constants:
        if isinstance(each, (str, bytes)):
            yield each
        elif isinstance(each, CodeType):
            yield from _literals((*each.co_consts, *each.co_names))
        elif isinstance(each, (tuple, frozenset)):
            yield from _literals(each)


class _StringNames:
    """Names a string of a result without holding it. A hit finds it again among the live values, or in the code."""

    def __init__(self, fingerprint: TraceFingerprint) -> None:
        self._fingerprint = fingerprint
        self._by_name: dict[str, str | bytes] = {}

    @cached_property
    def _key(self) -> bytes:
        """The key of the names. It is never stored, so checking a guess takes all that the fingerprint does."""
        return hashed(["texts", *self._fingerprint.rows])

    @cached_property
    def _live(self) -> dict[tuple[type, str | bytes], None]:
        """The strings at hand, with their types, since comparing bytes with a string warns under `python -b`."""
        return dict.fromkeys((type(text), text) for text in self._at_hand())

    def _at_hand(self) -> Iterable[str | bytes]:
        variables = filter(None, map(os.environ.get, self._fingerprint.manifest.subjects("variable")))
        return *self._fingerprint.texts, *_literals(self._fingerprint.codes), *variables

    @cached_property
    def _unnamed(self) -> Iterator[str | bytes]:
        return (text for _, text in self._live)

    def _name(self, text: str | bytes) -> str:
        data = b"s" + text.encode(errors="surrogatepass") if isinstance(text, str) else b"b" + text
        return hashlib.blake2b(data, key=self._key, digest_size=16).hexdigest()

    def has(self, text: str | bytes) -> bool:
        return (type(text), text) in self._live

    def name_of(self, text: str | bytes) -> str:
        if not self.has(text):
            raise RefusalError("the static part of its result has a string that it made or read while tracing")
        return self._name(text)

    def named(self, name: str) -> str | bytes:
        while name not in self._by_name:
            if (text := next(self._unnamed, None)) is None:
                raise RefusalError("a string of its result is not among what it reads")
            self._by_name[self._name(text)] = text
        return self._by_name[name]


class _WordNames(_StringNames):
    """Names each word, number and mark of those strings, since formatting cuts them up."""

    def _at_hand(self) -> Iterable[str]:
        texts = (text for text in super()._at_hand() if isinstance(text, str))
        return (word for text in texts for word in _WORD.findall(text) + _WORD.findall(_PLACEHOLDER.sub(" ", text)))
