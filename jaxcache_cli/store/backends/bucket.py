"""A store under a prefix of an S3 or GCS bucket, through obstore."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from ...clock import time
from ...errors import MissingError, OversizeError, RefusedError, RemoteError
from ...units import SECOND_NS
from . import uplink
from .base import CHUNK_BYTES, OURS, FileInfo
from .clients import BrokenOffError, Clients, NotOfferedError, TakenError, Timing

_ANSWER_SECONDS = 15
_REWRITE_SECONDS = 1.0
"""GCS and R2 take one write a second to a name, so a quicker retry would be refused."""
_LARGEST_REQUEST_BYTES = 5_000_000_000
_WRITING = Timing(30 * 86400, _REWRITE_SECONDS)
"""The uplink does the timing."""


class BucketStore:
    def __init__(self, url: str, *, may_be_killed: bool = False) -> None:
        """A process that may be killed sends each object whole, since it could not abort an upload in parts."""
        self.place = url
        self._clients = Clients(url, Timing(_ANSWER_SECONDS, 0.05))
        self._uplink = uplink.Uplink(_ANSWER_SECONDS)
        self._whole_up_to = _LARGEST_REQUEST_BYTES if may_be_killed else uplink.WHOLE_UP_TO_BYTES
        self._takes_conditions = os.environ.get("AWS_CONDITIONAL_PUT") != "disabled"

    def check(self) -> None:
        # Only a listing tells a missing bucket from a missing object.
        self.items(f"{OURS}/none")

    def names(self, folder: str = "") -> list[str]:
        return [item.name for item in self.items(folder)]

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        page: list[Any] = self._clients.call(
            lambda client: next(iter(client.list(folder, offset=f"{folder}/{prefix}", chunk_size=16)), [])
        )
        return [item.name for item in map(_item, page) if item.name.startswith(prefix)]

    def items(self, folder: str = "") -> list[FileInfo]:
        listed = self._clients.call(lambda client: client.list_with_delimiter(folder or None))
        return list(map(_item, listed["objects"]))

    def bytes_under(self, folder: str = "") -> int:
        return self._clients.call(
            lambda client: sum(item["size"] for page in client.list(folder or None, chunk_size=1000) for item in page)
        )

    def stat(self, name: str) -> FileInfo | None:
        try:
            return _item(self._clients.call(lambda client: client.head(name), name))
        except MissingError:
            return None

    def read(self, name: str, limit: int | None = None) -> bytes:
        options = {"range": (0, limit)} if limit else None
        try:
            return bytes(self._clients.call(lambda client: client.get(name, options=options).bytes(), name))
        except RemoteError:
            # Servers disagree on how to refuse a range of an empty object.
            if limit and (item := self.stat(name)) and item.size == 0:
                return b""
            raise

    def read_within(self, name: str, most: int) -> bytes:
        def get(client: Any) -> bytes | None:
            reply = client.get(name)
            return None if reply.meta["size"] > most else bytes(reply.bytes())

        if (data := self._clients.call(get, name)) is None:
            raise OversizeError(f"{self.place}/{name}")
        return data

    def stream(self, name: str) -> Iterator[bytes]:
        reply = self._clients.call(lambda client: client.get(name), name)
        with self._clients.translated(name):
            yield from map(bytes, reply.stream(min_chunk_size=CHUNK_BYTES))

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        with _spooled(data) as (spool, size):
            self._put(name, spool, size, "overwrite")

    def write_new(self, name: str, data: bytes | Iterable[bytes]) -> bool:
        with _spooled(data) as (spool, size):
            try:
                return self._create(name, spool, size)
            except BrokenOffError:
                # obstore does not repeat a write that has a condition.
                time.sleep(_REWRITE_SECONDS)
                return not self.stat(name) and self._create(name, spool, size)

    def _create(self, name: str, spool: IO[bytes], size: int) -> bool:
        # obstore puts no condition on an upload in parts.
        is_conditional = self._takes_conditions and size <= self._whole_up_to
        if not is_conditional and self.stat(name):
            return False
        try:
            self._put(name, spool, size, "create" if is_conditional else "overwrite")
        except TakenError:
            return False
        except NotOfferedError:
            if not is_conditional:
                raise
            self._takes_conditions = False
            return self._create(name, spool, size)
        except RefusedError:
            # This is how GCS tells those who may not delete that the name is taken.
            if self.stat(name):
                return False
            raise
        return True

    def _put(self, name: str, spool: IO[bytes], size: int, mode: str) -> None:
        def whole(client: Any) -> None:
            spool.seek(0)
            client.put(name, spool.read(), mode=mode, use_multipart=False)

        def in_parts(client: Any) -> None:
            spool.seek(0)
            sizes = {"chunk_size": uplink.PART_BYTES, "max_concurrency": uplink.PARTS_AT_ONCE}
            self._uplink.send_in_parts(spool, lambda parts: client.put(name, parts, **sizes))

        if size <= self._whole_up_to:
            self._send(whole, size)
        else:
            self._clients.call(in_parts, timing=Timing(self._uplink.part_seconds(), _REWRITE_SECONDS))

    def _send(self, request: Callable[[Any], object], size: int, name: str | None = None) -> None:
        self._clients.call(lambda client: self._uplink.send_whole(size, lambda: request(client)), name, _WRITING)

    def abandon_writes(self) -> None:
        self._uplink.abandon()

    def delete(self, name: str) -> bool:
        try:
            self._send(lambda client: client.delete(name), 0, name)
        except MissingError:
            return False
        return True


@contextlib.contextmanager
def _spooled(data: bytes | Iterable[bytes]) -> Iterator[tuple[IO[bytes], int]]:
    """So that it can be sent again, and a source that fails has sent nothing."""
    import tempfile

    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as spool:
        for chunk in [data] if isinstance(data, bytes) else data:
            spool.write(chunk)
        yield spool, spool.tell()


def _item(described: Any) -> FileInfo:
    name = described["path"].rpartition("/")[2]
    return FileInfo(name, described["size"], int(described["last_modified"].timestamp()) * SECOND_NS)
