"""What the browser says of entries, in the words of `explain`, `inspect`, `diff` and `ls`. It reads the disk."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...errors import JaxCacheError
from ...formats.executable import Executable
from ...ops.catalog import Catalog
from ...ops.diff import diff
from ...ops.explain import KeyInfo, explain_key
from ...ops.inspect import open_entry, read_facts
from ...ops.ls import Ordering
from ...ops.ls_functions import list_long, shorten_signatures
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.parallel import Progress
from .. import output
from ..explain import show_comparison, show_explanation
from ..inspect import show_executable

_DESCRIBED_ENTRIES = 500


@contextlib.contextmanager
def _saying_errors() -> Iterator[None]:
    try:
        yield
    except (JaxCacheError, OSError) as error:
        output.line(str(error))


def describe_entry(cache: EntryStore, entry: Entry, columns: int) -> str:
    with output.captured(columns) as text:
        with _saying_errors():
            show_explanation(explain_key(KeyInfo(cache, entry.key)))
        output.line()
        with _saying_errors():
            if isinstance(facts := read_facts(artifact := open_entry(cache, entry)), Executable):
                show_executable(artifact, facts, everything=False)
    return text.getvalue()


def describe_pair(cache: EntryStore, entries: Sequence[Entry], columns: int) -> str:
    with output.captured(columns) as text, _saying_errors():
        show_comparison(diff(*(KeyInfo(cache, entry.key) for entry in entries)))
    return text.getvalue()


def signatures_of(cache: EntryStore, entries: Sequence[Entry], progress: Progress) -> dict[str, str]:
    """By key, what tells apart the most recently used of a function's entries."""
    rows = list_long(Catalog(cache), entries, Ordering(limit=_DESCRIBED_ENTRIES), progress)
    known = {entry.key: said.signature for entry, said in rows if said.signature}
    shortened = shorten_signatures(known.values())
    return {key: shortened[signature] for key, signature in known.items()}
