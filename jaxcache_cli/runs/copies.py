# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .journal import FIRST_DELAY_SECONDS as FIRST_DELAY_SECONDS
from .journal import LONGEST_DELAY_SECONDS as LONGEST_DELAY_SECONDS
from .journal import catch_up as catch_up
from .journal import JournalCopies as Copies
