"""obstore's clients for one bucket, and their failures in our words."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from ...errors import JaxCacheError, MissingError, RefusedError, RemoteError
from ...settings import split_bucket_url
from . import aws, gcp
from .uplink import AbandonedError

T = TypeVar("T")

_DENIED = re.compile(r"code: 40[13]|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken")


class Timing(NamedTuple):
    answer_seconds: float
    """It includes the sending of the request's body."""
    pause_seconds: float
    """Before the first retry."""


class TakenError(RemoteError):
    """A write that was to make a name found it there."""


class BrokenOffError(RemoteError):
    """The request may or may not have had its effect."""


class NotOfferedError(RemoteError):
    """The server lacks a feature of S3's."""


class _WrongRegionError(RemoteError):
    reply = ""


class Clients:
    def __init__(self, url: str, reading: Timing) -> None:
        self._place, self._reading = url, reading
        self._scheme, self._bucket, self._prefix = split_bucket_url(url)
        try:
            from obstore.store import GCSStore, S3Store
        except ImportError:
            raise JaxCacheError(
                f"{self._scheme}:// needs obstore, which {sys.executable} lacks. Run `pip install obstore` there."
            ) from None
        self._class: Any = S3Store if self._scheme == "s3" else GCSStore
        self._access = aws.find_access() if self._scheme == "s3" else gcp.find_access()
        self._has_moved = False
        self._made: dict[Timing, Any] = {}
        self._lock = threading.Lock()
        self._client(reading)

    def _client(self, timing: Timing) -> Any:
        with self._lock:
            if timing not in self._made:
                try:
                    self._made[timing] = self._connect(timing)
                except Exception:
                    message = f"the settings for {self._place} are not valid. Check {self._access.source}."
                    raise RemoteError(message) from None
            return self._made[timing]

    def _connect(self, timing: Timing) -> Any:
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

    def call(self, request: Callable[[Any], T], name: str | None = None, timing: Timing | None = None) -> T:
        """`name` is given if the object may be missing. The request is made again if the bucket is elsewhere."""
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
                region := aws.region_of(self._bucket, self._access, reply, self._reading.answer_seconds)
            ):
                self._access, self._made, self._has_moved = self._access._replace(region=region), {}, True
            return self._has_moved

    @contextlib.contextmanager
    def translated(self, name: str | None = None) -> Iterator[None]:
        """obstore's messages quote requests and replies, which can hold credentials, so none is passed on."""
        from obstore.exceptions import BaseError

        try:
            yield
        except AbandonedError:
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
        if self._scheme == "s3" and aws.is_wrong_region(text):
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
            return NotOfferedError(message)
        # With 409, S3 says that another write was under way, which may yet fail.
        if status == "409" or cause == "no full answer":
            return BrokenOffError(message)
        return TakenError(message) if "AlreadyExists" in kind else RemoteError(message)

    def _wrong_region(self, reply: str) -> _WrongRegionError:
        if self._has_moved:
            remedy = f"the region {self._access.region}, which this endpoint does not serve. Set AWS_ENDPOINT_URL"
        else:
            remedy = "another region, and the server does not say which. Set AWS_REGION"
        error = _WrongRegionError(f"the bucket {self._bucket} is in {remedy} to suit it.")
        error.reply = reply
        return error
