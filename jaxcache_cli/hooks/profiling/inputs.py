"""What JAX's memory cache goes by, noted so that two calls can be compared. It keeps none of the program's objects."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ...encoding import short_digest
from ...keys.fields import WEAK
from ...runs.events import LISTED_CHANGES, Input, InputChange, InputKind
from ..capture.closure import describe_enclosed
from ..capture.fields import static_fields
from ..capture.origin import defining_scope, layers
from ..capture.statics import identities, static_parts
from ..jax.tracing.context import Context, trace_context
from ..jax.tracing.frames import Compiling, Jitted

_LISTED = 8
_STATIC_PARTS = 512
_BODIES = 8


class Inputs:
    def __init__(self) -> None:
        self._functions: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []
        """Each as JAX was given it, and unwrapped."""
        self._texts: dict[tuple[InputKind, str], str] = {}
        self._identities: dict[tuple[InputKind, str], int | None] = {}
        self._context: Context | None = None
        self._on_mesh: set[str | None] = set()

    @property
    def has_call(self) -> bool:
        return self._context is not None

    def add_function(self, function: object) -> None:
        if function is not None and len(self._functions) < _BODIES:
            *_, innermost = layers(function)
            with contextlib.suppress(TypeError):  # It takes no weak reference.
                self._functions.append((weakref.ref(function), weakref.ref(innermost)))
            self._texts |= {("closure", name): text for name, text in describe_enclosed(function).items()}

    def add_call(self, call: Jitted) -> None:
        self._context = trace_context()
        if call.keywords:
            self._texts["keywords", ""] = ", ".join(call.keywords)
        self._add_static("static", static_parts(call.statics))
        self._add_static("field", (part for fields in static_fields(call.others) for part in static_parts(fields)))

    def _add_static(self, kind: InputKind, parts: Iterable[tuple[str, str, object]]) -> None:
        for name, text, value in islice(parts, _STATIC_PARTS):
            self._texts[kind, name], self._identities[kind, name] = text, identities(value)

    def add_arguments(self, compiling: Compiling) -> None:
        arguments = compiling.arguments or ()
        self._texts |= {("argument", name or "a closed-over array"): text for name, text, _ in arguments}
        self._texts |= {("placement", name): place for name, place in compiling.placements.items() if name}
        self._on_mesh = compiling.on_mesh

    def first_few(self) -> list[Input]:
        shown = ((kind, name, text) for (kind, name), text in self._texts.items() if kind in ("static", "argument"))
        return list(islice(shown, _LISTED))

    def likeness(self) -> str:
        texts = (f"{name} {text}" for (kind, name), text in self._texts.items() if kind not in ("placement", "closure"))
        return short_digest("\n".join(texts).replace(WEAK, "") + (self._context.digest if self._context else ""))

    def changes_since(self, earlier: Inputs) -> list[InputChange]:
        return list(islice(self._changes(earlier), LISTED_CHANGES))

    def _changes(self, earlier: Inputs) -> Iterator[InputChange]:
        pairs = list(zip(self._functions, earlier._functions, strict=False))
        is_another = any(_is_another(now[0], then[0]) for now, then in pairs)
        if renewed := [now[1]() for now, then in pairs if _is_another(now[1], then[1])]:
            yield "function", "defined", None, defining_scope(renewed[0])
        elif is_another:
            yield "function", "wrapped", None, None
        if self._context and earlier._context and self._context is not earlier._context:
            yield from self._context.changes_since(earlier._context)
        for name in self._texts | earlier._texts:
            before, after = earlier._texts.get(name), self._texts.get(name)
            is_comparable = name[0] in ("argument", "placement") or (self.has_call and earlier.has_call)
            if name[0] == "closure":
                is_comparable = is_another  # JAX does not notice a change in what one function closes over.
            if is_comparable and (before != after or earlier._identities.get(name) != self._identities.get(name)):
                yield *name, before, after
            elif name[0] == "placement" and (name[1] in self._on_mesh) != (name[1] in earlier._on_mesh):
                # `pmap` and `in_shardings` place it all the same, so only its type shows where it was.
                yield (*name, None, after) if name[1] in self._on_mesh else (*name, before, None)


def _is_another(now: weakref.ref[Any], then: weakref.ref[Any]) -> bool:
    return then() is None or then() is not now()
