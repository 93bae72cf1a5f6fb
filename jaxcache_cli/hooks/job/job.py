# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..distributed.job import DistributedJob as Job
