# FORWARD
# ruff: noqa
from .sums import PHASE_NAMES as PHASE_NAMES
from .sums import Times as Times
from .sums import times_of as times_of
