"""A store in a folder. It never follows a symlink below its root."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from ...debug import swallowing
from ...errors import JaxCacheError, MissingError, OversizeError, from_os_error
from .base import CHUNK_BYTES, FORMAT_FILE, OURS, TEMPORARY, VERSION, FileInfo

T = TypeVar("T")

# O_NONBLOCK, so that a pipe with an entry's name cannot hang us.
SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ENAMETOOLONG)


class FolderStore:
    def __init__(self, place: str, *, private: bool = False) -> None:
        self.place = place
        self.on_access_time_moved: Callable[[str, int, int], None] | None = None
        """A callback for a file that could not be read unseen: its name, and its access times before and after."""
        self.is_private = private
        """Whether it is in the user's own folder."""
        self._real_folders = {""}
        self._sharing: tuple[int, int] | None = None

    def path(self, name: str) -> str:
        return f"{self.place}/{name}"

    def check(self) -> None:
        try:
            with os.scandir(self.place):
                os.stat(self.path("."))
        except FileNotFoundError:
            raise MissingError(f"{self.place} does not exist") from None
        except NotADirectoryError:
            raise JaxCacheError(f"{self.place} is a file, or is inside one. Name a directory.") from None
        except OSError as error:
            raise from_os_error(error, f"read the directory {self.place}") from None

    def _is_real(self, folder: str) -> bool:
        if folder in self._real_folders:
            return True
        if self._is_real(folder.rpartition("/")[0]) and self._kind(folder) == stat.S_IFDIR:
            self._real_folders.add(folder)
            return True
        return False

    def _kind(self, name: str) -> int | None:
        try:
            return stat.S_IFMT(os.lstat(self.path(name)).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _reach(self, name: str) -> str:
        if "/" in name and not self._is_real(name.rpartition("/")[0]):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        return f"{self.place}/{name}"

    def _scan(self, folder: str) -> Iterator[os.DirEntry[str]]:
        if self._is_real(folder):
            with contextlib.suppress(FileNotFoundError), os.scandir(self.path(folder)) as found:
                yield from found

    def names(self, folder: str = "") -> list[str]:
        return [item.name for item in self._scan(folder) if item.is_file(follow_symlinks=False)]

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        return [name for name in self.names(folder) if name.startswith(prefix)]

    def folders(self, folder: str) -> list[str]:
        return [f"{folder}/{item.name}" for item in self._scan(folder) if item.is_dir(follow_symlinks=False)]

    def contents(self, folder: str) -> tuple[list[str], list[str]]:
        """Its `names` and its `folders`, from one listing."""
        names, folders = [], []
        for item in self._scan(folder):
            if item.is_file(follow_symlinks=False):
                names.append(item.name)
            elif item.is_dir(follow_symlinks=False):
                folders.append(f"{folder}/{item.name}")
        return names, folders

    def items(self, folder: str = "") -> list[FileInfo]:
        found = []
        for item in self._scan(folder):
            try:
                status = item.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                found.append(FileInfo(item.name, status.st_size, status.st_mtime_ns))
        return found

    def bytes_under(self, folder: str = "") -> int:
        total, pending = 0, [folder]
        while pending:
            for item in self._scan(inner := pending.pop()):
                if item.is_dir(follow_symlinks=False):
                    pending.append(f"{inner}/{item.name}" if inner else item.name)
                elif item.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        total += item.stat(follow_symlinks=False).st_size
        return total

    def status(self, name: str) -> os.stat_result | None:
        try:
            status = os.lstat(self._reach(name))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        return status if stat.S_ISREG(status.st_mode) else None

    def stat(self, name: str) -> FileInfo | None:
        status = self.status(name)
        return FileInfo(name.rpartition("/")[2], status.st_size, status.st_mtime_ns) if status else None

    def _open_unseen(self, name: str) -> tuple[int, int | None]:
        """Return a descriptor and, if reading will move the access time, what that time is now."""
        try:
            path = self._reach(name)
            try:
                descriptor = os.open(path, os.O_RDONLY | SAFE_OPEN | _NO_ACCESS_TIME)
                if _NO_ACCESS_TIME:
                    return descriptor, None
            except PermissionError:
                descriptor = os.open(path, os.O_RDONLY | SAFE_OPEN)
        except OSError as error:
            if error.errno in _ABSENT:
                raise MissingError(f"{self.path(name)} does not exist") from None
            raise
        return descriptor, os.fstat(descriptor).st_atime_ns

    def _close(self, name: str, descriptor: int, accessed_ns: int | None) -> None:
        try:
            if accessed_ns is not None and self.on_access_time_moved and "/" not in name:
                now = os.fstat(descriptor).st_atime_ns
                if now != accessed_ns:
                    self.on_access_time_moved(name, accessed_ns, now)
        finally:
            os.close(descriptor)

    def read(self, name: str, limit: int | None = None) -> bytes:
        descriptor, accessed_ns = self._open_unseen(name)
        try:
            if limit is not None:
                return os.read(descriptor, limit)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.read()
        except IsADirectoryError:
            raise MissingError(f"{self.path(name)} is a directory") from None
        finally:
            self._close(name, descriptor, accessed_ns)

    def read_within(self, name: str, most: int) -> bytes:
        if (status := self.status(name)) and status.st_size > most:
            raise OversizeError(self.path(name))
        return self.read(name)

    def read_each(self, names: Sequence[str], limit: int, *, unseen: bool = True) -> Iterator[bytes]:
        """The first bytes of many files at the top, at three system calls each. No bytes where `read` is needed."""
        flags, may_read = os.O_RDONLY | SAFE_OPEN | (_NO_ACCESS_TIME if unseen else 0), _NO_ACCESS_TIME or not unseen
        with self._opened("") as root:
            for name in names:
                content = b""
                try:
                    if may_read and root is not None:
                        descriptor = os.open(name, flags, dir_fd=root)
                        try:
                            content = os.read(descriptor, limit)
                        finally:
                            os.close(descriptor)
                except OSError:
                    pass
                yield content

    def statuses(self, folder: str, names: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the name and status of each of these files that is still there."""
        with self._opened(folder) as opened:
            for name in () if opened is None else names:
                try:
                    yield name, os.lstat(name, dir_fd=opened)
                except OSError:
                    continue

    @contextlib.contextmanager
    def _opened(self, folder: str) -> Iterator[int | None]:
        """Yield the folder's descriptor, from which names resolve faster than from a path, or None if it is gone."""
        try:
            descriptor = os.open(self._reach(f"{folder}/." if folder else "."), os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            yield None
            return
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def stream(self, name: str) -> Iterator[bytes]:
        descriptor, accessed_ns = self._open_unseen(name)
        try:
            while chunk := os.read(descriptor, CHUNK_BYTES):
                yield chunk
        except IsADirectoryError:
            raise MissingError(f"{self.path(name)} is a directory") from None
        finally:
            self._close(name, descriptor, accessed_ns)

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        with self.staged(data) as staged:
            self.publish(staged, name)

    def write_new(self, name: str, data: bytes | Iterable[bytes]) -> bool:
        if self.status(name):
            return False
        self.write(name, data)
        return True

    def abandon_writes(self) -> None:
        """Do nothing: local writes are left to finish."""

    @contextlib.contextmanager
    def staged(self, data: bytes | Iterable[bytes]) -> Iterator[str]:
        """Write a temporary file, and yield its path. It is removed unless it was published."""
        name = f"{TEMPORARY}/{os.getpid()}-{os.urandom(8).hex()}.tmp"
        descriptor = self.create(name, os.O_WRONLY | os.O_EXCL)
        try:
            try:
                for chunk in [data] if isinstance(data, bytes) else data:
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[os.write(descriptor, rest) :]
            finally:
                os.close(descriptor)
            yield self.path(name)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self.path(name))

    def publish(self, staged: str, name: str) -> None:
        self._with_folder(name, lambda path: os.replace(staged, path))

    def create(self, name: str, flags: int) -> int:
        """Open a file, making it and its folders if need be, for all who may write the root."""
        descriptor = self._with_folder(name, lambda path: os.open(path, flags | os.O_CREAT | SAFE_OPEN, 0o666))
        self._share(descriptor, 0o066)
        return descriptor

    def append(self, name: str, data: bytes) -> int:
        """Append to a file, and return its new size."""
        descriptor = self.create(name, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, data)
            return os.lseek(descriptor, 0, os.SEEK_CUR)
        finally:
            os.close(descriptor)

    def _with_folder(self, name: str, act: Callable[[str], T]) -> T:
        # Another process may remove an empty folder, or the whole cache, between our making it and using it.
        for _ in range(3):
            try:
                return act(self._reach(name))
            except FileNotFoundError:
                self._real_folders, self._sharing = {""}, None
                with contextlib.suppress(FileNotFoundError):
                    self.make_folder(name.rpartition("/")[0])
        return act(self._reach(name))

    def make_folder(self, folder: str = "") -> None:
        if not folder:
            os.makedirs(self.place, 0o700 if self.is_private else 0o777, exist_ok=True)
            return
        if self._is_real(folder):
            return
        self.make_folder(folder.rpartition("/")[0])
        try:
            os.mkdir(self.path(folder))
        except FileExistsError:
            if not self._is_real(folder):
                raise NotADirectoryError(errno.ENOTDIR, "it is not a plain directory", self.path(folder)) from None
            return
        self._share(self.path(folder), 0o1077)
        if folder == OURS:
            self.write(FORMAT_FILE, b"%d\n" % VERSION)

    def _shared_with(self) -> tuple[int, int]:
        """The bits of the root's mode that let others write, and its group."""
        if (sharing := self._sharing) is None:
            root = os.stat(self.place)
            mask = 0o070 * bool(root.st_mode & stat.S_IWGRP) | 0o007 * bool(root.st_mode & stat.S_IWOTH)
            sharing = self._sharing = mask and mask | root.st_mode & stat.S_ISVTX, root.st_gid
        return sharing

    def is_shared(self) -> bool:
        return bool(self._shared_with()[0])

    def share(self, name: str) -> None:
        """Open to the directory's other writers a file or a folder that other code of this user's has made."""
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path := self._reach(name))
            bits = {stat.S_IFDIR: 0o1077, stat.S_IFREG: 0o066}.get(stat.S_IFMT(status.st_mode), 0)
            if status.st_uid == os.geteuid() and bits & self._shared_with()[0] & ~status.st_mode:
                self._share(path, bits)

    def _share(self, target: int | str, bits: int) -> None:
        """Let those who may write the directory update our file: JAX rewrites `-atime`."""
        mask, group = self._shared_with()
        # A sticky directory, like /tmp, lets users add files but not touch each other's.
        if mask & stat.S_ISVTX and not bits & stat.S_ISVTX:
            return
        if mask:
            status = os.stat(target)
            with swallowing(OSError):
                if status.st_gid != group:
                    os.chown(target, -1, group)
            with swallowing(OSError):
                os.chmod(target, stat.S_IMODE(status.st_mode) | mask & bits)

    def delete(self, name: str) -> bool:
        if self.status(name) is None:
            return False
        try:
            os.unlink(self.path(name))
        except FileNotFoundError:
            return False
        return True

    def remove_if_empty(self, folder: str) -> None:
        self._real_folders.discard(folder)
        with contextlib.suppress(OSError):
            os.rmdir(self.path(folder))
