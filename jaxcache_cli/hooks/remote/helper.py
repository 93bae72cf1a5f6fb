"""The process that talks to the remote for a program. `connection` is the other end."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, BinaryIO

from ...clock import time
from ...debug import log_swallowed, swallowing
from ...encoding import to_json
from ...errors import JaxCacheError, MissingError, RefusedError, from_os_error
from ...keys.names import ENTRY_SUFFIX
from ...schema import from_json
from ...store.direct import shortcuts
from ...store.direct.shortcuts import MAX_FOR_A_CALL, Shortcuts
from ...store.load_lists import LoadLists, most_apt, parse_name
from ...store.local import LocalEntryStore
from ...store.remote import Catalogue, Remote, alias_id
from .messages import BUDGET_SECONDS, Answer, Failed, Fetch, Flushed, Found, Listed, Named, NoteUses, Opening, Question

_LISTING_PATIENCE_SECONDS = 1.0
_UPLOAD_THREADS = 8

_Download = tuple[int | None, Iterable[bytes]]
"""Its size, or None if it is not there, and its chunks."""


def _describe(error: BaseException) -> str:
    log_swallowed(error)
    if isinstance(error, OSError):
        return str(from_os_error(error, "use it"))
    return str(error) if isinstance(error, JaxCacheError) else type(error).__name__


class _Helper:
    def __init__(self, opening: Opening, output: BinaryIO) -> None:
        self._remote, self._local = Remote(opening["remote"], may_be_killed=True), LocalEntryStore(opening["local"])
        self._output, self._starting = output, ThreadPoolExecutor(3)
        self._checked = self._starting.submit(self._remote.check, may_list=opening["lists"])
        self._listings = self._start_listing() if opening["lists"] else []
        self._patience = _LISTING_PATIENCE_SECONDS
        self._uploader = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._uploads: list[Future[None]] = []
        self._list_uploader = ThreadPoolExecutor(1)
        self._list_uploads: list[Future[None]] = []

    def _start_listing(self) -> list[Future[None]]:
        return [self._starting.submit(self._remote.list_keys), self._starting.submit(self._remote.list_aliases)]

    def _catalogue(self) -> Catalogue:
        self._checked.result()
        self._listings = self._listings or self._start_listing()
        for listing in self._listings:
            listing.result()
        return self._remote.listed

    def reply(self, message: Answer) -> None:
        self._output.write(to_json(message) + b"\n")
        self._output.flush()

    def _find(self, question: Fetch) -> list[str]:
        self._checked.result()
        if not self._listings:
            keys = question["keys"]
            return keys if question["are_listed"] else self._remote.ask_for_equivalents(None, keys[:2])
        is_listed = not wait(self._listings, self._patience).not_done
        self._patience = 0
        if not is_listed:
            return self._remote.ask_for_equivalents(question["portable"], question["keys"][:2])
        return self._catalogue().equivalents(question["portable"], question["keys"])

    def fetch(self, question: Fetch) -> None:
        entries = self._remote.entries
        key = next((key for key in self._find(question) if key not in question["tried"]), None)
        if key is None:
            self.reply({"key": None, "header": None})
            return
        with ThreadPoolExecutor(1) as beside:
            download = beside.submit(self._begin_download, key + ENTRY_SUFFIX)
            self.reply({"key": key, "header": entries.record_header(key)})
            self._send_body(*download.result())

    def fetch_each(self, wanted: list[tuple[str, str]]) -> None:
        self._checked.result()
        with ThreadPoolExecutor(2 * len(wanted)) as pool:
            for found, download in pool.map(lambda each: self._begin_fetch(pool, *each), wanted):
                self.reply(found)
                if found["key"]:
                    self._send_body(*download)

    def _begin_fetch(self, pool: ThreadPoolExecutor, likely: str, portable: str) -> tuple[Found, _Download]:
        def keys() -> Iterator[str]:
            yield likely
            yield from self._remote.ask_for_equivalents(portable, [])[:1]

        for key in keys():
            header = pool.submit(self._remote.entries.record_header, key)
            if (download := self._begin_download(key + ENTRY_SUFFIX))[0] is not None:
                return Found(key=key, header=header.result()), download
        return Found(key=None, header=None), (None, ())

    def get_list(self, program: str, home: str) -> None:
        self._checked.result()
        lists = LoadLists(self._remote.entries.store)
        found = lists.read(name) if (name := most_apt(lists.names(program), home)) else None
        data = found.encode() if found else b""
        self._send_body(len(data) or None, [data])

    def _put_list(self, text: str) -> None:
        self._checked.result()
        if (name := parse_name(text)) and (found := LoadLists(self._local.store).read(name)):
            self._remote.add_load_list(name, found)

    def get_shortcuts(self, prefix: str, known: list[str]) -> None:
        self._checked.result()
        theirs = Shortcuts(self._remote.entries.store)
        found = theirs.read_each([name for name in theirs.names(prefix)[:MAX_FOR_A_CALL] if str(name) not in known])
        self.reply(Named(names=list(map(str, found))))
        for data in found.values():
            self._send_body(len(data), [data])

    def _put_shortcut(self, text: str | None, dropped: list[str]) -> None:
        self._checked.result()
        theirs = Shortcuts(self._remote.entries.store)
        theirs.remove(filter(None, map(shortcuts.parse_name, dropped)))
        if (name := shortcuts.parse_name(text or "")) and (data := Shortcuts(self._local.store).read(name)):
            self._remote.add_shortcut(name, data)
            theirs.remove(theirs.names(f"{name.function}.{name.call}")[MAX_FOR_A_CALL - 1 :])

    def _send_body(self, size: int | None, chunks: Iterable[bytes]) -> None:
        self.reply({"size": size})
        try:
            for chunk in chunks:
                self._output.write(chunk)
                self._output.flush()
                size = (size or 0) - len(chunk)
        except Exception as error:
            log_swallowed(error)
            size = -1
        if size:
            os._exit(1)  # No message fits in the middle of an entry. The program sees the pipe close.

    def _begin_download(self, name: str) -> _Download:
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
        is_listing = not all(listing.done() for listing in self._listings)
        # One that is there and sound stays, though it was no use to this program: it may be another build's.
        may_be_there = key in damaged or key in self._remote.listed.keys or is_listing
        old = theirs.find(key) if may_be_there else None
        if old is None or theirs.is_damaged(old):
            self._remote.upload(key, local.reader(entry), local.usable_record(key), over_damage=old is not None)
        others = filter(None, (theirs.find(other) for other in damaged if other != key))
        finished = filter(theirs.is_finished, others)
        with swallowing(RefusedError):
            theirs.remove(list(filter(theirs.is_damaged, finished)), "corrupt")

    def note_uses(self, question: NoteUses) -> None:
        self._checked.result()
        find = self._catalogue().equivalents if question["lists"] else self._remote.ask_for_equivalents
        for key in question["keys"]:
            record = self._local.usable_record(key) if question["lists"] else None
            for theirs in find(alias_id(record) if record else None, [key]):
                with swallowing(OSError):
                    self._remote.entries.note_shared_use(theirs, is_read_only=question["read_only"])

    def flush(self, patience: float) -> Flushed:
        done = wait([*self._uploads, *self._list_uploads], patience).done.difference(self._list_uploads)
        errors = list(filter(None, (upload.exception() for upload in done)))
        return {"done": len(done) - len(errors), "problem": _describe(errors[0]) if errors else None}

    def handle(self, question: Question) -> None:
        if question["kind"] == "fetch":
            self.fetch(question)
        elif question["kind"] == "fetch-each":
            self.fetch_each(question["wanted"])
        elif question["kind"] == "get-list":
            self.get_list(question["program"], question["home"])
        elif question["kind"] == "put-list":
            self._list_uploads.append(self._list_uploader.submit(self._put_list, question["name"]))
        elif question["kind"] == "get-shortcuts":
            self.get_shortcuts(question["prefix"], question["known"])
        elif question["kind"] == "put-shortcut":
            putting = self._list_uploader.submit(self._put_shortcut, question["name"], question["dropped"])
            self._list_uploads.append(putting)
        elif question["kind"] == "list":
            catalogue = self._catalogue()
            self.reply(Listed(keys=list(catalogue.keys), aliases=catalogue.aliases))
        elif question["kind"] == "note-uses":
            self.note_uses(question)
            self.reply({"noted": len(question["keys"])})
        elif question["kind"] == "upload":
            upload = self._uploader.submit(self._upload, question["key"], question["place"], question["damaged"])
            self._uploads.append(upload)
        else:
            self.reply(self.flush(question["patience"]))


def _checked(line: bytes, kind: Any) -> Any:
    if (message := from_json(line, kind)) is None:
        raise JaxCacheError("its helper process got half a message")
    return message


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
    output, lines = sys.stdout.buffer, sys.stdin.buffer
    opening: Opening = _checked(lines.readline(), Opening)
    sys.path[:] = opening["path"]
    try:
        helper = _Helper(opening, output)
        for line in lines:
            helper.handle(_checked(line, Question))
        helper.flush(BUDGET_SECONDS)
    except Exception as error:
        output.write(to_json(Failed(error=_describe(error))) + b"\n")
        output.flush()
        sys.stdin.buffer.read()  # So that the program reads the error, and not a broken pipe.
    os._exit(0)
