"""The cache that JAX is given when its own directory is a URL."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...keys.names import entry_name
from ...settings import Location
from ..jax import slot, state
from ..request import Request, Served
from .base import Serving

if TYPE_CHECKING:
    from ..session import Session


class UrlServing(Serving):
    """JAX's own cache at a URL, which it reaches through etils. We add the checks and the journal."""

    def __init__(self, session: Session, location: Location, stock: Any, *, read_only: bool) -> None:
        super().__init__(session, location, read_only=read_only)
        self._stock = stock

    def _file(self, key: str) -> Any:
        return slot.path_of(self._stock) / entry_name(key, state.versions().jax)

    def has(self, key: str) -> bool:
        return bool(self._file(key).exists())

    def read(self, request: Request | None, key: str) -> Served | None:
        data = self._stock.get(key)
        return None if data is None else self.decode(request, Served(key, data, b"", None))

    def serve(self, request: Request, *, may_wait: bool) -> Served | None:
        request.earlier = self.recall(request.key)
        return self.read(request, request.key)

    def store(self, request: Request | None, key: str, value: bytes) -> tuple[str, str]:
        if key in self.damaged:
            self._file(key).unlink()
            self.damaged.discard(key)
        self._stock.put(key, value)
        return "stored", ""

    def finish_hit(self, request: Request) -> None:
        super().finish_hit(request)
        if not self.history.touch(request.key):
            self.remember(request, "stored")
