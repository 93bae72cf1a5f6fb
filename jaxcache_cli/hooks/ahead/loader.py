# FORWARD
# ruff: noqa
from ..prefetch.loader import LOADING_PLATFORMS as LOADING_PLATFORMS
from ..prefetch.loader import IDLE_SECONDS as IDLE_SECONDS
from ..prefetch.loader import _LONGEST_LOAD_SECONDS as _LONGEST_LOAD_SECONDS
from ..prefetch.loader import _TRIM_AFTER_BYTES as _TRIM_AFTER_BYTES
from ..prefetch.loader import _MEASURE_AFTER_BYTES as _MEASURE_AFTER_BYTES
from ..prefetch.loader import _MAPPINGS_FOR_ONE_COUNT as _MAPPINGS_FOR_ONE_COUNT
from ..prefetch.loader import _loading as _loading
from ..prefetch.loader import _running as _running
from ..prefetch.loader import Loader as Loader
from ..prefetch.loader import _processor_seconds as _processor_seconds
from ..prefetch.loader import _before_fork as _before_fork
from ..prefetch.loader import _after_fork as _after_fork
from ..prefetch.loader import _in_child as _in_child
