# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .request_flow import Pipeline as Route
from .request_flow import open_pipeline as open_route
