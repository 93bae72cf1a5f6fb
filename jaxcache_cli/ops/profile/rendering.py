"""Fills in the templates, which escape every value."""

from __future__ import annotations

from pathlib import Path

from ...explainer.profile.ahead import describe_hidden
from ...explainer.profile.times import PHASE_NAMES
from ...runs.events import Phase
from ...units import format_seconds
from ...words import count, printable
from ..why.report import describe_run

TEMPLATES = Path(__file__).with_name("templates")

# From Okabe and Ito's palette for the colour-blind. Each shows on white and on black, and takes black text.
_COLOURS: dict[Phase, str] = {"trace": "#56b4e9", "lower": "#009e73", "compile": "#e69f00", "load": "#cc79a7"}


def _visible(value: object) -> object:
    """Escaping lets through control characters, which a browser hides, and lone surrogates, which UTF-8 lacks."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _cell(seconds: float) -> str:
    return f"{seconds:,.3f}" if seconds else "-"


def render(template: str, **values: object) -> str:
    import jinja2  # Only now, since the terminal's profile does without it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": format_seconds, "counted": count, "cell": _cell, "number": "{:,}".format}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"phase_names": PHASE_NAMES, "colours": _COLOURS, "describe_run": describe_run}
    environment.globals["describe_hidden"] = describe_hidden
    return environment.get_template(template).render(values)
