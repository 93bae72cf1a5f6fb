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
from .sidecars import KINDS, Sidecars

VERSION = 1
ENTRIES, RECORDS = "entries/", "records/"

_FORMAT = "jaxcache-bundle"
_MANIFEST, _DIGESTS, _CLOSING = "manifest.json", "SHA256SUMS", "SEAL"
_END = bytes(2 * tarfile.BLOCKSIZE)
_MAX_MANIFEST_BYTES = 64 << 20


class _BundleFormat(TypedDict):
    format: str
    version: int


class _BundleManifest(_BundleFormat, total=False):
    """The first member. It also has a field for each kind of sidecar, with the files by name, in base64."""

    recipes_only: bool
    pinned: list[str]


def _header(name: str, size: int) -> bytes:
    """A member's header, with no time and no owner, so that the same cache gives the same bytes."""
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _ending(digest: str) -> bytes:
    """A last member that holds the digest of every byte before it, headers and padding included."""
    content = f"{digest}\n".encode()
    return _header(_CLOSING, len(content)) + content + _padding(len(content)) + _END


def _in_base64(files: dict[str, bytes], most: int) -> dict[str, str]:
    """As many of the files as fit in `most` characters."""
    texts = {}
    for name, data in files.items():
        if len(text := base64.b64encode(data).decode()) <= most:
            texts[name], most = text, most - len(text)
    return texts


class BundleWriter:
    def __init__(self, file: BinaryIO, *, recipes_only: bool, pinned: list[str], sidecars: Sidecars) -> None:
        self._file, self._hash, self._digests = file, hashlib.sha256(), bytearray()
        manifest = dict(_BundleManifest(format=_FORMAT, version=VERSION, recipes_only=recipes_only, pinned=pinned))
        for kind, files in sidecars.items():
            if texts := _in_base64(kind.encode_each(files), kind.max_bundle_bytes):
                manifest[kind.kind] = texts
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
    """A bundle to read. It is checked whole on opening, so that nothing is taken from one that is cut or altered."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._descriptor, self._path = file.fileno(), path
        self._members: dict[str, _Member] = {}
        self.entry_names: dict[str, str] = {}
        """The entries' file names, by key."""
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
        manifest = fields = json.loads(b"".join(self._chunks(self._members[_MANIFEST])))
        if not fits(manifest, _BundleFormat) or manifest["format"] != _FORMAT:
            raise self._foreign()
        if manifest["version"] > VERSION:
            raise NewerFormatError(f"the bundle {self._path}", manifest["version"], VERSION)
        self._sidecars = {kind: fields.get(kind.kind, {}) for kind in KINDS}
        if not (fits(manifest, _BundleManifest) and fits(list(self._sidecars.values()), list[dict[str, str]])):
            raise self._foreign()
        self.is_recipes_only = manifest.get("recipes_only", False)
        self.pinned = set(manifest.get("pinned", ()))

    def sidecars(self) -> Sidecars:
        found: Sidecars = {kind: {} for kind in KINDS}
        for kind, texts in self._sidecars.items():
            with swallowing(ValueError):
                found[kind] = kind.decode_each({name: base64.b64decode(text) for name, text in texts.items()})
        return found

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
