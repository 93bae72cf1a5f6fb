"""`doctor`."""

import typer

from ..ops.doctor.checks import examine
from ..settings import locate_remote, split_bucket_url
from ..workers.interpreter import choose_python
from . import options, output

_COLOURS = {"error": "red", "warning": "yellow", "ok": "green"}


def doctor(
    context: typer.Context,
    remote: options.RemoteUrl = None,
    python: options.Python = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Check the set-up, the directory and any remote."""
    location, python = options.location_of(context), choose_python(python)
    if location.is_url:
        split_bucket_url(location.place)
    findings = examine(location, options.given_directory(context), locate_remote(remote), python)
    if as_json:
        output.emit(findings=findings, python=python)
    else:
        for finding in findings:
            output.line(f"{finding.severity:<8} {finding.message}", _COLOURS[finding.severity], hang=9)
            if finding.remedy:
                output.line(finding.remedy, indent=9)
    raise typer.Exit(any(finding.severity == "error" for finding in findings))
