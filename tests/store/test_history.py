"""The history stays bounded."""

import hashlib
import os

from jaxcache_cli.keys.record import Components, Record
from jaxcache_cli.store import history
from jaxcache_cli.store.backends.folder import FolderStore

from ..support import make_key


def note(key, size=10):
    seen = {"time": 0, "first": 0, "run": None, "process": None, "rank": 0}
    header = {"key": key, "jaxlib": "", "build": None, "platform": "", "seconds": 0, "signature": "", "function": None}
    header["seen"] = seen
    return Record.create(header, Components(hashlib.sha256(), {}), {}, os.urandom(size).hex(), b"")


def test_a_function_keeps_the_notes_that_were_asked_for_last_even_if_its_writer_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_NOTES_PER_FUNCTION", 4)
    kept, keys = history.History(FolderStore(str(tmp_path))), [make_key("jit_f", number) for number in range(6)]
    for number, key in enumerate(keys):
        kept.add(note(key))
        os.utime(next(tmp_path.rglob(key[-64:])), (number, number))
        kept.touch(keys[0])
    assert [key for key in keys if kept.note(key)] == [keys[0], *keys[3:]]


def test_history_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 200_000)
    monkeypatch.setattr(history, "MAX_REMOVED_BYTES", 1000)
    for number in range(100):
        kept = history.History(FolderStore(str(tmp_path)))
        kept.add(note(key := make_key(f"jit_f{number}", 0), 10_000))
        kept.note_removed([key], "prune")
        kept.trim()
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 202_000
    assert kept.note(key) and kept.removal(key, float("inf")).cause == "prune"
