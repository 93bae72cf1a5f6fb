# FORWARD
# ruff: noqa
from ..find_run import every_run as every_run
from ..find_run import find_run as find_run
from ..find_run import recent_runs as recent_runs
