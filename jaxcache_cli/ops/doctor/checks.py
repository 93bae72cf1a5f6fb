# FORWARD
# ruff: noqa
from . import examine as examine
