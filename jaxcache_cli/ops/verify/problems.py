# FORWARD
# ruff: noqa
from .verify import VerifyResult as VerifyResult
