# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .xla_options import given as given
from .xla_options import wants_dump as wants_dump
from .xla_options import input_digests as input_digests
