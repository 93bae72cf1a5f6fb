"""A record: the exact bytes that were hashed into a key, and what was known beside them. See docs/formats.md."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from ..encoding import digest, to_json
from ..errors import FormatError, NewerFormatError
from ..formats.entry import decoding_failure
from ..schema import from_json
from .fields import Facts, Header, HeaderChanges, Observations, RecordDescription
from .masking import masked
from .names import hash_of

if TYPE_CHECKING:
    from typing import Unpack

VERSION = 1
COMPONENTS = (
    "computation",
    "jaxlib_version",
    "backend_version",
    "xla_flags",
    "compile_options",
    "accelerator_config",
    "compression",
    "custom_hook",
)
ENVIRONMENT = frozenset(COMPONENTS) - {"computation", "compile_options"}
"""The components that are the same for every program of a process."""
MAX_MODULE_BYTES = 512_000_000
MAX_NOTE_BYTES = 128_000_000
"""The limit on a record without its module. Its text has at most half as many characters, uncompressed."""
MAX_RECORD_BYTES = MAX_MODULE_BYTES + MAX_NOTE_BYTES
HEADER_READ_BYTES = 8192
"""Enough for the first two lines of nearly every record."""


_MAGIC = b"jaxcache-record"
_WITH_VALUES: tuple[Literal["statics", "fields", "closure"], ...] = ("statics", "fields", "closure")
_SECTIONS = ("facts", "text", "module")


class Components(NamedTuple):
    """What a key is the hash of. The computation comes first, and may be large, so only its hash is held."""

    module_hash: hashlib._Hash
    others: dict[str, bytes]
    """The other components, in the order in which they are hashed."""
    flags: Sequence[str] = ()
    """The XLA flags one by one, since they are hashed with no separator."""

    @property
    def module_digest(self) -> str:
        return self.module_hash.hexdigest()

    def hash(self) -> str:
        state = self.module_hash.copy()
        state.update(b"".join(self.others.values()))
        return state.hexdigest()

    def changing(self, **changes: bytes) -> Components:
        return self._replace(others={**self.others, **changes})


def _pack(data: bytes) -> bytes:
    return zlib.compress(data, 1)


def _unpack(section: bytes | memoryview) -> Iterator[bytes]:
    decoder, total = zlib.decompressobj(), 0
    try:
        for start in range(0, len(section), 16384):
            piece = decoder.decompress(section[start : start + 16384])
            total += len(piece)
            if total > MAX_MODULE_BYTES:
                raise FormatError("the record is larger than any that jaxcache writes")
            yield piece
    except zlib.error as error:
        raise decoding_failure("the record", error) from None


def _split(data: bytes) -> tuple[bytes, int]:
    """Return the stated checksum, and where the bytes that it covers begin."""
    end = data.find(b"\n", 0, 64)
    words = data[: max(end, 0)].split()
    if len(words) < 2 or words[0] != _MAGIC or not words[1].isdigit():
        raise FormatError("the record does not start as a record does")
    if int(words[1]) > VERSION:
        raise NewerFormatError("A record", int(words[1]), VERSION)
    return words[-1], end + 1


def is_newer(head: bytes) -> bool:
    try:
        _split(head)
    except (FormatError, NewerFormatError) as error:
        return isinstance(error, NewerFormatError)
    return False


def check_record(chunks: Iterable[bytes]) -> int:
    """Check a record's checksum, and return where its header begins."""
    rest = iter(chunks)
    stated, start = _split(first := next(rest, b""))
    checksum = zlib.crc32(memoryview(first)[start:])
    for chunk in rest:
        checksum = zlib.crc32(chunk, checksum)
    if b"%08x" % checksum != stated:
        raise FormatError("the record fails its checksum")
    return start


def read_header(head: bytes) -> Header:
    """Parse the header from the first bytes of a record, without checking the rest."""
    start = _split(head)[1]
    end = head.find(b"\n", start)
    if end < 0 or (header := from_json(head[start:end], Header)) is None:
        raise FormatError("the record's header is damaged")
    return header


def signature_of(text: str, statics: dict[str, str] | None) -> str:
    """A digest of the static arguments, and of the main function's types, which read the same in every release."""
    start = max(text.find("func.func public @main("), 0)
    return digest(to_json([re.findall(r"tensor<[^>]*>", text[start : text.find("\n", start)]), statics or {}]))[:16]


