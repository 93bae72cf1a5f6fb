"""A cache in one tar file. See docs/formats.md."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple, TypedDict

from ..debug import swallowing
from ..errors import FormatError, JaxCacheError, NewerFormatError, from_os_error
from ..formats.entry import Reader
from ..keys.names import entry_key, is_key
from ..keys.record import Record
from ..schema import fits
from .backends.base import CHUNK_BYTES
from .direct.shortcuts import ShortcutName, is_sound
from .direct.shortcuts import parse_name as parse_shortcut_name
from .load_lists import ListName, LoadList, decode, parse_name

VERSION = 1
ENTRIES, RECORDS = "entries/", "records/"

_FORMAT = "jaxcache-bundle"
_MANIFEST, _DIGESTS, _CLOSING = "manifest.json", "SHA256SUMS", "SEAL"
_END = bytes(2 * tarfile.BLOCKSIZE)
_MAX_MANIFEST_BYTES = 64 << 20
_MAX_LISTS_BYTES, _MAX_SHORTCUTS_BYTES = 16 << 20, 32 << 20


class _Stated(TypedDict):
    format: str
    version: int


class _Manifest(_Stated, total=False):
    recipes_only: bool
    pinned: list[str]
    load_lists: dict[str, str]
    """By name, in base64. As members, the first release would refuse them."""
    shortcuts: dict[str, str]
    """Likewise."""


def _header(name: str, size: int) -> bytes:
    """With no time and no owner, so that the same cache gives the same bytes."""
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _ending(digest: str) -> bytes:
    """A last member that holds the digest of every byte before it, headers and padding included."""
    content = f"{digest}\n".encode()
    return _header(_CLOSING, len(content)) + content + _padding(len(content)) + _END


def _within(room: int, files: dict[str, bytes]) -> dict[str, str]:
    texts = {}
    for name, data in files.items():
        if len(text := base64.b64encode(data).decode()) <= room:
            texts[name], room = text, room - len(text)
    return texts


class BundleWriter:
    def __init__(
        self,
        file: BinaryIO,
        *,
        recipes_only: bool,
        pinned: list[str],
        lists: dict[ListName, LoadList],
        shortcuts: dict[ShortcutName, bytes],
    ) -> None:
        self._file, self._hash, self._digests = file, hashlib.sha256(), bytearray()
        manifest = _Manifest(format=_FORMAT, version=VERSION, recipes_only=recipes_only, pinned=pinned)
        if texts := _within(_MAX_LISTS_BYTES, {str(name): each.encode() for name, each in lists.items()}):
            manifest["load_lists"] = texts
        if texts := _within(_MAX_SHORTCUTS_BYTES, {str(name): data for name, data in shortcuts.items()}):
            manifest["shortcuts"] = texts
        self.add_bytes(_MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add(name, len(data), [data])

    def add(self, name: str, size: int, chunks: Iterable[bytes]) -> None:
        self._write(_header(name, size))
        digest, written = hashlib.sha256(), 0
        for chunk in chunks:
            digest.update(chunk)
            written += len(chunk)
            self._write(chunk)
        if written != size:
            raise JaxCacheError(f"{name} changed while it was being packed. Try again.")
        self._write(_padding(size))
        self._digests += os.fsencode(f"{digest.hexdigest()}  {name}\n")

    def finish(self) -> None:
        self.add_bytes(_DIGESTS, bytes(self._digests))
        self._file.write(_ending(self._hash.hexdigest()))


class _Member(NamedTuple):
    offset: int
    size: int


class Bundle:
    """Checked whole on opening, so that nothing is taken from one that is cut or altered."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._descriptor, self._path = file.fileno(), path
        self._members: dict[str, _Member] = {}
        self.entry_names: dict[str, str] = {}
        """By key."""
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                digested_bytes = self._index(archive)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise self._damaged(str(error)) if self._members else self._foreign() from None
        size = os.fstat(self._descriptor).st_size
        digest = hashlib.sha256()
        for chunk in self._chunks(_Member(0, digested_bytes)):
            digest.update(chunk)
        ending = _ending(digest.hexdigest())
        if size != digested_bytes + len(ending) or os.pread(self._descriptor, len(ending), digested_bytes) != ending:
            raise self._damaged("its digest does not match")
        self.keys = sorted(
            {*self.entry_names, *(name.removeprefix(RECORDS) for name in self._members if name.startswith(RECORDS))}
        )

    def _foreign(self) -> FormatError:
        return FormatError(
            f"{self._path} is not a jaxcache bundle, or its start is damaged. `jaxcache pack` makes one."
        )

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(f"the bundle {self._path} is cut short or altered ({problem}). Fetch or pack it again.")

    def _index(self, archive: tarfile.TarFile) -> int:
        digested_bytes = None
        while info := archive.next():
            vars(archive)["members"].clear()  # tarfile would keep every one.
            name = info.name
            key = entry_key(name.removeprefix(ENTRIES)) if name.startswith(ENTRIES) else None
            is_known = (
                key
                or name in (_MANIFEST, _DIGESTS, _CLOSING)
                or (name.startswith(RECORDS) and is_key(name.removeprefix(RECORDS)))
            )
            if not info.isreg() or info.issparse() or re.search(r"^/|(^|/)\.\.(/|$)", name):
                what = "would land outside the cache" if info.isreg() else "is a link, or not a plain file"
                raise FormatError(f"the bundle {self._path} is refused: its member {name!r} {what}.")
            if not self._members and name != _MANIFEST:
                raise self._foreign()
            if not is_known or name in self._members:
                raise self._damaged(f"it has the unexpected member {name!r}")
            self._members[name] = _Member(info.offset_data, info.size)
            if name == _MANIFEST:
                self._read_manifest()
            elif key:
                self.entry_names[key] = name.removeprefix(ENTRIES)
            elif name == _CLOSING:
                digested_bytes = info.offset
        if digested_bytes is None:
            raise self._damaged("its end is missing") if self._members else self._foreign()
        return digested_bytes

    def _read_manifest(self) -> None:
        if self._members[_MANIFEST].size > _MAX_MANIFEST_BYTES:
            raise self._foreign()
        manifest = json.loads(b"".join(self._chunks(self._members[_MANIFEST])))
        if not fits(manifest, _Stated) or manifest["format"] != _FORMAT:
            raise self._foreign()
        if manifest["version"] > VERSION:
            raise NewerFormatError(f"the bundle {self._path}", manifest["version"], VERSION)
        if not fits(manifest, _Manifest):
            raise self._foreign()
        self.is_recipes_only = manifest.get("recipes_only", False)
        self.pinned = set(manifest.get("pinned", ()))
        self._load_lists, self._shortcuts = manifest.get("load_lists", {}), manifest.get("shortcuts", {})

    def load_lists(self) -> dict[ListName, LoadList]:
        """Less those of a later version."""
        named = ((name, text) for spelled, text in self._load_lists.items() if (name := parse_name(spelled)))
        with swallowing(ValueError):
            return {name: found for name, text in named if (found := decode(base64.b64decode(text)))}
        return {}

    def shortcuts(self) -> dict[ShortcutName, bytes]:
        """Less those of a later version."""
        with swallowing(ValueError):
            files = (
                (parse_shortcut_name(spelled), base64.b64decode(text)) for spelled, text in self._shortcuts.items()
            )
            return {name: data for name, data in files if name and is_sound(name, data)}
        return {}

    def _chunks(self, member: _Member) -> Iterator[bytes]:
        for start in range(0, member.size, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, member.size - start)
            if len(chunk := os.pread(self._descriptor, wanted, member.offset + start)) != wanted:
                raise self._damaged("it ends early")
            yield chunk

    def reader(self, key: str) -> Reader:
        return lambda: self._chunks(self._members[ENTRIES + self.entry_names[key]])

    def record(self, key: str) -> Record | None:
        member = self._members.get(RECORDS + key)
        record = Record.decode(b"".join(self._chunks(member))) if member else None
        return record if record and record.key == key else None


@contextlib.contextmanager
def open_bundle(path: str) -> Iterator[Bundle]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            if not file.seekable():
                raise JaxCacheError(f"{path} is a pipe. A bundle is checked before it is used, so save it to a file.")
        except OSError as error:
            raise from_os_error(error, f"read {path}") from None
        yield Bundle(file, path)
