# FORWARD
# ruff: noqa
from . import PruneResult as PruneResult
from . import preview as preview
from . import execute as execute
from . import _result as _result
from . import _notes as _notes
