"""What JAX would find for a lowered program, without compiling it."""

from __future__ import annotations

import os
import time
from typing import Any

from .. import settings
from ..encoding import Json
from ..errors import JaxCacheError
from ..formats import entry
from ..store.history import History
from ..store.local import LocalEntryStore
from .capture.record import make_record
from .jax import slot, state
from .jax.call import Call
from .jax.compiling import compile_afresh
from .jax.patches import patches
from .jax.state import DIRECTORY, setting
from .request import Request
from .session import Session


def preview(lowered: object, session: Session | None) -> Json:
    """Plain data, shaped like a journal's miss: the caller may belong to another copy of this package."""
    found: Json = patches.preview(compile_afresh(lowered), lambda call, key: _look(call, key, session))
    return found


def _look(call: Call, key: str, session: Session | None) -> Json:
    now = time.time()
    seen = {"time": now, "first": now, "run": None, "process": session and session.run.journal.id, "rank": 0}
    found: dict[str, Any] = {"key": key, "time": now, "directory": None, "exact": False, "cached": False}
    found |= {"obstacle": None, "earlier": None, "not_stored": None}
    record = make_record(call, key, seen)
    found["record"] = record.without("module").encode()
    if not (spelled := setting(DIRECTORY)):
        return found
    if session is None:
        return found | _look_as_stock(settings.locate(spelled), key)
    serving = session.serving_for(os.fspath(spelled))
    request = Request(call, serving, key)
    request.record = record
    exact = serving.read(request, key) is not None
    cached = exact or any(serving.read(request, other) for other in serving.others(request))
    found |= {"directory": serving.location.place, "exact": exact, "cached": cached, "obstacle": request.obstacle}
    return found | {"earlier": serving.recall(key), "not_stored": request.never_stored()}


def _look_as_stock(location: settings.Location, key: str) -> Json:
    """Without the hooks, JAX serves only the exact key, in its own codec."""
    cache = LocalEntryStore(location.place)
    data = slot.open_stock_cache(location.spelled).get(key) if location.is_url else cache.load(key)
    obstacle = None
    if data is not None:
        try:
            if entry.codec_of(data) not in (None, state.stock_codec()):
                raise entry.NoDecoderError
            entry.decompress(data)
        except JaxCacheError as error:
            obstacle = {
                "kind": "no-decoder" if isinstance(error, entry.NoDecoderError) else "corrupt",
                "detail": str(error),
            }
    header = History(cache.folder).header(key)
    cached = data is not None and obstacle is None
    return {
        "directory": location.place,
        "exact": cached,
        "cached": cached,
        "obstacle": obstacle,
        "earlier": header and header["seen"],
    }
