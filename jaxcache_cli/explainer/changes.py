# FORWARD
# ruff: noqa
from .reasons import REASONS as REASONS
