"""What `run` was asked to do, and a quick way to read the usual spellings of that."""

from __future__ import annotations

from typing import Any, NamedTuple

NOTHING_REPORTED = (
    "jaxcache: warning: no process reported. The program did not import JAX, or failed to, "
    "or its Python ignores PYTHONPATH (-I, -E, or a cleared environment)."
)


class RunRequest(NamedTuple):
    """Each field after the first is the option of its name."""

    command: list[str]
    dir: str | None = None
    max_size: str | None = None
    read_only: bool = False
    remote: str | None = None
    no_load_ahead: bool = False
    fail_on_miss: bool = False
    fail_on_retrace: bool = False
    max_variants: int | None = None
    allow_module: tuple[str, ...] = ()
    allow_reason: tuple[str, ...] = ()
    report: str | None = None
    debug: bool = False
    direct: tuple[str, ...] = ()
    direct_check: bool = False

    @property
    def gates(self) -> list[str]:
        names = ("fail_on_miss", "fail_on_retrace", "max_variants")
        return [_flag(name) for name in names if getattr(self, name)]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_plain(arguments: list[str]) -> RunRequest | None:
    """Importing Typer takes longer than all else that `run` does. None leaves help, or any mistake, to Typer."""
    names = {_flag(name): name for name in RunRequest._field_defaults} | {"-d": "dir"}
    given: dict[str, Any] = dict(RunRequest._field_defaults)
    words = list(arguments)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if (name := names.get(flag)) is None:
            return None
        if isinstance(given[name], bool):
            if equals:
                return None
            given[name] = True
        elif equals or words:
            value = value if equals else words.pop(0)
            if name == "max_variants" and not (value.isdecimal() and len(value) < 10 and int(value) > 0):
                return None
            is_repeatable = isinstance(given[name], tuple)
            given[name] = (*given[name], value) if is_repeatable else int(value) if name == "max_variants" else value
    return RunRequest(words, **given) if words else None
