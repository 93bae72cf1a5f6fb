# FORWARD
# ruff: noqa
from ..prune_unused import _CLOCK_SLACK_SECONDS as _CLOCK_SLACK_SECONDS
from ..prune_unused import _STATES as _STATES
from ..prune_unused import _objection as _objection
from ..prune_unused import _counts_with as _counts_with
from ..prune_unused import _without_relocated as _without_relocated
from ..prune_unused import unused_entries as unused_entries
