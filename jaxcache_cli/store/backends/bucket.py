"""A store under a prefix of an S3 or GCS bucket, through obstore."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import IO, Any, NamedTuple, TypeVar

from ...advice import to_install
from ...clock import time
from ...errors import JaxCacheError, MissingError, OversizeError, RefusedError, RemoteError
from ...settings import split_bucket_url
from ...units import SECOND_NS
from . import credentials, upload_pacing
from .base import CHUNK_BYTES, OURS, FileInfo

T = TypeVar("T")

_DENIED = re.compile(r"code: 40[13]|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken")


class _Timing(NamedTuple):
    answer_seconds: float
    """The timeout, which includes the sending of the request's body."""
    pause_seconds: float
    """The pause before the first retry."""


class _TakenError(RemoteError):
    """A write that was to make a name found it there."""


class _BrokenOffError(RemoteError):
    """The request may or may not have had its effect."""


class _NotOfferedError(RemoteError):
    """The server lacks a feature of S3's."""


class _WrongRegionError(RemoteError):
    reply = ""


_ANSWER_SECONDS = 15
_REWRITE_SECONDS = 1.0
"""GCS and R2 take one write a second to a name, so a quicker retry would be refused."""
_LARGEST_REQUEST_BYTES = 5_000_000_000
_WRITING = _Timing(30 * 86400, _REWRITE_SECONDS)
"""In effect no timeout, since the uplink tells when a write has stalled."""


class BucketStore:
    def __init__(self, url: str, *, may_be_killed: bool = False) -> None:
        """Connect. With `may_be_killed`, objects are sent whole: a killed process cannot abort an upload in parts."""
        self.place = url
        self._clients = _BucketClients(url, _Timing(_ANSWER_SECONDS, 0.05))
        self._uplink = upload_pacing.Uplink(_ANSWER_SECONDS)
        self._whole_up_to = _LARGEST_REQUEST_BYTES if may_be_killed else upload_pacing.WHOLE_UP_TO_BYTES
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
            except _BrokenOffError:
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
        except _TakenError:
            return False
        except _NotOfferedError:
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
            sizes = {"chunk_size": upload_pacing.PART_BYTES, "max_concurrency": upload_pacing.PARTS_AT_ONCE}
            self._uplink.send_in_parts(spool, lambda parts: client.put(name, parts, **sizes))

        if size <= self._whole_up_to:
            self._send(whole, size)
        else:
            self._clients.call(in_parts, timing=_Timing(self._uplink.part_seconds(), _REWRITE_SECONDS))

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
    """Yield the data as a file, with its size, so that it can be sent again and a source that fails sends nothing."""
    import tempfile

    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as spool:
        for chunk in [data] if isinstance(data, bytes) else data:
            spool.write(chunk)
        yield spool, spool.tell()


def _item(described: Any) -> FileInfo:
    name = described["path"].rpartition("/")[2]
    return FileInfo(name, described["size"], int(described["last_modified"].timestamp()) * SECOND_NS)


