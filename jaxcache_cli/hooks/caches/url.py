# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..cache import UrlCache as UrlCache
