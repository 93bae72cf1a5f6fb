"""The entry point: it restores the caller's environment, runs a command, and turns errors into a message."""

import contextlib
import gc
import os
import sys

from ..errors import CannotRunError, JaxCacheError, from_os_error, require_posix
from . import output

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def _dispatch(arguments: list[str]) -> None:
    require_posix()
    # What only starting us put in the environment must not reach the programs that we start.
    _undo_locale_coercion()
    _put_runners_python_last()
    if arguments[:1] == ["run"] and "_JAXCACHE_COMPLETE" not in os.environ:
        from .run import parse_plain, run

        if options := parse_plain(arguments[1:]):
            sys.exit(run(options))
    from .app import run_app

    run_app(arguments)


def main() -> None:
    arguments = sys.argv[1:]
    output.prepare()
    # A listing makes 100,000 objects with no cycles, and collecting every 700 would take a third of its time.
    gc.set_threshold(100_000)
    try:
        _dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if "--debug" in (arguments[: arguments.index("--")] if "--" in arguments else arguments):
            import traceback

            traceback.print_exc()
        if isinstance(error, OSError):
            error = from_os_error(error, f"use {error.filename}" if error.filename else "write")
        elif isinstance(error, ModuleNotFoundError) and error.name == "typer":
            error = JaxCacheError("this Python has only jaxcache's library. Run the `jaxcache` command instead.")
        elif isinstance(error, MemoryError):
            error = JaxCacheError("there is too little memory for this. Free some, or raise the limit.")
        elif not isinstance(error, JaxCacheError):
            error = JaxCacheError(f"{type(error).__name__}: {error}. This is a bug in jaxcache; --debug shows where.")
        output.note(f"jaxcache: error: {error}")
        sys.exit(error.status if isinstance(error, CannotRunError) else 2)
    finally:
        gc.freeze()  # Spares the collection of every object that Python does at exit.


def _undo_locale_coercion() -> None:
    """Put back LC_CTYPE, which Python sets as it starts in the C locale. Only Linux shows what was there."""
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
    """Move our environment, which has a JAX too, from where `uvx` put it to the end of PATH, for `jaxcache` itself."""
    first, _, rest = os.environ.get("PATH", "").partition(os.pathsep)
    if rest and _is_runners(sys.prefix) and os.path.realpath(first) == os.path.realpath(f"{sys.prefix}/bin"):
        import shutil

        from ..workers.interpreter import has_jax

        later = shutil.which("python", path=rest) or shutil.which("python3", path=rest)
        if later and has_jax(os.path.abspath(later)):
            os.environ["PATH"] = os.pathsep.join([rest, first])
