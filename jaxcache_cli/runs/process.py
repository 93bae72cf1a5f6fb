# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .run import LoggedRequest as Logged
from .run import Process as Process
from .run import is_ended as is_ended
from .run import read_journal as read_journal
