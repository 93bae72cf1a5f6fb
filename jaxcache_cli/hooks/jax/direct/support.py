"""Where direct mode can work, and when it must step aside."""

from __future__ import annotations

import functools
import sys

from ....errors import JaxCacheError
from ....formats.releases import tested_releases
from ....runs.direct import NEEDS_JAX, NEEDS_PYTHON
from ....units import version_tuple
from .. import capabilities, names, state
from ..names import Direct, Name

_FIRST_PYTHON, _FIRST_JAX = (3, 12), (0, 12, 1)
_SHARED_NAMES = (
    *(names.REQUEST, names.LOOKUP, names.KEY, names.JITTED_CALL, names.TRACE_CONTEXT, names.TIMER),
    *(names.IR_CONTEXT, names.XLA, names.LOWERED, names.LOWERING),
)
# With any of these, JAX is asked to do something while it traces or lowers, or between the operations of a call.
_NEEDING_THE_TRACE = (
    *("jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse", "jax_check_tracer_leaks", "jax_disable_jit"),
    *("jax_no_tracing", "jax_no_execution", "jax_dump_ir_to", "jax_enable_pgle", "jax_compilation_cache_expect_pgle"),
    *("jax_compilation_cache_include_metadata_in_key", state.CHECKS_CONTENTS),
)


class RefusalError(JaxCacheError):
    """The reason why a function's trace cannot be skipped."""


def _version_problem() -> str | None:
    if sys.version_info < _FIRST_PYTHON:
        return f"{NEEDS_PYTHON} 3.12 or later, and this is {sys.version_info[0]}.{sys.version_info[1]}"
    tested = [release for release in tested_releases() if version_tuple(release) >= _FIRST_JAX]
    if (version := state.versions().jax) not in tested:
        return f"{NEEDS_JAX} {', '.join(tested)}, and this is {version}"
    return None


@functools.cache
def problem() -> str | None:
    if found := _version_problem() or capabilities.losses().get("store") or capabilities.losses().get("keys"):
        return found
    needed = [*_SHARED_NAMES, *(name for name in vars(Direct).values() if isinstance(name, Name))]
    return next((f"JAX has changed ({name.problem})" for name in needed if name.problem), None)


def setting_against() -> str | None:
    monitoring = vars(sys)["monitoring"]
    # A breakpoint in the function would never be reached, nor its lines covered.
    if sys.gettrace() or monitoring.get_tool(monitoring.DEBUGGER_ID) or monitoring.get_tool(monitoring.COVERAGE_ID):
        return "a debugger or a coverage tool is following the program"
    return next((f"{name} is on" for name in _NEEDING_THE_TRACE if state.setting(name)), None)