class Record:
    """A key's record. Its sections stay compressed until they are asked for, and pass to a copy as they are."""

    def __init__(self, header: Header, sections: dict[str, bytes | memoryview]) -> None:
        self.header: Header = {**header, "sections": [len(sections[name]) for name in _SECTIONS]}
        self._sections = sections

    @classmethod
    def create(
        cls, header: RecordDescription, components: Components, facts: Observations, text: str, module: bytes | None
    ) -> Record:
        small = {name: value.hex() for name, value in components.others.items()}
        digests = {name: digest(value) for name, value in components.others.items()}
        encoded_facts = to_json({**facts, "components": small})
        record = cls(
            cast(Header, {**header, "digests": {"computation": components.module_digest, **digests}, "sections": []}),
            {
                "facts": _pack(encoded_facts),
                "text": _pack(text.encode(errors="replace")),
                "module": b"" if module is None or len(module) > MAX_MODULE_BYTES else _pack(module),
            },
        )
        # Unchecked, so that a value of a type that JAX has never given before cannot cost a request its safeguards.
        record.__dict__.update(facts=json.loads(encoded_facts), text=text)
        return record

    @classmethod
    def decode(cls, data: bytes) -> Record:
        position = data.find(b"\n", check_record([data])) + 1
        header = read_header(data)
        sections: dict[str, bytes | memoryview] = {}
        for name, size in zip(_SECTIONS, header["sections"], strict=False):
            sections[name] = memoryview(data)[position : position + size]
            position += size
        record = cls(header, sections)
        with contextlib.suppress(FormatError):  # It is raised again for whoever needs that section.
            return record._masked()
        return record

    def _masked(self) -> Record:
        """A copy with secrets masked, as earlier releases did not. All that shows or passes on a record decodes it."""
        facts = self.facts.copy()
        for kind in _WITH_VALUES:
            if values := facts.get(kind):
                facts[kind] = {name: masked(name, text) for name, text in values.items()}
        if facts == self.facts:
            return self
        header: Header = {**self.header, "signature": signature_of(self.text, facts["statics"])}
        return Record(header, {**self._sections, "facts": _pack(to_json(facts))})

    def encode(self) -> bytes:
        parts = [to_json(self.header) + b"\n", *(self._sections[name] for name in _SECTIONS)]
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return b"".join([b"%s %d %08x\n" % (_MAGIC, VERSION, checksum), *parts])

    @property
    def key(self) -> str:
        return self.header["key"]

    @property
    def has_module(self) -> bool:
        return bool(self._sections["module"])

    @cached_property
    def facts(self) -> Facts:
        if (facts := from_json(b"".join(_unpack(self._sections["facts"])), Facts)) is None:
            raise FormatError("the record's facts are damaged")
        return facts

    @cached_property
    def components(self) -> dict[str, bytes]:
        """Every component but the computation, in the order in which they were hashed."""
        return {name: bytes.fromhex(value) for name, value in self.facts["components"].items()}

    @cached_property
    def text(self) -> str:
        """The module as text, with source locations and without large constants. Empty if it was too long."""
        return b"".join(_unpack(self._sections["text"])).decode(errors="replace")

    def module(self) -> Iterator[bytes]:
        """The computation component: MLIR bytecode."""
        return _unpack(self._sections["module"])

    def hashed(self) -> Components:
        state = hashlib.sha256()
        for piece in self.module():
            state.update(piece)
        return Components(state, self.components)

    def proves_key(self) -> bool:
        return self.has_module and self.hashed().hash() == hash_of(self.key)

    def with_header(self, **changes: Unpack[HeaderChanges]) -> Record:
        return Record({**self.header, **changes}, self._sections)

    def unvouched(self) -> Record:
        """A copy that names no build or input, for an entry that may be another compilation's with the same key."""
        return self.with_header(build=None, inputs={}) if "inputs" in self.header else self.with_header(build=None)

    def without(self, *sections: str) -> Record:
        return Record(self.header, {**self._sections, **dict.fromkeys(sections, b"")})

    def with_components(self, key: str, components: dict[str, bytes]) -> Record:
        facts = {**self.facts, "components": {name: value.hex() for name, value in components.items()}}
        digests = {**self.header["digests"], **{name: digest(value) for name, value in components.items()}}
        return Record(
            {**self.header, "key": key, "digests": digests}, {**self._sections, "facts": _pack(to_json(facts))}
        )
