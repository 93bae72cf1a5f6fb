# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import NoteMisses as NoteMisses
from . import NoteHits as NoteHits
