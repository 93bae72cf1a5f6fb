# FORWARD
# ruff: noqa
from . import DescribedEntry as Described
