"""`verify`."""

from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..keys.names import short_name
from ..ops.open import open_cache
from ..ops.resolve import resolve_all
from ..ops.verify import verify as verifying
from ..ops.verify.problems import VerifyResult
from ..settings import size_limit_by_default
from ..words import count
from . import options, output


def verify(
    context: typer.Context,
    keys: options.OptionalKeys = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Parse each executable in full, and prove each record's key.")
    ] = False,
    load: Annotated[
        bool, typer.Option("--load", help="Load each entry that fits this machine, in a child process.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="With --load, when a load counts as hung.")
    ] = 120,
    fix: Annotated[bool, typer.Option("--fix", help="Remove or mend what is found.")] = False,
    seal: Annotated[
        bool, typer.Option("--seal", help="Add a checksum to entries that have none. Implies --deep.")
    ] = False,
    python: options.Python = None,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Check entries for damage."""
    selector = options.selector_of(context)
    cache = open_cache(options.location_of(context))
    if load:
        from ..workers.interpreter import choose_python

        python = choose_python(python)
    wanted = verifying.VerifyOptions(
        deep, fix, seal, size_limit_by_default() is not None, python if load else None, timeout
    )
    output.note(cache.newer_format)
    chosen, unjudged = None, 0
    if keys or not selector.is_empty:
        chosen, unjudged, _ = options.selected(cache, selector, resolve_all(cache, keys) if keys else None)
    with output.progress("Verifying") as progress:
        result = verifying.verify(cache, chosen, wanted, progress)
    if load:
        output.note(f"Loaded with {python}.")
    if as_json:
        output.emit(result, unjudged=unjudged, python=python if load else None)
    else:
        _show(result, fix)
    if seal:
        output.note("A seal guards only against later damage: it cannot vouch for the bytes that were there.")
    if any(not problem.fixed for problem in result.problems):
        raise typer.Exit(1)
    if load and not result.loaded and not any(problem.kind.startswith("load-") for problem in result.problems):
        skipped = ", ".join(f"{number:,} skipped as {reason}" for reason, number in (result.not_loaded or {}).items())
        raise JaxCacheError(f"--load had nothing to load: {skipped or 'there is no sound entry to try'}.")


def _show(result: VerifyResult, fix: bool) -> None:
    for problem in result.problems:
        name = short_name(problem.key) if problem.key else problem.path
        output.line(
            f"{name}: {problem.kind}: {problem.message}.{' Fixed.' if problem.fixed else ''}",
            None if problem.fixed else "red",
            hang=2,
        )
    found = count(len(result.problems), "problem") if result.problems else "no problems"
    fixed = f", {sum(problem.fixed for problem in result.problems)} fixed" if fix else ". --fix removes or mends them"
    output.line(f"Checked {count(result.checked, 'entry')}: {found}{fixed if result.problems else ''}.")
    for reason, number in result.not_checked.items():
        output.line(f"{number:,} not checked in full: {reason}.")
    if result.loaded is not None:
        output.line(f"{result.loaded:,} loaded.")
    for reason, number in (result.not_loaded or {}).items():
        output.line(f"{number:,} skipped as {reason}.")
    if result.restored_atimes:
        output.line(f"Restored {count(result.restored_atimes, '-atime file')}.")
    if result.sealed is not None:
        output.line(f"Sealed {count(result.sealed, 'entry')}.")
    if result.without_checksum:
        output.line(f"{result.without_checksum:,} without a checksum, in which damage can go unseen. --seal adds one.")