class _BucketClients:
    """obstore's clients for one bucket, one for each timing, with their failures put in our words."""

    def __init__(self, url: str, reading: _Timing) -> None:
        self._place, self._reading = url, reading
        self._scheme, self._bucket, self._prefix = split_bucket_url(url)
        try:
            from obstore.store import GCSStore, S3Store
        except ImportError:
            raise JaxCacheError(
                f"{self._scheme}:// needs obstore, which {sys.executable} lacks. Run {to_install('obstore')}."
            ) from None
        self._class: Any = S3Store if self._scheme == "s3" else GCSStore
        self._access = credentials.aws_access() if self._scheme == "s3" else credentials.gcp_access()
        self._has_moved = False
        self._made: dict[_Timing, Any] = {}
        self._lock = threading.Lock()
        self._client(reading)

    def _client(self, timing: _Timing) -> Any:
        with self._lock:
            if timing not in self._made:
                try:
                    self._made[timing] = self._connect(timing)
                except Exception:
                    message = f"the settings for {self._place} are not valid. Check {self._access.source}."
                    raise RemoteError(message) from None
            return self._made[timing]

    def _connect(self, timing: _Timing) -> Any:
        answer, pause = (timedelta(seconds=seconds) for seconds in timing)
        settings = {"endpoint": self._access.endpoint, "region": self._access.region}
        return self._class(
            self._bucket,
            prefix=self._prefix or None,
            credential_provider=self._access.login,
            # obstore's defaults wait for minutes, yet cut off any transfer that takes 30 s.
            client_options={"connect_timeout": "5s", "read_timeout": answer, "timeout": "30d", "allow_http": True},
            retry_config={
                "max_retries": 3,
                "retry_timeout": answer,
                "backoff": {"init_backoff": pause, "max_backoff": pause + timedelta(seconds=1), "base": 2},
            },
            **{name: value for name, value in settings.items() if value},
        )

    def call(self, request: Callable[[Any], T], name: str | None = None, timing: _Timing | None = None) -> T:
        """Make a request, and again if the bucket is in another region. Give `name` if the object may be missing."""
        has_moved = self._has_moved
        try:
            with self.translated(name):
                return request(self._client(timing or self._reading))
        except _WrongRegionError as error:
            if has_moved or not self._move(error.reply):
                raise
        return self.call(request, name, timing)

    def _move(self, reply: str) -> bool:
        with self._lock:
            if not self._has_moved and (
                region := credentials.region_of(self._bucket, self._access, reply, self._reading.answer_seconds)
            ):
                self._access, self._made, self._has_moved = self._access._replace(region=region), {}, True
            return self._has_moved

    @contextlib.contextmanager
    def translated(self, name: str | None = None) -> Iterator[None]:
        """Replace obstore's errors with ours. Its messages quote requests and replies, which can hold credentials."""
        from obstore.exceptions import BaseError

        try:
            yield
        except upload_pacing.AbandonedError:
            raise RemoteError(f"writing to {self._place} was given up.") from None
        except (BaseError, OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # From the local file that is being uploaded.
            raise self._error(error, name) from None

    def _error(self, error: Exception, name: str | None) -> JaxCacheError:
        text, _, details = re.sub(r"\w+://\S+", "", str(error)).partition("Debug source")
        kind, is_late = type(error).__name__, "timed out" in text or "kind: Timeout" in details
        place, source = self._place, self._access.source
        if self._access.login and (problem := self._access.login.problem):
            return RemoteError(problem)
        if self._scheme == "s3" and credentials.is_wrong_region(text):
            return self._wrong_region(text)
        is_absent = "NotFound" in kind or "404 Not Found" in text
        if "NoSuchBucket" in text or (is_absent and name is None and "NoSuchUpload" not in text):
            return RemoteError(f"the bucket {self._bucket} does not exist. Check its name, or create it.")
        if is_absent and name:
            return MissingError(f"{place}/{name} does not exist")
        if re.search("PermissionDenied|Unauthenticated", kind) or _DENIED.search(text):
            return RefusedError(f"{place} refused the credentials. Check {source}, and what they allow.")
        status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else None
        cause = f"it answered {status}" if status else "it timed out" if is_late else "no full answer"
        message = f"cannot reach {place}: {cause}. Check the network and {source}."
        if status == "501" or "NotImplemented" in text:
            return _NotOfferedError(message)
        # With 409, S3 says that another write was under way, which may yet fail.
        if status == "409" or not (status or is_late):
            return _BrokenOffError(message)
        return _TakenError(message) if "AlreadyExists" in kind else RemoteError(message)

    def _wrong_region(self, reply: str) -> _WrongRegionError:
        if self._has_moved:
            remedy = f"the region {self._access.region}, which this endpoint does not serve. Set AWS_ENDPOINT_URL"
        else:
            remedy = "another region, and the server does not say which. Set AWS_REGION"
        error = _WrongRegionError(f"the bucket {self._bucket} is in {remedy} to suit it.")
        error.reply = reply
        return error
