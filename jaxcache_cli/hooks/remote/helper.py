"""The process that talks to the remote for a program. `remote_tier` is the other end."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import select
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import BinaryIO

from ...encoding import Json, to_json
from ...errors import JaxCacheError, MissingError, from_os_error
from ...keys.names import ENTRY_SUFFIX
from ...settings import is_url
from ...store.entries import is_settled
from ...store.local import LocalEntryStore
from ...store.remote import Remote, alias_id
from .client import BUDGET_SECONDS

_LISTING_PATIENCE_SECONDS = 1.0
_UPLOAD_THREADS = 8


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError):
        return str(from_os_error(error, "use it"))
    return str(error) if isinstance(error, JaxCacheError) else type(error).__name__


class _Helper:
    def __init__(self, remote: str, local: str, output: BinaryIO) -> None:
        self._remote, self._local, self._output = Remote(remote), LocalEntryStore(local), output
        starting = ThreadPoolExecutor(3)
        self._checked = starting.submit(self._remote.check)
        self._listings = [starting.submit(self._remote.list_keys), starting.submit(self._remote.list_aliases)]
        self._patience = _LISTING_PATIENCE_SECONDS
        self._uploader = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._uploads: list[Future[None]] = []

    def reply(self, message: Json) -> None:
        self._output.write(to_json(message) + b"\n")
        self._output.flush()

    def _find(self, question: Json) -> list[str]:
        self._checked.result()
        is_listed = not wait(self._listings, self._patience).not_done
        self._patience = 0
        if not is_listed:
            return self._remote.ask_for_equivalents(question["portable"], question["keys"][:2])
        for listing in self._listings:
            listing.result()
        return self._remote.listed_equivalents(question["portable"], question["keys"])

    def fetch(self, question: Json) -> None:
        entries = self._remote.entries
        key = next((key for key in self._find(question) if key not in question["tried"]), None)
        if key is None:
            self.reply({"key": None})
            return
        with ThreadPoolExecutor(1) as beside:
            download = beside.submit(self._begin_download, key + ENTRY_SUFFIX)
            self.reply({"key": key, "header": entries.record_header(key)})
            size, chunks = download.result()
        self.reply({"size": size})
        try:
            for chunk in chunks:
                self._output.write(chunk)
                self._output.flush()
                size = (size or 0) - len(chunk)
        except Exception:
            size = -1
        if size:
            os._exit(1)  # No message fits in the middle of an entry. The program sees the pipe close.

    def _begin_download(self, name: str) -> tuple[int | None, Iterable[bytes]]:
        """Only an entry that takes several chunks costs a second request, for its size."""
        store = self._remote.entries.store
        with contextlib.suppress(MissingError):
            rest = store.stream(name)
            first = list(itertools.islice(rest, 2))
            if len(first) < 2:
                return sum(map(len, first)), first
            if item := store.stat(name):
                return item.size, itertools.chain(first, rest)
        return None, ()

    def _upload(self, key: str, place: str | None, damaged: list[str]) -> None:
        self._checked.result()
        local, theirs = LocalEntryStore(place) if place else self._local, self._remote.entries
        if (entry := local.find(key)) is None:
            return
        # One that is there and sound stays, though it was no use to this program: it may be another build's.
        may_be_there = key in self._remote.keys or not self._listings[0].done()
        if not may_be_there or (old := theirs.find(key)) is None or theirs.is_damaged(old):
            self._remote.upload(key, local.source(entry), local.usable_record(key))
        others = filter(None, (theirs.find(other) for other in damaged if other != key))
        # In a folder, stock JAX writes in place, so a new entry that is cut short may yet be finished.
        finished = (other for other in others if is_url(theirs.place) or is_settled(other.modified_ns))
        theirs.remove(list(filter(theirs.is_damaged, finished)), "corrupt")

    def note_uses(self, keys: list[str], is_read_only: bool) -> None:
        self._checked.result()
        for listing in self._listings:
            listing.result()
        folder = self._remote.entries
        assert isinstance(folder, LocalEntryStore)
        for key in keys:
            record = self._local.usable_record(key)
            for theirs in self._remote.listed_equivalents(alias_id(record) if record else None, [key]):
                with contextlib.suppress(OSError):
                    if is_read_only or not folder.is_writable():
                        folder.touch_by_reading(theirs)
                    else:
                        folder.note_use(theirs)

    def flush(self, patience: float) -> Json:
        done = wait(self._uploads, patience).done
        errors = list(filter(None, (upload.exception() for upload in done)))
        return {"done": len(done) - len(errors), "problem": _describe(errors[0]) if errors else None}

    def handle(self, message: Json) -> None:
        if "fetch" in message:
            self.fetch(message["fetch"])
        elif "used" in message:
            self.note_uses(message["used"], message["read_only"])
            self.reply({"noted": True})
        elif "upload" in message:
            upload = self._uploader.submit(self._upload, message["upload"], message["from"], message["damaged"])
            self._uploads.append(upload)
        else:
            self.reply(self.flush(message["flush"]))


def _exit_when_orphaned() -> None:
    """A program that is killed, or leaves by `os._exit`, asks for no flush. Its uploads get the same time."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    time.sleep(BUDGET_SECONDS)
    os._exit(0)


def main() -> None:
    if os.fork():
        os._exit(0)
    threading.Thread(target=_exit_when_orphaned, daemon=True).start()
    output, messages = sys.stdout.buffer, map(json.loads, sys.stdin.buffer)
    opening = next(messages)
    sys.path[:] = opening["path"]
    try:
        helper = _Helper(opening["remote"], opening["local"], output)
        for message in messages:
            helper.handle(message)
        helper.flush(BUDGET_SECONDS)
    except Exception as error:
        output.write(to_json({"error": _describe(error)}) + b"\n")
        output.flush()
        sys.stdin.buffer.read()  # So that the program reads the error, and not a broken pipe.
    os._exit(0)
