# FORWARD
# ruff: noqa
from ..prefetch.guesses import UNLISTED_TO_GIVE_UP as UNLISTED_TO_GIVE_UP
from ..prefetch.guesses import MOST_LARGE_AHEAD as MOST_LARGE_AHEAD
from ..prefetch.guesses import UNPROVEN_BYTES as UNPROVEN_BYTES
from ..prefetch.guesses import _READ_PER_BYTE as _READ_PER_BYTE
from ..prefetch.guesses import _FEW_MAPPINGS as _FEW_MAPPINGS
from ..prefetch.guesses import _SMALL_BYTES as _SMALL_BYTES
from ..prefetch.guesses import Guess as Guess
from ..prefetch.guesses import GuessQueue as GuessQueue
