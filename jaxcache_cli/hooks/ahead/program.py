# FORWARD
# ruff: noqa
from ..prefetch.load_list_store import _OPTION_WITH_VALUE as _OPTION_WITH_VALUE
from ..prefetch.load_list_store import _forks as _forks
from ..prefetch.load_list_store import _count_fork as _count_fork
from ..prefetch.load_list_store import ProgramId as ProgramId
from ..prefetch.load_list_store import started_with as started_with
from ..prefetch.load_list_store import is_our_worker as is_our_worker
from ..prefetch.load_list_store import _name_and_home as _name_and_home
from ..prefetch.load_list_store import identify_program as identify_program
