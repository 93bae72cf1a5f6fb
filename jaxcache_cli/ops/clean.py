"""`clean`: removes all that JAX, XLA and jaxcache keep in a cache. It leaves what it does not recognise."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import JaxCacheError, from_os_error
from ..formats.options import AUTOTUNE_FOLDER
from ..keys.names import entry_key
from ..runs.reader import Runs
from ..store.backends.base import FORMAT_FILE, RECORDS
from ..store.backends.folder import FolderStore
from ..store.layout import companion_key, is_known_folder, use_of
from ..store.local import LocalEntryStore
from ..store.locks import STOCK_LOCK, stock_lock
from ..store.user import PerCacheStore, user_store
from ..words import count

_LOCK_SECONDS = 5.0
"""Longer than a capped JAX holds its lock to scan 100,000 entries."""


@dataclass
class CleanResult:
    dry_run: bool
    removed_entries: int = 0
    freed_bytes: int = 0
    left: list[str] = field(default_factory=list)
    """The paths that it did not recognise."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def _walk(cache: FolderStore, folder: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything, with each folder after its contents. It enters no link, and no folder that is not known."""
    with contextlib.suppress(FileNotFoundError), os.scandir(cache.path(folder)) as found:
        for item in list(found):
            name = f"{folder}/{item.name}".removeprefix("/")
            if item.is_dir(follow_symlinks=False) and is_known_folder(name):
                yield from _walk(cache, name)
            yield name, item


class _Cleaning:
    def __init__(self, cache: LocalEntryStore, *, dry_run: bool) -> None:
        self._cache, self._folder, self._user = cache, cache.folder, user_store()
        self.result = CleanResult(dry_run)
        own = Runs(self._user).only_of(cache.place)
        self._own_folders = [folder for run, folders in own if run.state != "live" for folder in folders]
        self._live_folders = Runs(self._folder).folders_in_use()
        self._is_live = bool(self._live_folders) or any(run.state == "live" for run, _ in own)

    def _delete(self, store: FolderStore, name: str) -> bool:
        try:
            if (file := store.stat(name)) and (self.result.dry_run or store.delete(name)):
                self.result.freed_bytes += file.size
                return True
        except OSError as error:
            self.result.error = str(from_os_error(error, f"remove {store.path(name)}"))
        return False

    def _must_stay(self, name: str) -> bool:
        """Whether it belongs to a live run, or to an entry that has stayed or has just been written again."""
        if name.rpartition("/")[0] in self._live_folders:
            return True
        return bool((key := companion_key(name)) and not self.result.dry_run and self._cache.has(key))

    def clean_cache(self) -> None:
        stored, in_use, folders = list[str](), list[str](), list[str]()
        for name, item in _walk(self._folder):
            use = use_of(name) if item.is_file(follow_symlinks=False) else None
            if item.is_dir(follow_symlinks=False) and is_known_folder(name):
                folders.append(name)
            elif use is None or (name.startswith(f"{RECORDS}/") and self._cache.has_newer_record(companion_key(name))):
                self.result.left.append(self._folder.path(name))
            else:
                (stored if use == "stored" else in_use).append(name)
        self.result.left.sort()
        with stock_lock(self._folder, _LOCK_SECONDS) as held:
            # The entries go first, since a capped JAX fails on one that has no -atime file.
            self.result.removed_entries = sum(self._delete(self._folder, name) for name in stored if entry_key(name))
            is_busy = self._is_live or not held
            others = [name for name in stored if not entry_key(name) and not (is_busy and name == FORMAT_FILE)]
            for name in [*others, *([] if is_busy else in_use)]:
                if not self._must_stay(name):
                    self._delete(self._folder, name)
        for name in () if self.result.dry_run else folders:
            if not (is_busy and name.startswith(AUTOTUNE_FOLDER)):  # Our own writers make theirs again.
                self._folder.remove_if_empty(name)
        if is_busy:
            cause = (
                "A run is still going, or has not ended on another machine" if self._is_live else "JAX's lock is held"
            )
            stayed = f"{STOCK_LOCK}, XLA's folders, claims and the journal of any such run"
            self.result.notes.append(f"{cause}, so this leaves {stayed}. Run it again afterwards.")

    def clean_user_folder(self) -> None:
        for folder in self._own_folders:
            for name in self._user.names(folder):
                self._delete(self._user, f"{folder}/{name}")
            if not self.result.dry_run:
                self._user.remove_if_empty(folder)
        own = PerCacheStore(self._cache.place)
        self.result.freed_bytes += own.bytes_under()
        if not self.result.dry_run:
            shutil.rmtree(own.place, ignore_errors=True)


def clean(cache: LocalEntryStore, *, dry_run: bool, force: bool) -> CleanResult:
    if (pins := len(cache.pins())) and not force:
        raise JaxCacheError(
            f"nothing was removed, because the cache has {count(pins, 'pin')}. "
            "Pass --force to remove pinned entries too, or keep them with `jaxcache prune --all`."
        )
    cleaning = _Cleaning(cache, dry_run=dry_run)
    cleaning.clean_cache()
    cleaning.clean_user_folder()
    return cleaning.result
