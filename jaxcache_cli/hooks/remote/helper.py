"""The process that talks to the remote for a program. `connection.py` is the other end."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from ...channel import Channel, ChannelClosedError, ParentChannel
from ...debug import log_swallowed, swallowing
from ...errors import JaxCacheError, MissingError, RefusedError, from_os_error
from ...keys.names import ENTRY_SUFFIX
from ...store.local import LocalEntryStore
from ...store.remote import Remote, RemoteListing, alias_id
from ...store.sidecars import KINDS
from .messages import (
    BUDGET_SECONDS,
    Fetch,
    Fetched,
    Flushed,
    GetSidecars,
    HelperSetup,
    Listed,
    Noted,
    NoteUses,
    PutSidecar,
    Question,
)

_LISTING_TIMEOUT_SECONDS = 1.0
_UPLOAD_THREADS = 8
_SIDECAR_KINDS = {kind.kind: kind for kind in KINDS}


def _describe(error: BaseException) -> str:
    log_swallowed(error)
    if isinstance(error, OSError):
        return str(from_os_error(error, "use it"))
    return str(error) if isinstance(error, JaxCacheError) else type(error).__name__


class _Helper:
    def __init__(self, setup: HelperSetup, channel: Channel) -> None:
        self._remote, self._local = Remote(setup["remote"], may_be_killed=True), LocalEntryStore(setup["local"])
        self._channel, self._starting = channel, ThreadPoolExecutor(3)
        self._checked = self._starting.submit(self._remote.check, may_list=setup["lists"])
        self._listings = self._start_listing() if setup["lists"] else []
        self._listing_timeout = _LISTING_TIMEOUT_SECONDS
        self._uploader = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._uploads: list[Future[None]] = []
        self._sidecar_uploader = ThreadPoolExecutor(1)
        self._sidecar_uploads: list[Future[None]] = []

    def _start_listing(self) -> list[Future[None]]:
        return [self._starting.submit(self._remote.list_keys), self._starting.submit(self._remote.list_aliases)]

    def _listing(self) -> RemoteListing:
        self._checked.result()
        self._listings = self._listings or self._start_listing()
        for listing in self._listings:
            listing.result()
        return self._remote.listed

    def _find(self, question: Fetch) -> list[str]:
        self._checked.result()
        if not self._listings:
            keys = question["keys"]
            return keys if question["are_listed"] else self._remote.ask_for_equivalents(None, keys[:2])
        is_listed = not wait(self._listings, self._listing_timeout).not_done
        self._listing_timeout = 0
        if not is_listed:
            return self._remote.ask_for_equivalents(question["portable"], question["keys"][:2])
        return self._listing().equivalents(question["portable"], question["keys"])

    def fetch(self, question: Fetch) -> None:
        untried = [key for key in self._find(question) if key not in question["tried"]]
        with ThreadPoolExecutor(1) as pool:
            self._send_entry(*self._begin_fetch(pool, untried[:1]))

    def fetch_each(self, wanted: list[tuple[str, str]]) -> None:
        def keys(likely: str, portable: str) -> Iterator[str]:
            yield likely
            yield from self._remote.ask_for_equivalents(portable, [])[:1]

        self._checked.result()
        with ThreadPoolExecutor(2 * len(wanted)) as pool:
            for fetched, chunks in pool.map(lambda each: self._begin_fetch(pool, keys(*each)), wanted):
                self._send_entry(fetched, chunks)

    def _begin_fetch(self, pool: ThreadPoolExecutor, keys: Iterable[str]) -> tuple[Fetched, Iterable[bytes]]:
        """Begin to download the first of these entries that is there, while `pool` reads its record."""
        entries = self._remote.entries
        for key in keys:
            header = pool.submit(entries.record_header, key)
            with contextlib.suppress(MissingError):
                rest = entries.store.stream(key + ENTRY_SUFFIX)
                first = list(itertools.islice(rest, 2))
                # Only an entry that takes several chunks costs a second request, for its size.
                if len(first) < 2:
                    return Fetched(key=key, header=header.result(), size=sum(map(len, first))), first
                if item := entries.store.stat(key + ENTRY_SUFFIX):
                    return Fetched(key=key, header=header.result(), size=item.size), itertools.chain(first, rest)
        return Fetched(key=None, header=None, size=0), ()

    def _send_entry(self, fetched: Fetched, chunks: Iterable[bytes]) -> None:
        self._channel.send(fetched)
        left = fetched["size"]
        try:
            for chunk in chunks:
                self._channel.write(chunk)
                left -= len(chunk)
        except Exception as error:
            log_swallowed(error)
            left = -1
        if left:
            os._exit(1)  # No message fits in the middle of an entry. The program sees the pipe close.

    def get_sidecars(self, question: GetSidecars) -> None:
        self._checked.result()
        theirs = _SIDECAR_KINDS[question["of_kind"]](self._remote.entries.store)
        names = theirs.to_fetch(question["prefix"], question["home"])
        files = theirs.read_each([name for name in names if str(name) not in question["known"]])
        self._channel.send({"files": theirs.encode_each(files)})

    def _put_sidecar(self, question: PutSidecar) -> None:
        self._checked.result()
        kind = _SIDECAR_KINDS[question["of_kind"]]
        ours, theirs = kind(self._local.store), kind(self._remote.entries.store)
        theirs.remove(kind.parse_names(question["dropped"]))
        if (name := kind.parse_name(question["name"] or "")) and (value := ours.read(name)):
            self._remote.mark_format()
            theirs.upload(name, value)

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
        find = self._listing().equivalents if question["lists"] else self._remote.ask_for_equivalents
        for key in question["keys"]:
            record = self._local.usable_record(key) if question["lists"] else None
            for theirs in find(alias_id(record) if record else None, [key]):
                with swallowing(OSError):
                    self._remote.entries.note_shared_use(theirs, is_read_only=question["read_only"])

    def flush(self, timeout: float) -> Flushed:
        done = wait([*self._uploads, *self._sidecar_uploads], timeout).done.difference(self._sidecar_uploads)
        errors = list(filter(None, (upload.exception() for upload in done)))
        return {"done": len(done) - len(errors), "problem": _describe(errors[0]) if errors else None}

    def handle(self, question: Question) -> None:
        if question["kind"] == "fetch":
            self.fetch(question)
        elif question["kind"] == "fetch-each":
            self.fetch_each(question["wanted"])
        elif question["kind"] == "get-sidecars":
            self.get_sidecars(question)
        elif question["kind"] == "put-sidecar":
            self._sidecar_uploads.append(self._sidecar_uploader.submit(self._put_sidecar, question))
        elif question["kind"] == "list":
            listing = self._listing()
            self._channel.send(Listed(keys=list(listing.keys), aliases=listing.aliases))
        elif question["kind"] == "note-uses":
            self.note_uses(question)
            self._channel.send(Noted(noted=len(question["keys"])))
        elif question["kind"] == "upload":
            upload = self._uploader.submit(self._upload, question["key"], question["place"], question["damaged"])
            self._uploads.append(upload)
        else:
            self._channel.send(self.flush(question["timeout"]))


def main() -> None:
    channel = ParentChannel()
    # A program that is killed, or leaves by `os._exit`, asks for no flush. Its uploads get the same time.
    channel.detach(linger=BUDGET_SECONDS)
    setup = channel.receive(HelperSetup)
    sys.path[:] = setup["path"]
    try:
        helper = _Helper(setup, channel)
        questions: Any = Question
        with contextlib.suppress(ChannelClosedError):
            for question in channel.messages(questions):
                helper.handle(question)
        helper.flush(BUDGET_SECONDS)
    except Exception as error:
        channel.fail(_describe(error))
    os._exit(0)
