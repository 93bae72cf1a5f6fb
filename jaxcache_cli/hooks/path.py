# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .request_flow import RequestFlow as RequestPath
