"""The functions that a JAX program calls: `install`, `uninstall`, `lookup`, `why` and `profile`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from .. import settings
from ..clock import time
from ..errors import JaxCacheError, from_os_error
from ..hooks import start

if TYPE_CHECKING:
    from ..explainer.wording import Change
    from ..hooks.lookup import Preview
    from ..ops.find_run import Bookmark
    from ..ops.profile.profile import Profile
    from ..ops.why import RunReport
    from ..runs.run import Run

P = ParamSpec("P")
T = TypeVar("T")

_ONLY_NEW = "why(new=True) shows only what came since the last call."
_bookmarks: dict[str, Bookmark] = {}


@dataclass(frozen=True)
class Lookup:
    """What `lookup` found."""

    key: str
    cached: bool
    reason: str | None
    message: str
    nearest: str | None = None
    changes: Sequence[Change] = ()


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Let an exception from the program's signal handler out of a public function as it is."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = start.in_charge().shielded(functools.partial(function, *args, **kwargs))
        return result

    return wrapper


def install(
    directory: str | os.PathLike[str] | None = None,
    *,
    max_size: int | str | None = None,
    read_only: bool = False,
    remote: str | os.PathLike[str] | None = None,
    direct: str | Iterable[str] = (),
) -> None:
    """Turn the hooks on, before or after `import jax`. Calling it again changes the settings, and nothing else.

    `direct` names the functions whose traces may be skipped. They must be jitted after this call.
    """
    patterns = settings.direct_patterns(direct)
    settings.direct_check_by_default()
    if directory is not None:
        directory = settings.locate(directory, settings.FROM_INSTALL).spelled
    read_only = read_only or settings.read_only_by_default()
    limit = -1 if str(max_size) == "-1" else settings.size_limit(max_size)
    start.in_charge().install(directory, limit, read_only, settings.locate_remote(remote))
    start.in_charge().ask_for_direct(patterns)


def uninstall() -> None:
    """Turn the hooks off, and give JAX back the settings that `install` changed."""
    start.in_charge().uninstall()


@interruptible
def lookup(lowered: object) -> Lookup:
    """JAX's key for `jax.jit(f).lower(...)`, whether it is cached, and if not why. Compiles nothing."""
    from ..explainer.diagnosis import diagnose
    from ..explainer.evidence import Evidence
    from ..explainer.wording import as_miss
    from ..keys.record import Record
    from ..runs.events import MissEvent

    try:
        found: Preview = start.in_charge().preview(lowered)
    except OSError as error:
        raise from_os_error(error, "read the cache") from error
    except Exception as error:
        # Under `run` the hooks are another copy of this package, with error classes of its own.
        if any(kind.__name__ == JaxCacheError.__name__ for kind in type(error).__mro__):
            raise JaxCacheError(str(error)) from None
        raise
    if found["cached"]:
        return Lookup(
            found["key"], True, None, "It is cached." if found["exact"] else "It is cached under an equivalent key."
        )
    if found["directory"] is None:
        return Lookup(found["key"], False, "unknown", "JAX has no cache directory. Call jaxcache_cli.install().")
    run = start.in_charge().current_run()
    note = Record.decode(found["record"])
    event = MissEvent(
        event="miss", key=found["key"], time=found["time"], seconds=0, stored=False, not_stored=found["not_stored"]
    )
    event["obstacle"], event["earlier"] = found["obstacle"], found["earlier"]
    miss = as_miss(
        event, diagnose(event, None, note, Evidence(found["directory"], run[1] if run else None)), note.header
    )
    return Lookup(miss.key, False, miss.reason, miss.message, miss.nearest, miss.changes)


def _this_run() -> tuple[Run, str]:
    """This process's run, and the folder that holds its journals."""
    from ..runs.reader import Runs
    from ..store.user import user_store

    start.in_charge().flush()
    current = start.in_charge().current_run()
    run = current and Runs(user_store(current[1])).get(current[0])
    if not run:
        raise JaxCacheError("this process is in no run yet. Call jaxcache_cli.install() and import JAX first.")
    return run, current[1]


@interruptible
def why(function: str | None = None, *, new: bool = False) -> RunReport:
    """This run's report so far. With `new`, only what came since the last call, and with `function` only its own."""
    from ..ops import find_run
    from ..ops.why import build_report

    now, (run, place) = time.time(), _this_run()
    mark = _bookmarks.get(run.id)
    part = find_run.part_since(run, mark) if new and mark else find_run.whole_run(run)
    report = build_report(run, place, part if function is None else find_run.part_of_function(run, part, function))
    if function is None:
        _bookmarks[run.id] = find_run.bookmark(run, now)
    return replace(report, hint=_ONLY_NEW) if mark and not new and report.misses and function is None else report


@interruptible
def profile() -> Profile:
    """This run's profile so far. A notebook shows it as a table."""
    from ..ops.profile.profile import build_profile

    return build_profile(*_this_run())
