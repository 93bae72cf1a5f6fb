# FORWARD
# ruff: noqa
from .warm import WarmOptions as WarmOptions
from .warm import directory_in as directory_in
from .warm import warm as warm
