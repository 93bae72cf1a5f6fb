"""`Cache`: a cache directory, for a program that may have no JAX."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from .. import settings
from ..configuration import Configuration, Limit
from ..errors import FormatError, JaxCacheError, UnsupportedError, from_os_error
from ..formats import entry as entry_format
from ..hooks import start
from ..keys.names import check_key, is_key
from ..runs.reader import unnoted_usage
from ..store.cap import Cap
from ..store.local import LocalEntryStore
from ..units import SECOND_NS, parse_duration
from .program import interruptible

if TYPE_CHECKING:
    from ..ops.explain import Explanation
    from ..ops.prune import PruneResult
    from ..ops.verify.verify import VerifyResult


@dataclass(frozen=True, slots=True)
class EntryInfo:
    """One entry, as `Cache.entries` lists it."""

    key: str
    module: str
    size_bytes: int
    compile_seconds: int | None
    codec: str | None
    last_used: datetime
    pinned: bool | None


class Cache:
    """A cache directory. It needs no JAX, and is safe beside other processes and threads."""

    @interruptible
    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        max_size: int | str | None = None,
        read_only: bool = False,
    ) -> None:
        from ..ops.resolve import open_cache

        # A directory that is given may be any, so the project's file has no say in it.
        configuration = Configuration(start.in_charge().settings_file() if directory is None else {})
        self._location = configuration.location(directory, "Cache()")
        if self._location.is_url:
            raise JaxCacheError(
                f"Cache takes a local directory, and {self._path} is a URL. `jaxcache pull URL --dir DIR` makes one."
            )
        whole = configuration.limit(self._path, None) if max_size is None else None
        self._limit = whole.size if whole else settings.size_limit(max_size)
        self._read_only = read_only or configuration.read_only
        open_cache(self._location, may_be_missing=True)
        self._cache = LocalEntryStore(self._location.place)
        self._cap = None if self._limit is None else Cap(self._cache, Limit(self._limit), unnoted=unnoted_usage)
        self._has_written = False
        self._damaged: set[str] = set()

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cache({self._location.spelled!r}, max_size={self._limit}, read_only={self._read_only})"

    @property
    def _path(self) -> str:
        """The directory, under the name that JAX's CacheInterface has for it."""
        return self._location.place

    @contextlib.contextmanager
    def _doing(self, action: str, *, writes: bool = False) -> Iterator[None]:
        if writes and self._read_only:
            raise JaxCacheError(f"cannot {action} {self._path}: the cache was opened read-only.")
        try:
            yield
        except OSError as error:
            raise from_os_error(error, f"{action} {self._path}") from error

    @interruptible
    def get(self, key: str) -> bytes | None:
        """The bytes that were put, or None if there are none or they fail their zstd checksum."""
        with self._doing("read"):
            data = self._cache.load(check_key(key))
        if data is None:
            return None
        if entry_format.codec_of(data) == entry_format.ZSTD and entry_format.has_checksum(data) and not _decodes(data):
            self._damaged.add(key)
            return None
        if not self._read_only and is_key(key):
            with contextlib.suppress(OSError):
                self._cache.note_use(key)
        return data

    @interruptible
    def put(self, key: str, value: bytes) -> None:
        """Store the bytes as given. It does nothing if the key exists, they exceed the cap, or we are read-only."""
        check_key(key)
        if not isinstance(value, (bytes, bytearray, memoryview)):
            raise JaxCacheError(f"a value must be bytes, not {type(value).__name__}.")
        if self._cap and not is_key(key):
            raise JaxCacheError(
                f"under a cap a key must be like JAX's, <name>-<64 hex>: {key!r} could never be evicted."
            )
        if self._read_only:
            return
        with self._doing("write to"):
            self._cache.require_known_format()
            if key in self._damaged or not self._cache.has(key):
                with self._cache.staging(key, bytes(value), None) as (size, publish):
                    if self._cap:
                        self._cap.admit(size, publish)
                    else:
                        publish()
                self._has_written = True
                self._damaged.discard(key)

    @interruptible
    def close(self) -> None:
        """Make sure that the cap holds. The cache can still be used afterwards."""
        if self._cap and self._has_written and os.path.isdir(self._path):
            with self._doing("write to"):
                self._cap.settle()
            self._has_written = False

    @interruptible
    def entries(self) -> list[EntryInfo]:
        """All entries, the most recently used first."""
        from ..ops.ls import list_entries

        with self._doing("list"):
            return [
                EntryInfo(e.key, e.module, e.size, e.compile_seconds, e.codec, _utc(e.last_used_ns), e.pinned)
                for e in list_entries(self._cache)[0]
            ]

    @interruptible
    def explain(self, key: str) -> Explanation:
        """What a key is made of, as `jaxcache explain` shows. It may be a prefix of the hash, or a module's name."""
        from ..ops.explain import KeyInfo, explain_key

        with self._doing("read"):
            return explain_key(KeyInfo(self._cache, check_key(key)))

    @interruptible
    def prune(
        self,
        max_size: int | str | None = None,
        *,
        policy: str = "lru",
        older_than: timedelta | str | None = None,
        module: str | None = None,
        keys: Sequence[str] = (),
        dry_run: bool = False,
    ) -> PruneResult:
        """Remove entries, as `jaxcache prune` does. With no criterion, it prunes to this cache's own `max_size`."""
        from ..ops.prune import Criteria, execute, make_plan, preview
        from ..ops.select import Selector

        age = older_than.total_seconds() if isinstance(older_than, timedelta) else None
        age = age if older_than is None or age is not None else parse_duration(str(older_than))
        selector, named = Selector(module=module, older_than=age), [keys] if isinstance(keys, str) else list(keys)
        is_bare = max_size is None and selector.is_empty and not named
        # A cap of 0 means that nothing is stored, not that everything is to go.
        criteria = Criteria(
            (self._limit or None) if is_bare else settings.size_limit(max_size), policy, selector, named
        )
        with self._doing("prune", writes=not dry_run):
            plan = make_plan(self._cache, criteria)
            result = preview(plan) if dry_run else execute(self._cache, plan)
        if result.error:
            raise JaxCacheError(f"pruning stopped short: {result.error}")
        return result

    @interruptible
    def verify(self, *, deep: bool = False, fix: bool = False) -> VerifyResult:
        """Check entries for damage, as `jaxcache verify` does."""
        from ..ops.verify.verify import VerifyOptions, verify

        with self._doing("verify", writes=fix):
            return verify(self._cache, None, VerifyOptions(deep, fix, is_capped=self._limit is not None))


def _utc(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / SECOND_NS, timezone.utc)


def _decodes(data: bytes) -> bool:
    try:
        if entry_format.decompress_small(data) is None:
            for _ in entry_format.decompress_stream([data], None):
                pass
    except (FormatError, UnsupportedError) as error:
        return isinstance(error, UnsupportedError)
    return True
