# FORWARD
# ruff: noqa
from . import POLICIES as POLICIES
from . import VALUE_HALF_LIFE_SECONDS as VALUE_HALF_LIFE_SECONDS
from . import _ROUNDED_AWAY_SECONDS as _ROUNDED_AWAY_SECONDS
from . import _PRECISE_UP_TO_ENTRIES as _PRECISE_UP_TO_ENTRIES
from . import Criteria as Criteria
from . import PrunePlan as PrunePlan
from . import _by_value as _by_value
from . import _over_limit as _over_limit
from . import _matches as _matches
from . import _check as _check
from . import make_plan as make_plan
