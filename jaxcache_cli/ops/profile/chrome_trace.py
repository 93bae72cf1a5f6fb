# FORWARD
# ruff: noqa
from .timeline import chrome_trace as chrome_trace
