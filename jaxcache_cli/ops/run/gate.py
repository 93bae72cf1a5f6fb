# FORWARD
# ruff: noqa
from .gates import timing_gap as timing_gap
from .gates import counting_gap as counting_gap
from .gates import blind_spot as blind_spot
