"""Sidecars: the files that are kept beside a cache's entries, and go where those go. See docs/formats.md.

To add a kind, subclass `SidecarStore` and list it here. Bundles, remotes, `push`, `pull` and `prune` then take it too.
"""

from __future__ import annotations

from typing import Any

from .base import SidecarStore
from .load_lists import LoadLists
from .shortcuts import Shortcuts
from .usage_notes import UsageNotes

Kind = type[SidecarStore[Any, Any]]
Sidecars = dict[Kind, dict[Any, Any]]
"""Sidecars on their way somewhere: for each kind, their contents by name."""

KINDS: tuple[Kind, ...] = (LoadLists, Shortcuts, UsageNotes)
