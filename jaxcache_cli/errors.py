"""The errors that jaxcache raises on purpose."""

from __future__ import annotations

import errno
import sys


class JaxCacheError(Exception):
    """Something could not be done. The message gives the cause and, where there is one, the remedy."""


class CannotRunError(JaxCacheError):
    """The command that `run` was given cannot be started. `status` is what a shell would exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class FormatError(JaxCacheError):
    """Bytes are not what their format says they should be."""


class TruncatedError(FormatError):
    """Bytes end before their format says they should."""


class OversizeError(FormatError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is larger than any that jaxcache writes")


class UnsupportedError(JaxCacheError):
    """Bytes may well be intact, but cannot be read here. Never a reason to delete them."""


class NewerFormatError(UnsupportedError):
    def __init__(self, what: str, found: object, known: int) -> None:
        super().__init__(
            f"{what} has format version {found}, and this jaxcache reads up to {known}. "
            "It was left untouched. Upgrade jaxcache-cli to use it."
        )


class MissingError(JaxCacheError):
    """A file or an object is not there, or no longer."""


class RemoteError(JaxCacheError):
    """An object store failed or refused."""


class RefusedError(RemoteError):
    """An object store does not allow this to these credentials."""


class BlockedError(JaxCacheError):
    """One entry cannot be uploaded, since something that has to stay is in its place."""


_REMEDIES = {
    errno.ENOSPC: "Free some space, for example with `jaxcache prune --max-size 50%`.",
    errno.EDQUOT: "Free some of your quota, for example with `jaxcache prune --max-size 50%`.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its owner and permissions.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "A file is in the place of a directory: choose another path.",
    errno.EEXIST: "A file is in the place of a directory: choose another path.",
    errno.EISDIR: "Name a file, not a directory.",
}


def from_os_error(error: OSError, action: str) -> JaxCacheError:
    """Word an OS error for a person. `action` completes "cannot ..."."""
    remedy = _REMEDIES.get(error.errno or 0, "")
    return JaxCacheError(f"cannot {action}: {error.strerror or error}. {remedy}".rstrip())


def require_posix() -> None:
    """Refuse Windows. Call this before importing any other module of ours."""
    if sys.platform.startswith("win"):
        raise JaxCacheError("Windows is not supported. Use jaxcache on Linux, which includes WSL.")
