# FORWARD
# ruff: noqa
from .importing import NO_RECORD as NO_RECORD
from .importing import Skipped as Skipped
from .importing import Rekeying as Rekeying
from .importing import plan_rekeying as plan_rekeying
from .importing import EntryImporter as EntryImporter
from .importing import describe_destination as describe_destination
