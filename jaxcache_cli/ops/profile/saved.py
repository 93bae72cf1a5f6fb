"""The earlier profile that `profile --against` and `run --baseline` go by."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...errors import JaxCacheError, MissingError, from_os_error
from ...explainer.profile.comparison import FunctionChange, SavedProfile, SavedRow
from ...explainer.profile.sums import FunctionSums
from ...explainer.profile.work import timed_work
from ...schema import from_json
from ...settings import Location
from ...words import listing
from ..find_run import find_run
from ..why import counted_functions

_SHOWN_LINES = 5


def read_saved_profile(path: str) -> list[SavedRow]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            saved = from_json(file.read(), SavedProfile)
    except OSError as error:
        raise from_os_error(error, f"read the profile {path}") from None
    if saved is None or "directories" in saved:  # That is a run's report.
        raise JaxCacheError(f"{path} is not a whole profile. Save one with `jaxcache profile --json > FILE`.")
    return saved["functions"]


def earlier_functions(location: Location | None, text: str) -> Sequence[SavedRow | FunctionSums]:
    """The functions of the saved profile at that path or, failing that, of the run with that id."""
    if os.path.exists(os.path.expanduser(text)):
        return read_saved_profile(text)
    try:
        run = find_run(location, text)
    except MissingError:
        raise MissingError(f"{text!r} is neither a file nor a run. `jaxcache why --list` shows the runs.") from None
    return counted_functions(run, timed_work(run), None)


def describe_grown_lines(change: FunctionChange) -> str:
    lines = [f"{line.source or 'unknown'} {line.before:,} to {line.after:,}" for line in change.grown_lines]
    return listing(lines, ", ", _SHOWN_LINES)
