# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .versions import Capability as Capability
from .versions import Losses as Losses
from .versions import DESCRIPTIONS as DESCRIPTIONS
from .versions import REPLAY_ARGUMENTS as REPLAY_ARGUMENTS
from .versions import slot_problem as slot_problem
from .versions import losses as losses
from .versions import without_keys as without_keys
from .versions import supports as has
from .versions import require as require
from .versions import explain_loss as explain_loss
from .versions import describe as describe
