"""Takes out of our environment what only starting us put there, so that programs get the caller's."""

from __future__ import annotations

import contextlib
import os
import sys

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def restore_environment() -> None:
    _undo_locale_coercion()
    _put_runners_python_last()


def _undo_locale_coercion() -> None:
    """In the C locale, Python sets LC_CTYPE as it starts. Only Linux shows what was there."""
    if os.environ.get("LC_CTYPE") in _COERCED_LOCALES:
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = [item.partition(b"=")[2] for item in file.read().split(b"\0") if item.startswith(b"LC_CTYPE=")]
            del os.environ["LC_CTYPE"]
            os.environ.update({"LC_CTYPE": os.fsdecode(given[0])} if given else {})


def _is_runners(prefix: str) -> bool:
    """Whether uv made this environment for us alone: in its cache, or as a tool that `uvx` then prefers to that."""
    is_cached = os.path.basename(os.path.dirname(os.path.realpath(prefix))).startswith("archive-v")
    return is_cached or os.path.exists(os.path.join(prefix, "uv-receipt.toml"))


def _put_runners_python_last() -> None:
    """`uvx` puts our environment first on PATH, and that has a JAX too. It stays on PATH for `jaxcache` itself."""
    first, _, rest = os.environ.get("PATH", "").partition(os.pathsep)
    if rest and _is_runners(sys.prefix) and os.path.realpath(first) == os.path.realpath(f"{sys.prefix}/bin"):
        import shutil

        from ...workers.interpreter import has_jax

        later = shutil.which("python", path=rest) or shutil.which("python3", path=rest)
        if later and has_jax(os.path.abspath(later)):
            os.environ["PATH"] = os.pathsep.join([rest, first])
