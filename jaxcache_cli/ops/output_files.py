"""Writes the files that a user names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from ..errors import JaxCacheError, from_os_error


def check_writable(path: str, what: str) -> None:
    """Refuse a path that can name no file. Call this before the work whose result it is."""
    if not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise JaxCacheError(f"cannot write {what} to {path or repr(path)}. Name a file in a directory that exists.")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file whole, or leave the old one as it was."""
    is_special = os.path.exists(path) and not os.path.isfile(path)
    final = path if is_special else os.path.realpath(path)
    temporary = final if is_special else os.path.join(os.path.dirname(final), f".jaxcache-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "wb") as file:
            yield file
        if not is_special:
            os.replace(temporary, final)
    except OSError as error:
        is_ours = error.filename in (None, temporary)
        raise from_os_error(error, f"write {path}" if is_ours else f"read {error.filename}") from None
    finally:
        if not is_special:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
