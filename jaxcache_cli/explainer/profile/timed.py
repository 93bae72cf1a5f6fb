# FORWARD
# ruff: noqa
from .work import TimedWork as Timed
from .work import FunctionId as Named
from .work import grouped as grouped
from .work import timed_work as timed_work
from .work import total as total
