# FORWARD
# ruff: noqa
from .wording import Change as Change
from .wording import Mark as Mark
from .wording import as_changes as as_changes
