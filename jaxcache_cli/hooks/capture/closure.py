# FORWARD
# ruff: noqa
from .arguments import closed_over as closed_over
from .arguments import describe_enclosed as describe_enclosed
from .arguments import describe_closure as describe_closure
