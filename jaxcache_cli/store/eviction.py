# FORWARD
# ruff: noqa
from .cap import footprint as footprint
from .cap import least_recently_used_first as least_recently_used_first
from .cap import choose_victims as choose_victims
