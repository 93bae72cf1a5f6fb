"""What a shortcut's file holds. See docs/formats.md."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

from ...store.direct.shortcuts import ShortcutName
from .manifest import Fact, Manifest


class Outcome(TypedDict):
    """What two traces with one fingerprint must agree on."""

    key: str
    interface: Any
    tree: Any
    constants: list[Any]
    shared: list[Any]


class Loading(TypedDict):
    options: str
    portable: str
    is_path_hashed: bool
    needs_lapack: bool


class Refusal(TypedDict):
    message: str
    files: list[str]
    stamps: str
    glance: str


class Body(TypedDict):
    function: str
    process: str
    outline: str
    manifest: list[tuple[str, str, str]]
    digest: str | None
    history: str | None
    """None if nothing was known of what to look at, before the trace."""
    notes: dict[str, str]
    outcome: Outcome | None
    loading: Loading | None
    refusal: Refusal | None


class Shortcut(NamedTuple):
    name: ShortcutName
    body: Body
    manifest: Manifest


def manifest_in(body: Body) -> Manifest:
    return Manifest(map(Fact._make, body["manifest"]))
