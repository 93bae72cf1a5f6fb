# FORWARD
# ruff: noqa
from ..index import _FILE as _FILE
from ..index import _CHECKSUM_BYTES as _CHECKSUM_BYTES
from ..index import _MAX_BYTES as _MAX_BYTES
from ..index import _IndexRow as _IndexRow
from ..index import _checksum as _checksum
from ..index import _is_stable as _is_stable
from ..index import Index as Index
