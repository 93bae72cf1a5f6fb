"""`unpack`."""

from __future__ import annotations

import contextlib

from ...errors import FormatError, JaxCacheError, UnsupportedError
from ...keys.rekey import Destination
from ...store.bundle import Bundle
from ...store.local import LocalEntryStore
from ...store.parallel import Progress
from . import shortcuts
from .adopt import Adopter, Skipped, plan_rekeying
from .load_lists import ListAdopter
from .pack import BundleResult


def check_unpackable(bundle: Bundle, path: str) -> None:
    if bundle.is_recipes_only:
        raise JaxCacheError(
            f"{path} holds recipes only, and no executables. Compile them with `jaxcache warm --from {path}`."
        )


def unpack(bundle: Bundle, cache: LocalEntryStore, destination: Destination, progress: Progress) -> BundleResult:
    result, lists = BundleResult(), ListAdopter(bundle.load_lists(), destination)
    cache.folder.make_folder()
    with contextlib.closing(Adopter(cache, destination)) as adopter:
        for done, (key, name) in enumerate(bundle.entry_names.items(), 1):
            try:
                planned = plan_rekeying(key, bundle.record(key), destination)
                codec = adopter.codec_here(planned.key)
                if codec and (planned.obstacle or codec == destination.codec):
                    result.already_present += 1
                else:
                    adopter.adopt(planned, name, bundle.reader(key))
                    result.rekeyed += planned.key != key
            except (FormatError, UnsupportedError) as error:
                result.problems.append(Skipped(key, f"not unpacked: {error}"))
                continue
            lists.note(key, planned)
            if key in bundle.pinned:
                cache.set_pinned(planned.key, True)
            result.entries += 1
            result.problems += [Skipped(key, f"not rekeyed: {planned.obstacle}")] if planned.obstacle else []
            progress(done, len(bundle.entry_names))
    lists.deliver(cache)
    shortcuts.deliver(bundle.shortcuts(), cache)
    return result
