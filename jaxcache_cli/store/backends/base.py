"""The contract that lets a bucket stand in for a folder, and the names that we keep in either."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from ...debug import swallowing
from ...errors import MissingError, OversizeError

VERSION = 1
OURS = ".jaxcache"
FORMAT_FILE = f"{OURS}/format"
RECORDS = f"{OURS}/records"
ALIASES = f"{OURS}/aliases"
PINS = f"{OURS}/pins"
TEMPORARY = f"{OURS}/tmp"

CHUNK_BYTES = 1 << 20
SETTLE_SECONDS = 300
"""A file that was modified more recently than this may still be being written."""


class FileInfo(NamedTuple):
    name: str
    """The file's name, without its folder."""
    size: int
    modified_ns: int


class Store(Protocol):
    """Named bytes. Names use "/" and are relative to `place`. Failures are OSError or RemoteError."""

    place: str

    def check(self) -> None:
        """Raise a JaxCacheError that names the cause, unless the store exists and can be listed."""

    def names(self, folder: str = "") -> list[str]:
        """The plain files directly in `folder`, in no order. A missing folder is empty."""

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        """A few of the names that start with `prefix`, without paging through the rest."""

    def items(self, folder: str = "") -> list[FileInfo]:
        """The plain files directly in `folder`, with their sizes and times."""

    def bytes_under(self, folder: str = "") -> int:
        """The total length of the plain files in `folder`, at any depth."""

    def stat(self, name: str) -> FileInfo | None: ...

    def read(self, name: str, limit: int | None = None) -> bytes:
        """All the bytes, or the first `limit`. Raises MissingError. Reading does not count as a use."""

    def read_within(self, name: str, most: int) -> bytes:
        """All the bytes of a file of our own. If there are more than `most`, it raises OversizeError unread."""

    def stream(self, name: str) -> Iterator[bytes]:
        """All the bytes, in chunks of bounded size."""

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        """Create or replace. A reader sees the old bytes or the new, even if `data` raises or the writer dies."""

    def write_new(self, name: str, data: bytes | Iterable[bytes]) -> bool:
        """Create, with no need of the right to replace or delete. False if the name is taken."""

    def abandon_writes(self) -> None:
        """Have other threads' writes end soon, and leave nothing half made. Later writes may fail."""

    def delete(self, name: str) -> bool:
        """Remove a file. False if the store can tell that it was not there."""


def read_or_empty(store: Store, name: str, most: int) -> bytes:
    """The bytes of a file that we can do without, or none if it is missing, unreadable or longer than `most`."""
    with swallowing(OSError, OversizeError), contextlib.suppress(MissingError):
        return store.read_within(name, most)
    return b""
