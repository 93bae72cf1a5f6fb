# FORWARD
# ruff: noqa
from .listing import ATIME_BYTES as ATIME_BYTES
from .listing import _ATIME_READ_BYTES as _ATIME_READ_BYTES
from .listing import _COPY_SLACK_NS as _COPY_SLACK_NS
from .listing import _FUTURE_SLACK_NS as _FUTURE_SLACK_NS
from .listing import _TEMPORARY_NAME as _TEMPORARY_NAME
from .listing import _parse_atime as _parse_atime
from .listing import FolderListing as FolderListing
