"""Makes the commands that a message advises work as they are typed."""

from __future__ import annotations

import os
import re
import shlex
import sys

_ON_A_CACHE = re.compile(
    r"`jaxcache (?:ls|stats|prune|clean|pin|unpin|verify|relocate|push|pull|diff|doctor|warm|run|why(?= --list))\b"
    r"(?![^`]*--dir)[^`]*?(?= -- |`)"
)


def for_cache(text: str, place: str | None) -> str:
    """The text with `--dir` in each command that acts on a cache. None is the cache that they find by themselves."""
    return _ON_A_CACHE.sub(lambda command: f"{command[0]} --dir {shlex.quote(place)}", text) if place else text


def to_install(packages: str) -> str:
    """The command that adds packages to this interpreter, whose `pip` may not be the one on PATH, or exist."""
    if os.path.exists(f"{sys.prefix}/pipx_metadata.json"):
        return f"`pipx inject {os.path.basename(sys.prefix)} {packages}`"
    import importlib.util

    python = shlex.quote(sys.executable)
    has_pip = importlib.util.find_spec("pip")
    return f"`{python} -m pip install {packages}`" if has_pip else f"`uv pip install --python {python} {packages}`"
