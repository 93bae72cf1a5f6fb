"""The files of direct mode are checked, and bounded."""

from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.sidecars import shortcuts
from jaxcache_cli.store.sidecars.shortcuts import ShortcutName, Shortcuts, seal, unseal


def named(time_ns, function=0, call=0, stage="confirmed"):
    return ShortcutName(f"{function:016x}", f"{call:016x}", time_ns, stage, "a" * 64, f"{function:016x}")


def filled(tmp_path, names):
    place = Shortcuts(FolderStore(str(tmp_path)))
    for name in names:
        place.add(name, seal(name, b"{}"))
    return place


def test_no_changed_byte_passes_and_a_candidate_cannot_be_renamed_into_use(tmp_path):
    place = filled(tmp_path, [name := named(1, stage="candidate")])
    data = place.read(name)
    assert unseal(data) == b"{}"
    for at in range(len(data)):
        assert not shortcuts.is_sound(name, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert not shortcuts.is_sound(named(1), data)


def test_the_newest_are_kept_within_each_bound(tmp_path, monkeypatch):
    one_call, many_calls = [named(at) for at in range(20)], [named(100 + at, 1, at) for at in range(70)]
    place = filled(tmp_path, one_call + many_calls)
    place.trim()
    assert place.every_name()[::-1] == one_call[-16:] + many_calls[-64:]
    monkeypatch.setattr(shortcuts, "MAX_BYTES", 3 * len(place.read(one_call[-1])))
    place.trim()
    assert place.every_name()[::-1] == many_calls[-3:]


def test_a_later_versions_file_is_left_alone(tmp_path):
    place = filled(tmp_path, [named(1)])
    (later := tmp_path / Shortcuts.folder / str(named(2)).replace(".v2", ".v3")).write_text("later")
    place.remove_useless([])
    assert list(later.parent.iterdir()) == [later]
