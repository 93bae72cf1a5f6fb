"""Puts a change of operations into words: their names or, where those are the same, only the part that differs."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...keys.signature import differences, labels
from ...words import clipped, listing
from .outline import Outline, Step
from .stablehlo import short_values

_PUNCTUATION = ("", "return", "cond", "reducer")
"""The lines that only open or close a region."""
_LIST = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
_OPTION = re.compile(
    rf'([\w.]+) = ("[^"]*"|{_LIST}(?: ?(?:x|->) ?{_LIST})*|(?:array|dense|#\w+)<[^<>=]*>|[\w.+-]+\b(?!<))'
    r"|(\[\d+:[\d:, ]*\])"
)
_SHOWN_OPTIONS = 2
_LONGEST_VALUE = 48


def _name(step: Step) -> str:
    name = re.sub(r"^(?:custom_)?call @", "", step.kind).replace("applies stablehlo.", " ")
    return " ".join(name.split()) + (f" to {step.types[-1].partition('[')[0]}" if name == "convert" else "")


def _options(step: Step) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value, bounds in _OPTION.findall(step.text):
        value = re.sub(r"^(?:array<\w+:? ?|dense<\[?)(.*?)\]?>$", r"[\1]", bounds or value)
        options[f"{name or 'bounds'}{' ' * sum(each.rstrip() == name for each in options)}"] = re.sub(
            r"^#\w+<(.*)>$", r"\1", value
        )
    return options


def _with_options(step: Step, shown: Sequence[tuple[str, str | None]], article: str) -> str:
    def described(name: str, value: str | None) -> str:
        if value is None:
            return f"no {name}"
        # It may be bytes.
        return f"{article} {name}" if "\\" in value or len(value) > _LONGEST_VALUE else f"{name} = {value}"

    return f"`{_name(step)}` with {', '.join(described(name.rstrip(), value) for name, value in shown)}"


def _with_operands(step: Step, outline: Outline) -> str:
    names = [] if step.call else labels(outline.program.arguments)
    values = (clipped(short_values(each), 20) if each.value[:1] != "#" else each.type for each in step.constants)

    def described(operand: str | int) -> str:
        if isinstance(operand, int):
            return f"{_name(outline.steps[operand])}(...)" if operand >= 0 else "..."
        if operand == "%const":
            return next(values, "...")
        place = operand.removeprefix("%arg")
        return names[int(place)] if place.isdecimal() and int(place) < len(names) else "..."

    return f"`{_name(step)}({listing(list(map(described, step.operands)), ', ', 4)})`"


def _contrast(was: Step, before: Outline, now: Step, after: Outline) -> tuple[str, str] | None:
    """Two steps of one name, by the first thing in which they differ."""
    if changed := differences(_options(was), _options(now))[:_SHOWN_OPTIONS]:
        old, new = [(name, a) for name, a, _ in changed], [(name, b) for name, _, b in changed]
        return _with_options(was, old, "one"), _with_options(now, new, "another")
    if (called := (_with_operands(was, before), _with_operands(now, after)))[0] != called[1]:
        return called
    for a, b in zip(reversed(was.types), reversed(now.types), strict=False):
        if a != b:
            return f"`{_name(was)}` for {a}", f"`{_name(now)}` for {b}"
    return None


def _names(steps: Sequence[Step]) -> str | None:
    telling = [step for step in steps if not step.is_arranging] or steps
    return listing([f"`{name}`" for name in dict.fromkeys(map(_name, telling))], ", ") or None


def in_words(
    old: Sequence[Step], before: Outline, new: Sequence[Step], after: Outline
) -> tuple[str | None, str | None]:
    """What was there, and what is. None for a side that has nothing which the other lacks."""
    if not any(step.operation.name not in _PUNCTUATION for step in (*old, *new)):
        returned = (
            _contrast(old[0], before, new[0], after) if old and new and new[0].operation.name == "return" else None
        )
        return returned or ("a region" if old else None, "another region" if new else None)
    first, second = ([step for step in steps if step.operation.name not in _PUNCTUATION] for steps in (old, new))
    if (names := (_names(first), _names(second)))[0] != names[1]:
        return names
    alike = ((was, now) for was, now in zip(first, second, strict=False) if was.kind == now.kind)
    if found := next(filter(None, (_contrast(was, before, now, after) for was, now in alike)), None):
        return found
    if len(first) != len(second):
        return f"{names[0]} in {len(first):,} operations", f"{names[1]} in {len(second):,}"
    return names[0], f"{names[1]} of other values"
