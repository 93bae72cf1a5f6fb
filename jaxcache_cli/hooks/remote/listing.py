# FORWARD
# ruff: noqa
from .client import _LONGEST_LISTING_SECONDS as _LONGEST_LISTING_SECONDS
from .client import SharedListing as SharedListing
