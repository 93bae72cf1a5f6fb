# FORWARD
# ruff: noqa
from . import DirectFunction as DirectFunction
from . import RunReport as RunReport
from . import build_report as build_report
from . import count_misses as count_misses
from . import describe_group as describe_group
from . import describe_hit as describe_hit
from . import describe_run as describe_run
from . import describe_saving as describe_saving
from . import describe_split as describe_split
from . import findings_of as findings_of
from . import group_misses as group_misses
from . import on_ranks as on_ranks
from . import tally as tally
from . import typical_miss as typical_miss
from . import unreached_ranks as unreached_ranks
