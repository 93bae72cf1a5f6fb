"""Does what `run` was asked to. It imports little, since the program waits for all of that."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
from typing import TYPE_CHECKING

from ..errors import JaxCacheError, MissingError
from ..ops.files import check_writable
from ..ops.run.opening import Opening
from ..ops.run.supervise import run_program, take_signal
from ..runs.program_name import program_name
from ..settings import (
    DIRECT_CHECK_VARIABLE,
    DIRECT_VARIABLE,
    FROM_DEFAULT,
    LOAD_AHEAD_VARIABLE,
    STEP_SUMMARY_VARIABLE,
    check_programs_variables,
    direct_by_default,
    direct_check_by_default,
    direct_patterns,
    locate,
    locate_remote,
    read_only_by_default,
)
from ..store.backends.folder import FolderStore
from ..units import parse_size
from . import output
from .run_request import NOTHING_REPORTED, RunRequest

if TYPE_CHECKING:
    from ..ops.run.clerk import Clerk


def _open(request: RunRequest) -> Opening:
    location = locate(request.dir)
    limit = None if request.max_size is None else parse_size(request.max_size, refuse_small_bare=True)
    if request.allow_reason:
        from ..ops.run.gate import check_allowed_reasons

        check_allowed_reasons(request.allow_reason)
    check_programs_variables()
    if not location.is_url and location.origin != FROM_DEFAULT:  # A fault in what nobody chose stops no program.
        with contextlib.suppress(MissingError):
            FolderStore(location.place).check()
    if request.report is not None:
        check_writable(request.report, "the report")
    read_only, remote = request.read_only or read_only_by_default(), locate_remote(request.remote)
    return Opening(
        location, program_name(request.command), max_size=limit, read_only=read_only, remote=remote, listens=True
    )


def _with_direct_variables(request: RunRequest) -> RunRequest:
    if not all(map(direct_patterns, request.direct)):
        raise JaxCacheError("--direct is empty. Give a function's name, or a pattern like 'train_*'.")
    patterns = direct_patterns([*request.direct, *direct_by_default()])
    return request._replace(direct=patterns, direct_check=request.direct_check or direct_check_by_default())


def carry_out(request: RunRequest) -> int:
    """Return the exit status. If a signal ended the program it ends us too, or a shell's loop would go on."""
    try:
        status = _run(_with_direct_variables(request))
    except KeyboardInterrupt:  # It came before the program, or after.
        status = -signal.SIGINT
    if status < 0:
        take_signal(-status)
    return _as_in_a_shell(status)


def _as_in_a_shell(status: int) -> int:
    return status if status >= 0 else 128 - status


def _run(request: RunRequest) -> int:
    opening, status = _open(request), 2
    switches = {
        LOAD_AHEAD_VARIABLE: "0" * request.no_load_ahead,
        DIRECT_VARIABLE: ",".join(request.direct),
        DIRECT_CHECK_VARIABLE: "1" * request.direct_check,
    }
    environment = opening.environment(with_hooks=True) | {name: value for name, value in switches.items() if value}

    @functools.cache
    def clerk() -> Clerk:
        from ..ops.run.clerk import Clerk
        from ..ops.run.command import Launch

        return Clerk(Launch(opening), lambda: importlib.import_module(".run_summary", __package__))

    try:
        status = run_program(
            request.command, environment, lambda: clerk().start(), lambda number: clerk().note_signal(number)
        )
    finally:
        clerk().finish(_as_in_a_shell(status))
    is_account_due = (
        request.gates or request.direct_check or request.report is not None or os.environ.get(STEP_SUMMARY_VARIABLE)
    )
    if not is_account_due and not clerk().launch.notes and clerk().launch.is_alone():
        output.note(NOTHING_REPORTED)
        return status
    from .run_summary import conclude

    return conclude(clerk(), status, request)
