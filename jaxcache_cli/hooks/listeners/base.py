"""What a listener may hear. An error in one costs a warning, and the others still hear."""

from __future__ import annotations

from ..request import Request


class Listener:
    def began(self, request: Request) -> None:
        """It has a key, and nothing has been looked up."""

    def hit(self, request: Request) -> None:
        pass

    def missed(self, request: Request) -> None:
        pass
