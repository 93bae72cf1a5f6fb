"""Fills in the templates, which escape every value."""

from __future__ import annotations

from pathlib import Path

from ...explainer.profile.sums import PHASE_NAMES
from ...units import format_seconds
from ...words import count, printable


def render(template: str, **values: object) -> str:
    import jinja2  # Only now, since the terminal's profile does without it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": format_seconds, "counted": count, "printable": printable}
    return environment.get_template(template).render(phase_names=PHASE_NAMES, **values)
