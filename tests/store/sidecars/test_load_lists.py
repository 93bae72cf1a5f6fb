"""How load lists are kept, carried and removed."""

import random
import zlib

import pytest

from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.bundle import open_bundle
from jaxcache_cli.store.opening import open_entries
from jaxcache_cli.store.sidecars import load_lists
from jaxcache_cli.store.sidecars.load_lists import LoadList, LoadListItem, LoadListName, LoadLists, decode, most_apt

from ...support import make_key

PROGRAM, HERE, THERE = "a" * 32, "0" * 8, "1" * 8


def listing(*keys):
    return LoadList(
        "cache", True, "zstd", 0, tuple(LoadListItem(key, key, key[-32:], 9, (0,), b"", True) for key in keys)
    )


def keys_in(lists):
    return [[item.key for item in found.items] for found in lists.values()]


def test_a_list_replaces_only_older_ones_of_its_program_and_home(any_remote):
    lists, first, second = LoadLists(open_entries(any_remote.url).store), listing(make_key("jit_f", 1)), listing()
    for name, load_list in [((1, HERE), second), ((3, HERE), first), ((2, HERE), second), ((4, THERE), second)]:
        lists.add(LoadListName(PROGRAM, *name), load_list)
    lists.add(LoadListName("b" * 32, 5, HERE), second)
    names = lists.names(PROGRAM)
    assert [name.time_ns for name in names] == [4, 3] and lists.read(most_apt(names, HERE)) == first
    assert most_apt(names, "2" * 8).home == THERE


def test_the_oldest_go_and_another_versions_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(load_lists, "MAX_LISTS", 2)
    lists = LoadLists(store := FolderStore(str(tmp_path)))
    store.write(newer := f"{LoadLists.folder}/{LoadListName(PROGRAM, 0, HERE)}0", b"?")
    for number in range(4):
        lists.add(LoadListName(PROGRAM, number, str(number) * 8), listing())
    lists.trim()
    assert [name.time_ns for name in lists.every_name()] == [3, 2] and store.read(newer) == b"?"


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_list_is_no_list(seed):
    chance, whole = random.Random(seed), listing(make_key("jit_f", 1))
    data = whole.encode()
    for at in chance.sample(range(len(data)), 50):
        assert decode(data[:at]) is None
        assert decode(data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]) in (None, whole)


@pytest.mark.parametrize("change", [(b'"jit_f', b'"../jit_f'), (b'"options":0', b'"options":1'), (b'[""]', b'["x"]')])
def test_nor_is_one_that_makes_no_sense(change):
    assert decode(zlib.compress(zlib.decompress(listing(make_key("jit_f", 1)).encode()).replace(*change))) is None


def test_a_list_names_only_the_entries_that_it_is_shipped_with_and_goes_with_the_last(project):
    keys = [project.add("jit_public"), project.add("jit_secret")]
    here, there = (LoadLists(FolderStore(str(place))) for place in (project.cache, project.root / "shared"))
    here.add(LoadListName(PROGRAM, 10, HERE), listing(*keys))
    project.cli("pack", "-o", "bundle", "--module", "public"), project.cli("push", "shared", "--module", "public")
    with open_bundle(str(project.root / "bundle")) as bundle:
        assert keys_in(bundle.sidecars()[LoadLists]) == keys_in(there.every()) == [keys[:1]]
    project.cli("push", "shared"), project.cli("prune", "secret")
    assert keys_in(there.every()) == keys_in(here.every()) == [keys]
    project.cli("prune", "public")
    assert here.every() == {}
