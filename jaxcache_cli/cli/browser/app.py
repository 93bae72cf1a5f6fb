"""The browser's screen and keys. Whatever reads or writes the cache runs on a thread, and reports back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.containers import VerticalScroll
from textual.message import Message
from textual.timer import Timer
from textual.widgets import Static
from textual.worker import Worker

from ...errors import JaxCacheError
from ...ops.browse import EVERY_PROJECT, CacheTree, Node, PlannedRemoval, outline, plan_removal, whole_tree
from ...ops.catalog import Catalog
from ...ops.pin import set_pins
from ...ops.prune import PruneResult, execute, preview
from ...store.entries import EntryStore
from ...units import format_seconds, format_size
from ...words import clipped, count, listing, printable
from .pane import describe_entry, describe_pair, signatures_of
from .rows import KEPT, RECLAIMABLE, RowList, searched_text

T = TypeVar("T")

_OUTLINED_FROM_ENTRIES = 2000
_SETTLE_SECONDS = 0.08
_ORDERS: dict[str, Callable[[Node], Any]] = {
    "size": lambda node: -node.size,
    "reclaimable": lambda node: (-node.reclaimable_size, -node.size),
    "compile time": lambda node: -node.seconds,
    "last use": lambda node: -node.last_used_ns,
    "name": lambda node: node.name.lower(),
}
_HELP = f"""\
↑ ↓  j k     Move. PgUp, PgDn, g and G go further.
→  l  Enter  Open a project or a function
←  h         Go back
/            Filter as you type. Esc clears it.
s            Sort by {", ".join(_ORDERS)}
Tab          Go to the pane, to scroll it, and back
Space        Mark a row. With two entries, the pane compares them.
p            Pin or unpin the marked rows, or else this one
d            Remove the same, after a confirmation
r            Read the cache again
q            Quit

