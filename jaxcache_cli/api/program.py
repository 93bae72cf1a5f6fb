"""The functions that a JAX program calls: `install`, `uninstall`, `lookup`, `why` and `profile`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from .. import settings
from ..clock import time
from ..configuration import Configuration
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
_DISABLED = f"{settings.DISABLE_VARIABLE} is set, so the hooks are off."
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
        try:
            result: T = start.in_charge().shielded(functools.partial(function, *args, **kwargs))
        except ModuleNotFoundError as error:  # Under `run` or `enable`, this package comes without its dependencies.
            if error.name not in ("msgspec", "cramjam", "flatbuffers", "zstandard"):
                raise
            raise JaxCacheError(
                f"{function.__qualname__} needs jaxcache to be installed in this environment, which lacks {error.name}."
            ) from error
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
    limit = -1 if str(max_size) == "-1" else settings.size_limit(max_size)
    # Checked here, since the hooks may be another copy of this package, with error classes of its own.
    given = Configuration({})
    read_only, place = read_only or given.read_only, given.remote(remote)
    start.in_charge().install(directory, limit, read_only, None if remote is None else place or "")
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
        remedy = _DISABLED if settings.is_disabled() else "Call jaxcache_cli.install()."
        return Lookup(found["key"], False, "unknown", f"JAX has no cache directory. {remedy}")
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


def this_run() -> tuple[Run, str]:
    """This process's run, and the folder that holds its journals."""
    from ..runs.commands import start_command
    from ..runs.journal import Journal
    from ..runs.reader import Runs
    from ..runs.run import Process, Run
    from ..store.user import user_store

    start.in_charge().flush()
    current = start.in_charge().current_run()
    if not current and settings.is_disabled():  # The way out must not break a program that prints its report.
        new = start_command()
        own = Journal(
            new["run"], {"command": new["command"], "root": new["root"], "is_root": True, "program": "python"}
        )
        off = Process(own.start, notices=[{"event": "notice", "kind": "cache-off", "message": _DISABLED}])
        return Run(new["run"], [off]), new["reports"]
    run = current and Runs(user_store(current[1])).get(current[0])
    if not run:
        remedy = (
            "Import JAX first."
            if start.in_charge().is_coming()
            else "Call jaxcache_cli.install() and import JAX first."
        )
        raise JaxCacheError(f"this process is in no run yet. {remedy}")
    return run, current[1]


@interruptible
def why(function: str | None = None, *, new: bool = False) -> RunReport:
    """This run's report so far. With `new`, only what came since the last call, and with `function` only its own."""
    from ..ops import find_run
    from ..ops.why import build_report

    now, (run, place) = time.time(), this_run()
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

    return build_profile(*this_run())
