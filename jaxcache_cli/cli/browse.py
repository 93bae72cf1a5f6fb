"""`browse`, which shows the cache in a full-screen browser."""

import os
import sys

import typer

from ..errors import JaxCacheError
from . import options

_SWITCH_SECONDS = 0.0005


def browse(context: typer.Context) -> None:
    """Browse the cache on the whole screen, and pin or remove entries."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise JaxCacheError("browse needs a terminal. `jaxcache ls --by project` and `ls --long` print what it shows.")
    cache = options.cache_of(context)
    from .browser.app import Browser

    # A key takes the GIL dozens of times, and would wait 5 ms for each while a thread reads a large cache.
    sys.setswitchinterval(_SWITCH_SECONDS)
    app = Browser(cache)
    app.run()
    raise typer.Exit(2 if app.return_code else 0)
