"""What JAX would find for a lowered program, without compiling it."""

from __future__ import annotations

import os
from typing import TypedDict

from .. import settings
from ..clock import time
from ..errors import JaxCacheError
from ..formats import entry
from ..keys.fields import NeverStored, Provenance
from ..keys.record import Record
from ..runs.events import Obstacle
from ..store.history import History
from ..store.local import LocalEntryStore
from .capture.record import begin_record
from .jax import state, versions
from .jax.call import Call
from .jax.executables import compile_afresh
from .jax.patches import patches
from .jax.state import DIRECTORY, setting
from .request_flow import Pipeline, RequestFlow
from .session import Session
from .store_policy import never_stored


class Preview(TypedDict):
    """A program's key and record, and what the cache has for it. It is plain data, so any copy of jaxcache reads it."""

    key: str
    time: float
    record: bytes
    directory: str | None
    exact: bool
    cached: bool
    obstacle: Obstacle | None
    earlier: Provenance | None
    not_stored: NeverStored | None


def preview(lowered: object, session: Session | None) -> Preview:
    found: Preview = patches.preview(compile_afresh(lowered), lambda call, key: _look(call, key, session))
    return found


def _look(call: Call, key: str, session: Session | None) -> Preview:
    now, process = time.time(), session.run.journal.id if session else None
    record = begin_record(call, key, Provenance(time=now, first=now, run=None, process=process, rank=0))()
    found = Preview(
        key=key,
        time=now,
        record=record.without("module").encode(),
        directory=None,
        exact=False,
        cached=False,
        obstacle=None,
        earlier=None,
        not_stored=None,
    )
    if (spelled := setting(DIRECTORY)) and session:
        _look_as_hooked(found, session.pipeline_for(os.fspath(spelled)), call, record)
    elif spelled:
        _look_as_stock(found, settings.locate(spelled))
    return found


def _look_as_hooked(found: Preview, pipeline: Pipeline, call: Call, record: Record) -> None:
    cache, request = pipeline.cache, RequestFlow(call, pipeline).preview(record.key, record)
    found["directory"], found["obstacle"] = cache.location.place, request.obstacle
    found["cached"] = request.served is not None
    found["exact"] = request.served is not None and request.served.entry.key == request.key
    found["earlier"], found["not_stored"] = cache.recall(request.key), never_stored(cache, request)


def _look_as_stock(found: Preview, location: settings.Location) -> None:
    """Fill in what JAX would find without the hooks: only the exact key, in its own codec."""
    cache, key = LocalEntryStore(location.place), found["key"]
    data = state.open_stock_cache(location.spelled).get(key) if location.is_url else cache.load(key)
    header = History(cache.folder).header(key)
    found["directory"], found["earlier"] = location.place, header["seen"] if header else None
    found["obstacle"] = None if data is None else _obstacle_to_stock(data)
    found["cached"] = found["exact"] = data is not None and found["obstacle"] is None


def _obstacle_to_stock(data: bytes) -> Obstacle | None:
    if entry.codec_of(data) not in (None, versions.stock_codec()):
        return {"kind": "no-decoder"}
    try:
        entry.decompress(data)
    except JaxCacheError as error:
        return {"kind": "corrupt", "detail": str(error)}
    return None
