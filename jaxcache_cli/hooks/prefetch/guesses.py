"""Which guess to prepare next, and which to give up. It has no thread or lock of its own."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ...keys.names import module_of
from ...store.sidecars.load_lists import LoadListItem
from ..memory_limits import LOADED_PER_BYTE
from ..request import Candidate

UNLISTED_TO_GIVE_UP = 8
MOST_LARGE_AHEAD = 3
UNPROVEN_BYTES = 4 << 20
"""The most that is held unless the program's last request was on the list. It may be running another configuration."""

_READ_PER_BYTE = 2
_FEW_MAPPINGS = 12
_SMALL_BYTES = 256 << 10


@dataclass(eq=False)
class Guess:
    """An entry on the last run's list, which this run may ask for too."""

    name: str
    """What a request for it is known by."""
    item: LoadListItem
    position: int
    is_to_load: bool
    """Whether to load it, or only read and decompress it."""
    found: Candidate | None = None
    mappings: int = 0
    """The memory mappings that it takes, once it is loaded."""

    @property
    def module(self) -> str:
        return module_of(self.item.key)

    @property
    def is_large(self) -> bool:
        """Whether it is loaded, and larger than the executables of JAX's own operations."""
        return self.mappings > _FEW_MAPPINGS or (self.mappings > 0 and self.item.size > _SMALL_BYTES)

    @property
    def cost(self) -> int:
        return self.item.size * (LOADED_PER_BYTE if self.is_to_load else _READ_PER_BYTE)


class GuessQueue:
    def __init__(self, guesses: list[Guess], budget: int) -> None:
        self.budget = budget
        self._pending = {guess.name: guess for guess in guesses}
        self._held: dict[str, Guess] = {}
        """Those prepared, and the one that is being prepared. To drop one from here is to free it."""
        self._positions = {guess.name: guess.position for guess in guesses}
        keys = Counter(guess.module for guess in guesses)
        self._only_one_of = {guess.module: guess.name for guess in guesses if keys[guess.module] == 1}
        self._position = -1
        self._unlisted = 0
        """How many requests in a row were not on the list."""
        self._is_paused = False

    def __bool__(self) -> bool:
        return bool(self._pending or self._held)

    def upcoming(self) -> list[Guess]:
        """The pending guesses, from where the program is. What it has passed over comes last."""
        return sorted(self._pending.values(), key=lambda guess: guess.position < self._position)

    def start_next(self) -> Guess | None:
        """The next guess to prepare. None while there is no room for it, or no sign that it will be wanted."""
        while self._pending and self._unlisted < UNLISTED_TO_GIVE_UP and not self._is_paused:
            ahead = (guess for guess in self._pending.values() if guess.position > self._position)
            guess = next(ahead, None) or next(iter(self._pending.values()))
            guess.is_to_load &= guess.cost <= self.budget
            if guess.cost > self.budget:
                del self._pending[guess.name]
                continue
            if not self._can_hold(guess):
                if guess.position > self._position:
                    self._held = {name: held for name, held in self._held.items() if held.position > self._position}
                if not self._can_hold(guess):
                    return None
            self._held[guess.name] = self._pending.pop(guess.name)
            return guess
        return None

    def _can_hold(self, guess: Guess) -> bool:
        cost, size, large = guess.cost, guess.item.size, 0
        for each in self._held.values():
            cost, size, large = cost + each.cost, size + each.item.size, large + each.is_large
        is_proven = self._position >= 0 and not self._unlisted
        return cost <= self.budget and large < MOST_LARGE_AHEAD and (is_proven or size <= UNPROVEN_BYTES)

    def let_go(self) -> None:
        """Free all that is held. It is prepared again once the program has asked for something on the list."""
        again = (replace(each, found=None, mappings=0) for each in self._held.values())
        waiting = sorted((*again, *self._pending.values()), key=lambda guess: guess.position)
        self._pending, self._held, self._is_paused = {guess.name: guess for guess in waiting}, {}, True

    def unload(self) -> None:
        """Free the executables that are held, and load no more."""
        self._held = {name: held for name, held in self._held.items() if not held.mappings}
        for guess in self._pending.values():
            guess.is_to_load = False

    def note_request(self, name: str, module: str) -> None:
        """Follow the program to its first request for a name."""
        if name in self._positions:
            self._position, self._unlisted, self._is_paused = self._positions[name], 0, False
            return
        self._unlisted += 1
        self.remove(self._only_one_of.get(module, ""))  # The function has changed.
        if self._unlisted >= UNLISTED_TO_GIVE_UP:
            self._held.clear()

    def remove(self, name: str) -> Guess | None:
        """Drop a guess, and return it if it was held."""
        self._pending.pop(name, None)
        return self._held.pop(name, None)
