"""Withdraws a call's shortcut if the program goes on to use JAX's trace of it after a value has changed."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple

from ...runs.events import DirectState
from ...store.sidecars.shortcuts import ShortcutName
from .call_fingerprints import CallFingerprints
from .fingerprint import describe_change
from .jax.jit_call import JitCall
from .shortcut import Manifest, ShortcutBody, StoredRefusal
from .shortcut_store import ShortcutStore
from .worth import Reporter

Refusal = tuple[ShortcutBody, StoredRefusal]
"""A refusal to store, all but its message."""


class EarlierCall(NamedTuple):
    """An earlier call of the function, with the same types. Stock JAX would go on with the values that it had then."""

    options: object
    modules: list[str]
    """Those of JAX that had been imported."""
    codes: dict[int, CodeType]
    """By id, all the code that it can reach."""
    manifest: Manifest
    digest: str
    notes: dict[str, str]
    store: ShortcutStore
    shortcuts: list[ShortcutName]
    state: DirectState
    """What is reported if it is withdrawn."""
    refusal: Refusal | None
    """What is stored then. None if the call was a hit, so that nothing has been traced to compare with."""
    has_output: bool

    def change(self, fingerprints: CallFingerprints) -> str | None:
        now = fingerprints.as_earlier(self.options, self.modules).before(self.manifest)
        if now and now.fingerprint.digest == self.digest:
            return None
        what = describe_change(self.notes, now.fingerprint.notes()) if now else "something that it reads changed"
        return f"{what} after JAX had traced it, and JAX goes on with the old value"

    def withdraw(self, message: str) -> None:
        if self.refusal:
            self.store.add("refused", with_message(self.refusal, message), self.shortcuts)
        else:
            self.store.remove(self.shortcuts)


def withdraw_if_changed(fingerprints: CallFingerprints, report: Reporter, *, only_hits: bool = False) -> bool:
    """Withdraw the earlier calls whose values have changed, and return whether there were any.

    Call this where JAX is to use its own trace again. After a hit it would have none, and read the new values.
    """
    earlier_calls, changed = fingerprints.call.traces.earlier_calls, False
    for each in [each for each in earlier_calls if not (only_hits and each.refusal)]:
        if message := each.change(fingerprints):
            earlier_calls.remove(each)
            each.withdraw(message)
            report(each.state, message)
            changed = True
    return changed


def with_message(refusal: Refusal, message: str, state: DirectState = "refused") -> ShortcutBody:
    return {**refusal[0], "refusal": {**refusal[1], "message": message}, "has_no_gain": state == "not-worth-it"}


def withdraw_if_printing(call: JitCall, report: Reporter) -> None:
    """Withdraw the earlier calls that print or log. After a hit, the trace that JAX now needs would do so again."""
    for each in call.traces.earlier_calls:
        if each.has_output:
            each.withdraw(message := "it prints or logs, and the program goes on to use JAX's own trace of it")
            report("refused", message)
