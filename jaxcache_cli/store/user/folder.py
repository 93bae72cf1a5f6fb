"""What we keep for this user, outside any cache."""

from __future__ import annotations

import os
import zlib

from ...debug import swallowing
from ...settings import user_folder
from ..backends.folder import FolderStore

_KEPT_CACHES = 32


def user_store(place: str | None = None) -> FolderStore:
    return FolderStore(place or user_folder(), private=True)


class CompanionStore(FolderStore):
    """This user's folder for one cache: its index, our own reads of it, and its history if it cannot be written."""

    def __init__(self, cache_place: str, user_place: str | None = None) -> None:
        self._user = user_store(user_place)
        path = os.fsencode(cache_place)
        # hashlib would add a tenth to the time of a small `ls`.
        super().__init__(self._user.path(f"caches/{zlib.crc32(path):08x}{zlib.adler32(path):08x}"), private=True)

    def make_folder(self, folder: str = "") -> None:
        if not folder and not os.path.isdir(self.place):
            _make_room(self._user)
        super().make_folder(folder)


def _make_room(user: FolderStore) -> None:
    import shutil

    user.make_folder()
    with swallowing(OSError):
        companions = sorted(map(user.path, user.folders("caches")), key=os.path.getmtime, reverse=True)
        for path in companions[_KEPT_CACHES - 1 :]:
            shutil.rmtree(path, ignore_errors=True)
