"""The entry point, which turns errors into a message and an exit status."""

import gc
import os
import sys

from ..errors import CannotRunError, JaxCacheError, from_os_error, require_posix
from . import output


def _dispatch(arguments: list[str]) -> None:
    require_posix()
    from ..ops.run.caller import restore_environment

    restore_environment()
    if arguments[:1] == ["run"] and "_JAXCACHE_COMPLETE" not in os.environ:
        from .run_launch import carry_out
        from .run_request import parse_plain

        if request := parse_plain(arguments[1:]):
            sys.exit(carry_out(request))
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
        elif isinstance(error, MemoryError):
            error = JaxCacheError("there is too little memory for this. Free some, or raise the limit.")
        elif not isinstance(error, JaxCacheError):
            error = JaxCacheError(f"{type(error).__name__}: {error}. This is a bug in jaxcache; --debug shows where.")
        output.note(f"jaxcache: error: {error}")
        sys.exit(error.status if isinstance(error, CannotRunError) else 2)
    finally:
        gc.freeze()  # Spares the collection of every object that Python does at exit.
