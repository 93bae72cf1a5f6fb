# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..distributed.peer_transfer import Fetch as Fetch
from ..distributed.peer_transfer import EntrySender as Lender
