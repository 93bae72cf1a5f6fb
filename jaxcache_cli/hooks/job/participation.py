# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..distributed.job import JobContext as Participation
