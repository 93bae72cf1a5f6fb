"""What a source of executables must offer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from ..request import Candidate, Request


class Source(Protocol):
    name: str
    """For JAXCACHE_DEBUG."""
    is_at_hand: bool
    """It neither waits nor downloads, so `lookup()` and `warm --check` may ask it too."""

    def find(self, request: Request) -> Iterator[Candidate]:
        """Each is checked before the next is asked for, and the request then says what was wrong with it."""
