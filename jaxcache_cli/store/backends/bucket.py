"""A store under a prefix of an S3 or GCS bucket, through obstore."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from ...errors import JaxCacheError, MissingError, RemoteError
from ...settings import split_bucket_url
from ...units import SECOND_NS
from .base import CHUNK_BYTES, OURS, FileInfo

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_DENIED = re.compile(r"code: 40[13]|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken")
_ANSWER_SECONDS = 15


def _connect(scheme: str, bucket: str, prefix: str) -> Any:
    try:
        from obstore.store import GCSStore, S3Store
    except ImportError:
        raise JaxCacheError(
            f"{scheme}:// needs obstore, which this environment lacks. Run `pip install obstore` in it."
        ) from None
    # obstore's defaults wait for minutes, yet cut off any transfer that takes 30 s.
    client: Any = {"connect_timeout": "5s", "read_timeout": f"{_ANSWER_SECONDS}s", "timeout": "1h", "allow_http": True}
    retries: Any = {
        "max_retries": 3,
        "retry_timeout": timedelta(seconds=_ANSWER_SECONDS),
        "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=1), "base": 2},
    }
    shared: Any = {"prefix": prefix or None, "client_options": client, "retry_config": retries}
    if scheme == "gs":
        return GCSStore(bucket, credential_provider=_google_provider(), **shared)
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
    return S3Store(bucket, endpoint=endpoint, **shared) if endpoint else S3Store(bucket, **shared)


def _google_provider() -> Any:
    """obstore cannot read workload identity credentials itself, and those are what CI jobs usually have."""
    try:
        with open(os.environ["GOOGLE_APPLICATION_CREDENTIALS"], encoding="utf-8") as file:
            if json.load(file)["type"] != "external_account":
                return None
    except (KeyError, OSError, TypeError, ValueError):
        return None
    try:
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        raise JaxCacheError("these Google credentials need more. Run `pip install google-auth requests`.") from None
    return GoogleCredentialProvider()


class BucketStore:
    def __init__(self, url: str) -> None:
        self.place = url
        scheme, self._bucket, prefix = split_bucket_url(url)
        self._variables = "AWS_*" if scheme == "s3" else "GOOGLE_*"
        try:
            self._client = _connect(scheme, self._bucket, prefix)
        except JaxCacheError:
            raise
        except Exception:
            raise RemoteError(f"the settings for {url} are not valid. Check the {self._variables} variables.") from None

    @contextlib.contextmanager
    def _translated(self, name: str | None = None) -> Iterator[None]:
        """obstore's messages quote requests and replies, which can hold credentials, so none is passed on."""
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # From the local file that is being uploaded.
            text, kind = re.sub(r"\w+://\S+", "", str(error).partition("Debug source")[0]), type(error).__name__
            is_absent = "NotFound" in kind or "404 Not Found" in text
            if "NoSuchBucket" in text or (is_absent and name is None):
                raise RemoteError(f"the bucket {self._bucket} does not exist. Check its name, or create it.") from None
            if is_absent:
                raise MissingError(f"{self.place}/{name} does not exist") from None
            if re.search("PermissionDenied|Unauthenticated", kind) or _DENIED.search(text):
                raise RemoteError(
                    f"{self.place} refused the credentials. Check the {self._variables} variables, and what they allow."
                ) from None
            status = re.search(r"status code: (\d{3})", text)
            cause = (
                f"it answered {status[1]}" if status else "it timed out" if "timed out" in text else "no full answer"
            )
            raise RemoteError(
                f"cannot reach {self.place}: {cause}. Check the network and the {self._variables} variables."
            ) from None

    def check(self) -> None:
        # Only a listing tells a missing bucket from a missing object.
        self.items(f"{OURS}/none")

    def names(self, folder: str = "") -> list[str]:
        return [item.name for item in self.items(folder)]

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        with self._translated():
            page: list[Any] = next(iter(self._client.list(folder, offset=f"{folder}/{prefix}", chunk_size=16)), [])
        return [item.name for item in map(_item, page) if item.name.startswith(prefix)]

    def items(self, folder: str = "") -> list[FileInfo]:
        with self._translated():
            return list(map(_item, self._client.list_with_delimiter(folder or None)["objects"]))

    def bytes_under(self, folder: str = "") -> int:
        with self._translated():
            return sum(item["size"] for page in self._client.list(folder or None, chunk_size=1000) for item in page)

    def stat(self, name: str) -> FileInfo | None:
        try:
            with self._translated(name):
                return _item(self._client.head(name))
        except MissingError:
            return None

    def read(self, name: str, limit: int | None = None) -> bytes:
        try:
            with self._translated(name):
                return bytes(self._client.get(name, options={"range": (0, limit)} if limit else None).bytes())
        except RemoteError:
            # Servers disagree on how to refuse a range of an empty object.
            if limit and (item := self.stat(name)) and item.size == 0:
                return b""
            raise

    def stream(self, name: str) -> Iterator[bytes]:
        with self._translated(name):
            yield from map(bytes, self._client.get(name).stream(min_chunk_size=CHUNK_BYTES))

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        import tempfile

        # Spooled first, so that a source that fails leaves no half-made multipart upload.
        with tempfile.SpooledTemporaryFile(8 * CHUNK_BYTES) as spool:
            for chunk in [data] if isinstance(data, bytes) else data:
                spool.write(chunk)
            spool.seek(0)
            with self._translated():
                self._client.put(name, spool, max_concurrency=4)

    def delete(self, name: str) -> bool:
        try:
            with self._translated(name):
                self._client.delete(name)
        except MissingError:
            return False
        return True


def _item(described: Any) -> FileInfo:
    name = described["path"].rpartition("/")[2]
    return FileInfo(name, described["size"], int(described["last_modified"].timestamp()) * SECOND_NS)