A size's bar has {KEPT} for what may hit, and {RECLAIMABLE} for what is reclaimable.
An entry that several projects use counts for each. It is removed
only under {EVERY_PROJECT}, or if it is marked in each of them."""


_EVERYTHING = 1_000_000_000
_STEPS = {
    "down": 1,
    "j": 1,
    "up": -1,
    "k": -1,
    "end": _EVERYTHING,
    "G": _EVERYTHING,
    "home": -_EVERYTHING,
    "g": -_EVERYTHING,
}
_PAGES = {"pagedown": 1, "ctrl+d": 1, "pageup": -1, "ctrl+u": -1}


class _Reported(Message):
    """What a thread has for the screen to do."""

    def __init__(self, act: Callable[[], object]) -> None:
        super().__init__()
        self.act = act


class Browser(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    # The terminal's own colours, which suit its background whether that is light or dark.
    CSS = """
    * { scrollbar-size-vertical: 1; scrollbar-background: ansi_default; scrollbar-color: ansi_blue; }
    Screen { layers: rows dialog; align: center middle; }
    Screen > Static { height: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    RowList { height: 1fr; overflow: hidden scroll; }
    VerticalScroll { height: 55%; border-top: solid ansi_default; }
    VerticalScroll.active { border-top: heavy ansi_blue; }
    #dialog {
        layer: dialog; width: 76; max-width: 100%; height: auto; padding: 1 2; border: round ansi_blue; text-wrap: wrap;
    }
    """

    def __init__(self, cache: EntryStore) -> None:
        super().__init__()
        self.theme = "ansi-dark"
        self._cache, self._tree = cache, CacheTree({}, {})
        self._way = [self._tree.root]
        """The nodes that are open, from the root down."""
        self._marked: dict[tuple[str, ...], Node] = {}
        self._order = next(iter(_ORDERS))
        self._is_writable = self._is_changing = self._is_leaving = False
        self._readings = 0
        self._describing: Timer | None = None
        self._in_pane: object = None
        self._pane_worker: Worker[None] | None = None
        self._filter, self._is_typing = "", False
        self._answer: Callable[[bool], object] | None = None
        """What the open dialog calls, with whether the key was y."""
        self._rows, self._dialog = RowList(self._marked), Static(id="dialog")
        self._place, self._titles, self._status, self._keys, self._pane_text = (Static() for _ in range(5))
        self._pane = VerticalScroll(self._pane_text, can_focus=False)
        self._commands: dict[str, Callable[[], object]] = {
            **dict.fromkeys(("right", "enter", "l"), self._open),
            **dict.fromkeys(("left", "backspace", "h"), self._go_back),
            **dict.fromkeys(("d", "delete"), self._remove),
            "tab": lambda: self._pane.toggle_class("active"),
            "question_mark": lambda: self._ask(_HELP, bool),
            "slash": lambda: self._set_filter(self._filter, is_typing=True),
            "escape": self._clear,
            "space": self._mark,
            "s": self._sort,
            "p": self._pin,
            "r": self._reload,
            "q": self.exit,
        }

    def compose(self) -> ComposeResult:
        self._dialog.display = self._pane.display = False
        yield from (self._place, self._titles, self._rows, self._pane, self._status, self._keys, self._dialog)

    def on_mount(self) -> None:
        self._rows.placeholder = "Reading the cache..."
        self._show()
        self._read(is_first=True)

    def on_resize(self) -> None:
        self.call_after_refresh(self._show)

    def on_unmount(self) -> None:
        self._is_leaving = True

    # Work on threads.

    def _start(self, work: Callable[[], T], then: Callable[[T], object]) -> Worker[None]:
        def run() -> None:
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    result = work()
                except Exception as error:  # One odd entry must not cost the screen and its marks.
                    problem = (
                        str(error)
                        if isinstance(error, (JaxCacheError, OSError))
                        else f"{error!r}. This is a bug in jaxcache."
                    )
                    self.post_message(_Reported(lambda: self._fail(problem)))
                else:
                    self.post_message(_Reported(lambda: then(result)))

        return self.run_worker(run, thread=True)

    def on__reported(self, message: _Reported) -> None:
        message.act()

    def _check(self, done: int = 0, total: int = 0) -> None:
        """Stop a thread's reading if nobody is waiting for it any more."""
        if self._is_leaving:
            raise KeyboardInterrupt

    def _fail(self, problem: str) -> None:
        self._is_changing = False
        self._say(f"Error: {problem}", "bold red")

    def _say(self, text: str, style: str = "") -> None:
        self._status.update(Text(printable(text), style))

    def _read(self, *, is_first: bool = False, afterwards: str = "") -> None:
        self._readings = reading = self._readings + 1

        def adopt(tree: CacheTree, status: str) -> None:
            if reading == self._readings:
                self._adopt(tree)
                self._say(status)

        def read() -> CacheTree:
            self._is_writable = self._cache.is_writable() and not self._cache.newer_format
            catalog = Catalog(self._cache, progress=self._check)
            if is_first and len(catalog.everything) >= _OUTLINED_FROM_ENTRIES:
                first = outline(catalog)
                self.post_message(
                    _Reported(lambda: adopt(first, "Reading the records, for times and what is reclaimable..."))
                )
            return whole_tree(catalog, self._check)

        self._start(read, lambda tree: adopt(tree, afterwards))

    def _adopt(self, tree: CacheTree) -> None:
        """Show a new tree, as near as can be to where the old one was."""
        depth, current = len(self._way), self._rows.current
        way = tree.nearest(current.path if current else self._way[-1].path)
        self._tree, self._way, self._rows.placeholder = tree, way[:depth], "Nothing here."
        if len(self._way) < depth:
            self._filter, self._is_typing = "", False
        self._show(way[depth] if len(way) > depth else None, self._rows.cursor if len(self._way) == depth else 0)
        self._name_entries()

    def _name_entries(self) -> None:
        function = self._way[-1]

        def show(signatures: dict[str, str]) -> None:
            for row in function.children:
                row.detail = signatures.get(row.path[-1], "")
            if function is self._way[-1]:
                self._show()

        if len(function.path) == 2:
            self._start(lambda: signatures_of(self._cache, function.entries, self._check), show)

    # What is shown.

    def _show(self, current: Node | None = None, otherwise: int = 0) -> None:
        """Show the open node's rows. The cursor goes to `current`, or stays on its row, or else has that index."""
        node, words, current = self._way[-1], self._filter.lower().split(), current or self._rows.current
        rows = self._tree.children(node)
        for word in words:
            rows = [row for row in rows if word in searched_text(row)]
        rows = sorted(rows, key=_ORDERS[self._order])
        rows.sort(key=lambda row: row.path != (EVERY_PROJECT,))
        self._rows.show(rows, rows.index(current) if current in rows else otherwise)
        self._pane.display = len(node.path) == 2
        self._titles.update(self._rows.titles(len(node.path), self.size.width))
        self._show_place()

    def _show_place(self) -> None:
        node, width = self._way[-1], self.size.width
        free = f", {RECLAIMABLE} {format_size(node.reclaimable_size)} reclaimable" if node.reclaimable_size else ""
        sums = f"  {count(len(node.entries), 'entry')}, {format_size(node.size)}{free}"
        place = printable(" > ".join(each.name for each in self._way[1:]) or self._cache.place)
        room = max(width - len(sums), 10)
        self._place.update(Text.assemble((place if len(place) <= room else f"…{place[1 - room :]}", "bold"), sums))
        changing = (
            ["p pin", f"d remove{f' {len(self._marked)}' * bool(self._marked)}"] if self._is_writable else ["read-only"]
        )
        keys = ["? help", "q quit", "←→ open", "/ filter", "space mark", *changing, f"s {self._order}"]
        if self._is_typing:
            keys = [f"/{printable(self._filter)}▏", "Enter keeps the filter, and Esc drops it"]
        elif self._filter:
            keys[3] = f"/{clipped(printable(self._filter), 10)}"
        self._keys.update(Text("  ".join(keys).ljust(width), "reverse"))

    def on_row_list_moved(self) -> None:
        """Fill the pane once the cursor has come to rest, unless it shows the same already."""
        if (shown := ([node.path for node in self._subject()], self.size.width)) == self._in_pane:
            return
        self._in_pane = shown
        if self._describing:
            self._describing.stop()
        self._pane_text.update("")
        self._describing = self.set_timer(_SETTLE_SECONDS, self._describe)

    def _subject(self) -> list[Node]:
        marked, current = list(self._marked.values()), self._rows.current
        is_pair = len(marked) == 2 and all(node.is_entry for node in marked)
        return (marked if is_pair else [current]) if current and current.is_entry else []

    def _describe(self) -> None:
        if self._pane_worker and not self._pane_worker.is_finished:
            self._describing = self.set_timer(_SETTLE_SECONDS, self._describe)  # One large entry at a time.
            return
        subject, columns = self._subject(), self.size.width - 2
        entries = [node.entries[0] for node in subject]

        def describe() -> str:
            if len(entries) == 2:
                return describe_pair(self._cache, entries, columns)
            return describe_entry(self._cache, entries[0], columns)

        def show(text: str) -> None:
            if [node.path for node in subject] == [node.path for node in self._subject()]:
                self._pane_text.update(Text(text.rstrip()))
                self._pane.scroll_home(animate=False)

        if subject:
            self._pane_worker = self._start(describe, show)

    # Keys.

    async def on_event(self, event: events.Event) -> None:
        """Act on each key at once. Textual's bindings lag, so a filter that is typed ahead would pass for commands."""
        if isinstance(event, events.Key):
            self._press(event)
        elif isinstance(event, events.Paste) and self._is_typing:
            self._set_filter(self._filter + " ".join(event.text.split()), is_typing=True)
        else:
            await super().on_event(event)

    def _press(self, event: events.Key) -> None:
        key, is_in_pane = event.key, self._pane.display and self._pane.has_class("active")
        if key == "ctrl+c":
            self.exit()
        elif key == "ctrl+z":
            self.action_suspend_process()
        elif answer := self._answer:
            self._answer, self._dialog.display = None, False
            answer(key in ("y", "Y"))
        elif self._is_typing and (event.is_printable or key in ("backspace", "enter")):
            typed = self._filter + (event.character or "") if event.is_printable else self._filter
            self._set_filter(typed[:-1] if key == "backspace" else typed, is_typing=key != "enter")
        elif key in _STEPS or key in _PAGES:
            rows = _STEPS.get(key) or _PAGES[key] * max((self._pane if is_in_pane else self._rows).size.height - 1, 1)
            if is_in_pane:
                self._pane.scroll_relative(y=rows, animate=False)
            else:
                self._rows.move(rows)
        elif key in self._commands:
            self._commands[key]()

    def _ask(self, text: str, answer: Callable[[bool], object]) -> None:
        """Show a text that any key closes."""
        self._dialog.update(Text(text))
        self._answer, self._dialog.display = answer, True

    def _set_filter(self, text: str = "", *, is_typing: bool = False, current: Node | None = None) -> None:
        self._filter, self._is_typing = text, is_typing
        self._pane.remove_class("active")
        self._show(current)

    def _open(self) -> None:
        if (current := self._rows.current) and current.is_entry:
            self._pane.add_class("active")
        elif current:
            self._way.append(current)
            self._set_filter()
            self._name_entries()

    def _go_back(self) -> None:
        if self._pane.display and self._pane.has_class("active"):
            self._pane.remove_class("active")
        elif len(self._way) > 1:
            self._set_filter(current=self._way.pop())

    def _clear(self) -> None:
        """Leave the pane, or else drop the filter, or else the marks."""
        if self._pane.has_class("active"):
            self._pane.remove_class("active")
            return
        if not (self._filter or self._is_typing):
            self._marked.clear()
        self._set_filter()

    def _sort(self) -> None:
        names = list(_ORDERS)
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self._show()
        self._say(f"Sorted by {self._order}.")

    def _mark(self) -> None:
        if current := self._rows.current:
            if self._marked.pop(current.path, None) is None:
                self._marked[current.path] = current
            self._rows.move(1)
            self._show_place()

    def _reload(self) -> None:
        self._say("Reading the cache...")
        self._in_pane = None
        self._read()

    # Changes.

    def _begin_change(self, status: str) -> list[Node]:
        """The rows to change, or none if nothing may be changed now."""
        chosen = list(self._marked.values()) or list(filter(None, [self._rows.current]))
        if not chosen or self._is_changing:
            return []
        if not self._is_writable:
            self._say("This cache cannot be written, so nothing can be pinned or removed.", "bold")
            return []
        self._is_changing = True
        self._say(status)
        return chosen

    def _end_change(self, status: str) -> None:
        self._is_changing = False
        self._marked.clear()
        self._in_pane = None
        self._say(status)
        self._read(afterwards=status)

    def _pin(self) -> None:
        if entries := [entry for node in self._begin_change("Changing the pins...") for entry in node.entries]:
            pinned = not all(entry.pinned for entry in entries)

            def end(keys: list[str]) -> None:
                for entry in entries:
                    entry.pinned = pinned
                self._end_change(f"{'Pinned' if pinned else 'Unpinned'} {count(len(keys), 'entry')}.")

            self._start(lambda: set_pins(self._cache, [entry.key for entry in entries], pinned=pinned), end)

    def _remove(self) -> None:
        if chosen := self._begin_change("Working out what would go..."):
            self._start(lambda: plan_removal(self._cache, chosen, self._check), partial(self._confirm, chosen))

    def _confirm(self, chosen: list[Node], planned: PlannedRemoval) -> None:
        plan, result = planned.plan, preview(planned.plan)
        stay = [f"{count(planned.shared, 'entry')} that another project has used will stay."] * bool(planned.shared)
        stay += [f"{count(plan.pinned_matches, 'pinned entry')} will stay."] * bool(plan.pinned_matches)

        def answered(is_wanted: bool) -> None:
            if is_wanted:
                self._say("Removing...")
                self._start(lambda: execute(self._cache, plan), self._removed)
            else:
                self._is_changing = False
                self._say(" ".join(["Nothing was removed.", *([] if result.removed else stay)]))

        if not result.removed:
            answered(False)
            return
        names = listing([clipped(printable(node.name), 30) for node in chosen], ", ", 5)
        question = f"Chosen: {names}\nRemove {count(len(result.removed), 'entry')}?"
        freed, seconds = format_size(result.freed_bytes), format_seconds(result.compile_seconds)
        cost = f"That frees {freed}, and gives up {seconds} of compile time."
        self._say("")
        self._ask("\n".join([question, "", cost, *stay, "", "y removes. Any other key cancels."]), answered)

    def _removed(self, result: PruneResult) -> None:
        stopped = f" It stopped short: {result.error}" if result.error else ""
        self._end_change(
            f"Removed {count(len(result.removed), 'entry')}, freeing {format_size(result.freed_bytes)}.{stopped}"
        )
