# FORWARD
# ruff: noqa
from . import Explanation as Explanation
from . import explain_key as explain
