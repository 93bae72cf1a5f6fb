"""All that a trace has been able to reach, as it was when the trace first could. That shows its side effects."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from itertools import islice

from ...jax.direct.sweep import Sweep
from ..manifest import Fact
from . import changes, fingerprint, instances
from .arrays import Arrays
from .rows import Rows, Spot
from .undoing import Undo, undoers
from .walk import Memo, Walk, WalkError

_Step = Callable[[Walk], None]


class Baseline:
    def __init__(self, roots: fingerprint.Roots, sweep: Sweep, arrays: Arrays) -> None:
        self._walk = Walk(sweep, arrays, (), instances.choose)
        self._steps: list[_Step] = []
        self._rows = Rows()
        self._undoing: list[Undo] | None = None
        self._copied = 0
        self.memos: list[Memo] = []
        self.error: WalkError | None = None
        """For the first thing that it could not take. It then takes no more, unless it is keeping copies."""
        self._add(lambda walk: fingerprint.add_call(walk, roots))
        self._add(fingerprint.add_setting)

    def add_global(self, fact: Fact) -> bool:
        """The watcher sees a name being set, unless that is through its module's `__dict__`."""
        value, is_whole = fingerprint.read_global(fact), fact.detail == "__dict__"
        return self._add(
            lambda walk: fingerprint.add_global(walk, fact, fingerprint.read_global(fact) if is_whole else value)
        )

    def _add(self, step: _Step) -> bool:
        walk, steps = self._walk, [step]
        try:
            while steps and not (self.error and self._undoing is None):
                self._rows += _take(walk, step := steps.pop())
                self._steps.append(step)
                steps += [functools.partial(_add_contents, memo) for memo in walk.memos]
                self.memos += walk.memos
                walk.memos = []
        except WalkError as error:
            self.error = self.error or error.with_traceback(None)
            walk.give_up()
            return False
        finally:
            self._copy()
        return True

    def change(self, sweep: Sweep) -> str | None:
        """The label of what differs now."""
        walk = Walk(sweep, self._walk.arrays, (), instances.choose)
        rows = Rows(row for step in self._steps for row in _take(walk, step))
        if rows.digest != self._rows.digest:
            return next(iter(changes.differing(self._rows.notes(), rows.notes())), "an object")
        return None if self._undoing else self._replaced(walk)  # Our copies would pass for holders.

    def _replaced(self, walk: Walk) -> str | None:
        """A container that has a name of its own, and has given way to its like while something still holds it."""
        for (label, number), now in walk.objects.items():
            is_new = number == 1 and type(now) in (list, dict, set) and now is not self._walk.objects[label, 1]
            if is_new and self._walk.has_other_holders((label, 1)):
                return label
        return None

    def keep_copies(self) -> None:
        """From now on, so that `undo` can put things back as they are."""
        self._undoing = []
        self._copy()

    def _copy(self) -> None:
        if self._undoing is not None:
            objects = self._walk.objects.values()
            self._undoing += (undo for value in islice(objects, self._copied, None) for undo in undoers(value))
            self._copied = len(objects)

    def undo(self) -> None:
        for undo in self._undoing or ():
            undo()


def _take(walk: Walk, step: _Step) -> Rows:
    walk.is_lenient = False
    step(walk)
    return walk.finish()


def _add_contents(memo: Memo, walk: Walk) -> None:
    """A trace may add to a memo, but not change what that held."""
    walk.is_lenient = True
    walk.add_at(Spot(memo.label, False, sys.maxsize, memo.spot.root), tuple(value for _, value in memo.entries))
