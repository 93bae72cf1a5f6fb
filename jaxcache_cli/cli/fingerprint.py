"""`fingerprint`."""

from typing import Annotated

import typer

from ..ops import fingerprint as fingerprinting
from ..ops.warm.spec import read_spec
from ..workers import interpreter
from . import options, output


def fingerprint(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A warm spec whose [env] and [config] apply.")
    ] = None,
    python: options.Python = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Print a short string for a CI cache key, which changes when the environment's part of JAX's key does."""
    parsed = None if spec is None else read_spec(spec)
    found = fingerprinting.fingerprint(
        interpreter.choose_python(python), parsed.environment if parsed else {}, parsed.config if parsed else {}
    )
    output.note(f"Using {found.python}.")
    if as_json:
        output.emit(found)
    else:
        output.line(found.fingerprint)
