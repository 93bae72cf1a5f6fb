# FORWARD
# ruff: noqa
from ..timers import REQUEST_EVENT as REQUEST_EVENT
from ..timers import Stopwatch as Stopwatch
from ..timers import time_event as time_event
from ..timers import time_trace as time_trace
