"""Builds the next run's load list out of what this run asks for."""

from __future__ import annotations

from ...debug import swallowing
from ...errors import JaxCacheError
from ...formats import entry, options
from ...keys.names import module_of
from ...keys.rekey import portable_id_of
from ...store.remote import ALIAS_LENGTH
from ...store.sidecars.load_lists import MAX_ITEMS, LoadList, LoadListItem
from ..cache import LEFT_TO_ANOTHER, FolderCache
from ..jax import jax_patterns, mlir, versions
from ..request import Request

MAX_FAILURES = 3

_WORTH_SAVING_SECONDS = 0.5

Placement = tuple[tuple[int, ...], bytes]


def portable_name(cache: FolderCache, request: Request) -> str | None:
    if known := request.call.shortcut_key:
        return known.portable
    hashed = cache.recorder.components(request)
    return portable_id_of(request.key, hashed.module_digest, hashed.others)[:ALIAS_LENGTH] if hashed else None


def is_path_hashed(request: Request) -> bool:
    if known := request.call.shortcut_key:
        return known.is_path_hashed
    return options.cache_path(request.call.keys[request.key].components.others["compile_options"]) is not None


def placement(cache: FolderCache, request: Request) -> Placement:
    """The devices and the options that JAX is about to load it with. A key leaves some of each out."""
    call = request.call
    devices = call.keys[request.key].devices if call.load_devices is None else call.load_devices
    given = call.options.SerializeAsString()
    # One list serves all ranks of a job.
    shared = options.as_on_later_ranks(given) if cache.job else given
    return tuple(device.id for device in devices), shared


def has_our_keys(cache: FolderCache, load_list: LoadList) -> bool:
    return load_list.has_keys_for(cache.location.spelled, versions.stock_codec())


class LoadListBuilder:
    def __init__(self, cache: FolderCache, last: LoadList | None) -> None:
        self._cache = cache
        self._last = last.with_options_for(cache.location.spelled) if last and has_our_keys(cache, last) else None
        self._known = {item.key: item for item in self._last.items} if self._last else {}
        self._is_path_hashed = bool(last and last.is_path_hashed)
        self.items: dict[str, LoadListItem] = {}
        self._saved_seconds = self._unsaved_seconds = 0.0

    def add(self, request: Request, devices: tuple[int, ...], compile_options: bytes) -> LoadListItem | None:
        """List a request and return its item, if the same request could hit next time."""
        served = request.served
        is_stored = request.outcome == "stored" or request.store_result == LEFT_TO_ANOTHER
        if request.unserved or request.stored_as or not request.has_reached_store or not (served or is_stored):
            return None
        found_as = served.entry.key if served and served.entry.found_in == "cache" and not is_stored else request.key
        if known := self._known.get(request.key):
            item = known._replace(entry=found_as, devices=devices, options=compile_options, is_carried=False)
        elif len(self.items) < MAX_ITEMS and (portable := portable_name(self._cache, request)):
            size, is_loadable = _size(request), _is_loadable(request)
            item = LoadListItem(request.key, found_as, portable, size, devices, compile_options, is_loadable)
            self._is_path_hashed = is_path_hashed(request)
            self._unsaved_seconds += request.compile_seconds or request.load_seconds
        else:
            return None
        self.items[request.key] = item
        return item

    def has_news(self) -> bool:
        return bool(self.items.keys() - self._known.keys())

    def is_worth_saving(self) -> bool:
        """Whether to save now, since a long job is seldom left to exit. Each save waits for half as much news again."""
        return self._unsaved_seconds >= max(_WORTH_SAVING_SECONDS, self._saved_seconds / 2)

    def has_used_most_of(self, guessed: LoadList) -> bool:
        asked = {item.portable for item in self.items.values()}
        return sum(item.size if item.portable in asked else -item.size for item in guessed.items) >= 0

    def take_list(self, failures: int, *, is_complete: bool) -> LoadList:
        self._saved_seconds, self._unsaved_seconds = self._saved_seconds + self._unsaved_seconds, 0.0
        self._measure_what_others_stored()
        measured = (item for item in self.items.values() if item.size)
        items = [*measured, *([] if is_complete else self._still_to_come())]
        path, codec = options.as_hashed(self._cache.location.spelled), versions.stock_codec() or ""
        return LoadList(path, self._is_path_hashed, codec, failures, tuple(items[:MAX_ITEMS]))

    def _measure_what_others_stored(self) -> None:
        for item in [item for item in self.items.values() if not item.size]:
            with swallowing(JaxCacheError, OSError):
                if data := self._cache.entries.load(item.entry):
                    self.items[item.key] = item._replace(size=_plain_size(data))

    def _still_to_come(self) -> list[LoadListItem]:
        """The last list's items not yet asked for. Each gets one more run, unless its function has a new key."""
        changed = {module_of(key) for key in self.items.keys() - self._known.keys()}
        unasked = (item for key, item in self._known.items() if key not in self.items and not item.is_carried)
        return [item._replace(is_carried=True) for item in unasked if module_of(item.key) not in changed]


def _plain_size(data: bytes) -> int:
    return entry.declared_size(data) or entry.measure(lambda: [data])


def _size(request: Request) -> int:
    """The entry's size when decompressed. Zero where another rank stores it, which may not have happened yet."""
    if request.served:
        return request.served.contents.size
    return (request.call.plain_size or _plain_size(request.compiled)) if request.compiled else 0


def _is_loadable(request: Request) -> bool:
    if request.call.shortcut_key:
        return True  # Direct mode refuses any other.
    # The compiler may have changed the module since its record was made.
    text = request.record.text if request.record else mlir.module_text(request.call.keys[request.key].module)
    return bool(text) and not request.call.callbacks and jax_patterns.has_only_jaxs_own_calls(text)
