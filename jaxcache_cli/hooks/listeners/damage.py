"""Deals with the damaged entries that a lookup met, once it is known what became of them."""

from __future__ import annotations

from ..caches.base import HookedCache
from ..request import Damage, Request


def deal_with_damage(cache: HookedCache, request: Request) -> None:
    """Also after a request that was interrupted, which no listener hears of."""
    for damage in request.damage:
        cache.warn_of_damage(damage, _sequel(cache, request, damage))


def _sequel(cache: HookedCache, request: Request, damage: Damage) -> str:
    if damage.found_in == "remote":
        if request.outcome == "stored" and not request.is_hit:
            return "A new one is being uploaded in its place."
        return f"`jaxcache verify --fix --dir {cache.settings.remote}` removes it."
    if damage.found_in == "elsewhere":
        return "It was not used."
    # One that nothing has replaced would be found again on every run.
    if cache.discard_damaged(damage.key):
        return "It was removed."
    return "`jaxcache verify --fix` removes it." if damage.key in cache.damaged else "It was replaced."
