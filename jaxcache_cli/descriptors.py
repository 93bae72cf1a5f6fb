"""A descriptor that stays open while the user's program runs, which may close it and get its number for a file."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os

_LOWEST = 48
"""Above those that the program gets next. From 64, Linux would stall to grow the process's table."""


class KeptDescriptor:
    def __init__(self, opened: int) -> None:
        """Take that one over."""
        self._number, self._status = opened, os.fstat(opened)
        with contextlib.suppress(OSError):  # The process may have none to spare.
            self._number = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
            os.close(opened)

    @property
    def is_open(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self._number), self._status)
        return False

    def fileno(self) -> int:
        if not self.is_open:
            raise OSError(errno.EBADF, "the program has closed a descriptor of jaxcache's")
        return self._number

    def close(self) -> None:
        if self.is_open:
            number, self._number = self._number, -1
            os.close(number)
