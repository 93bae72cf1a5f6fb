# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..xla_options import share_results as share_results
