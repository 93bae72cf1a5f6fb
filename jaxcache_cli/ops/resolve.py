"""Finds what a command's arguments name: the cache of --dir, and the entries of a KEY."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable

from ..errors import JaxCacheError, MissingError
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, SHORT_HASH, entry_key, hash_of, is_key, lambda_spellings, module_of
from ..settings import Location, is_url, locate
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.local import LocalEntryStore
from ..store.opening import local_entries, open_entries
from ..words import listing

_LISTED = 6


def open_cache(location: Location, *, may_be_missing: bool = False) -> EntryStore:
    """The cache at that place, if it can be read. This never creates anything."""
    cache = open_entries(location.place)
    try:
        cache.store.check()
    except MissingError:
        if not may_be_missing:
            raise MissingError(
                f"there is no cache at {location.spelled} (the path is from {location.origin}). "
                "Pass --dir, or fill it with `jaxcache run -- CMD`."
            ) from None
    return cache


def open_local(location: Location, what: str, *, may_be_missing: bool = False) -> LocalEntryStore:
    if (cache := local_entries(location.place)) is None:
        raise JaxCacheError(f"{what} needs a local directory, and {location.place} is a URL. Pass --dir.")
    open_cache(location, may_be_missing=may_be_missing)
    cache.require_known_format()
    return cache


def _bare(text: str) -> str:
    return text.removesuffix(ENTRY_SUFFIX).removesuffix(ATIME_SUFFIX)


def _modules_named(modules: Collection[str], name: str) -> list[str]:
    """The modules that a name means. An exact name wins, so that `jit_f` does not also mean `jit_jit_f`."""
    names = lambda_spellings(name) or (name,)
    prefixed = [f"{prefix}_{name}" for prefix in ("jit", "pjit", "pmap") for name in names]
    return [name] if name and name in modules else [module for module in prefixed if module in modules]


def _keys(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(entry_key, names))))


def _matching_keys(cache: EntryStore, text: str) -> list[str]:
    """The keys that the text means, as a key, a prefix of a hash or a module's name."""
    module, _, digits = _bare(text).rpartition("-")
    is_hash = re.fullmatch(r"[0-9a-fA-F]{4,64}", digits) is not None
    digits = digits.lower()
    if is_key(f"{module}-{digits}") and cache.has(f"{module}-{digits}"):
        return [f"{module}-{digits}"]
    names = cache.names_by_module("" if is_hash else text.strip("<>"))
    searched = (_modules_named(names, module) if module else names) if is_hash else ()
    containing = _keys(name for found in searched for name in names[found] if digits in name)
    by_hash = [key for key in containing if hash_of(key).startswith(digits)]
    by_module = _keys(name for found in _modules_named(names, text) for name in names[found])
    if len(by_hash) > 1 or (by_hash and by_module):
        shown = len(digits) + SHORT_HASH
        candidates = [f"{module_of(key)}-{hash_of(key)[:shown]}" for key in sorted({*by_hash, *by_module})]
        listed = listing(candidates, ", ", _LISTED)
        raise JaxCacheError(f"{text!r} is ambiguous. It could be {listed}. Give more of the hash.")
    if not by_hash and not by_module:
        raise MissingError(f"no entry in {cache.place} matches {text!r}. {_suggestion(cache, text)}")
    return by_hash or by_module


def _suggestion(cache: EntryStore, text: str) -> str:
    import difflib

    if re.fullmatch(r"[0-9a-fA-F]{1,3}", text):
        return "A hash needs at least 4 digits."
    modules = {module.removeprefix("jit_") for module in map(module_of, cache.keys())}
    wanted = (module_of(_bare(text)) if is_key(_bare(text)) else text).removeprefix("jit_")
    near = difflib.get_close_matches(wanted, modules, 3) or sorted(m for m in modules if wanted and wanted in m)[:3]
    return f"Did you mean {' or '.join(near)}?" if near else "`jaxcache ls` shows what there is."


def _split_path(text: str) -> tuple[Location, str]:
    folder, _, name = text.rpartition("/")
    if not is_url(text) and not os.path.lexists(locate(text).spelled):
        raise MissingError(f"{text!r} has a path separator, so it is not a key, and there is no such file.")
    if not is_key(_bare(name)):
        raise JaxCacheError(f"{text} is not named as an entry is. Give a key, or the path of a `...-cache` file.")
    return locate(folder or "/", "the KEY"), name


def resolve_all(cache: EntryStore, texts: Iterable[str]) -> list[Entry]:
    """The entries to act on. A module's name means all its entries, and a path must lead into this cache."""
    keys: list[str] = []
    for text in texts:
        if "/" in text:
            location, text = _split_path(text)
            if location.place != cache.place:
                raise JaxCacheError(f"{text} is in {location.place}, not in {cache.place}. Pass that as --dir.")
        keys += _matching_keys(cache, text)
    return list(filter(None, map(cache.find, dict.fromkeys(keys))))


def resolve_in(cache: EntryStore, text: str) -> Entry:
    """The one entry to read. A module's name means its most recently used entry."""
    entries = list(filter(None, map(cache.find, _matching_keys(cache, text))))
    if not entries:
        raise MissingError(f"the entry for {text!r} has just been removed, or is not a plain file.")
    return max(entries, key=lambda entry: entry.last_used_ns)


def cache_of(location: Location, text: str) -> tuple[EntryStore, str]:
    """The cache that a KEY is in, and the KEY less its path. For commands that only read, that may be any cache."""
    if "/" not in text and is_key(_bare(text)) and os.path.isfile(text):
        text = f"./{text}"
    if "/" in text:
        location, text = _split_path(text)
    return open_cache(location), text


def completions(cache: EntryStore, typed: str) -> list[str]:
    keys = cache.keys()
    names = {name for module in set(map(module_of, keys)) for name in (module, module.removeprefix("jit_"))}
    if typed:
        names.update(hash_of(key)[: max(12, len(typed))] for key in keys if hash_of(key).startswith(typed.lower()))
    if "-" in typed:
        names.update(keys)
    return sorted(name for name in names if name.lower().startswith(typed.lower()) and name.isprintable())[:500]
