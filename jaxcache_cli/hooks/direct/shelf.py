# FORWARD
# ruff: noqa
from .shortcut_store import _opened as _opened
from .shortcut_store import ShortcutStore as ShortcutStore
from .shortcut_store import Shelf as Shelf
