# FORWARD
# ruff: noqa
from .arguments import describe_statics as describe_statics
from .arguments import static_parts as static_parts
from .arguments import identities as identities
