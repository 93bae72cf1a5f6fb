# FORWARD
# ruff: noqa
from .arguments import describe_fields as describe_fields
from .arguments import static_fields as static_fields
