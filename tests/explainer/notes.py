"""Notes that real runs left, by scenario and run. `recording` makes them."""

import os

from jaxcache_cli.explainer.evidence import Evidence
from jaxcache_cli.keys.names import hash_of
from jaxcache_cli.keys.record import Record
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.history import History

from ..support import DATA

NOTES = DATA / "notes"


def notes_of(run, function="*"):
    """`run` is like "sweep/first". They come in the order in which they were compiled."""
    return [Record.decode(path.read_bytes()) for path in sorted((NOTES / run).glob(f"??-{function}"))]


def note_of(run, function="f"):
    [note] = notes_of(run, function)
    return note


def miss_of(note, **fields):
    time = note.header["seen"]["first"]
    return {"event": "miss", "key": note.key, "time": time, "seconds": 0, "stored": True, "not_stored": None} | fields


def evidence_of(cache, notes, own=()):
    """A history that holds these notes. `own` are those that the run in question compiled."""
    history = History(FolderStore(str(cache)))
    for note in (*notes, *own):
        history.add(note)
        [path] = cache.glob(f".jaxcache/history/functions/*/{hash_of(note.key)}")
        os.utime(path, (note.header["seen"]["time"],) * 2)
    return Evidence(str(cache), requests=[miss_of(note) for note in own])
