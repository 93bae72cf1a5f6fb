# FORWARD
# ruff: noqa
from ...keys.signature import Argument as Argument
from ...keys.signature import Signature as Signature
