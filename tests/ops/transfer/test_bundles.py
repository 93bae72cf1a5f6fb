import hashlib
import io
import json
import random
import shutil
import tarfile

import pytest

from jaxcache_cli import JaxCacheError
from jaxcache_cli.keys.rekey import Destination
from jaxcache_cli.ops.transfer import relocate as relocation
from jaxcache_cli.store.bundle import open_bundle
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.store.parallel import no_progress

from ...support import DAY, Project, backdate, make_key, snapshot


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("filled"))
    project.program()
    project.hooked()
    project.unrecorded = project.add("jit_stock")
    project.cli("pin", "step")
    project.cli("pack", "-o", "bundle.tar")
    return project


@pytest.fixture
def copy(filled, project):
    shutil.copytree(filled.cache, project.cache)
    project.program()
    return project


@pytest.mark.jax
def test_a_bundle_is_a_plain_tar_with_digests_and_the_same_cache_gives_the_same_bytes(filled, copy):
    backdate(copy.entry("step"), DAY)
    copy.cli("pack", "-o", "again.tar")
    assert (copy.root / "again.tar").read_bytes() == (filled.root / "bundle.tar").read_bytes()
    with tarfile.open(copy.root / "again.tar") as archive:
        assert json.load(archive.extractfile("manifest.json"))["version"] == 1
        digests = dict(line.split()[::-1] for line in archive.extractfile("SHA256SUMS").read().decode().splitlines())
        assert len(digests) == 6
        assert all(
            hashlib.sha256(archive.extractfile(name).read()).hexdigest() == digest for name, digest in digests.items()
        )


def test_unpack_merges_keeps_pins_and_lists_what_it_could_not_rekey(filled, project):
    own = project.add("jit_own")
    arguments = ["unpack", filled.root / "bundle.tar", "--codec", "zlib", "--for", "/app/cache"]
    result = project.json(*arguments)
    assert (result["entries"], result["rekeyed"], result["skipped"]) == (3, 2, 1) and own in project.stored()
    assert result["problems"][0]["key"] == filled.unrecorded and "under the hooks" in result["problems"][0]["reason"]
    assert [row["module"] for row in project.json("ls")["entries"] if row["pinned"]] == ["jit_step"]
    assert ("/app/cache" in project.cli("explain", "step").stdout) == project.python.hashes_path
    project.entry("scale").write_bytes(b"damaged")
    assert project.json(*arguments)["already_present"] == 2 and project.json("verify", "--deep")["problems"] == []


def test_pack_leaves_out_what_is_damaged_and_recipes_are_not_unpacked(copy):
    copy.entry("scale").write_bytes(b"damaged")
    result = copy.json("pack", "-o", "b.tar")
    assert (result["entries"], result["skipped"]) == (2, 1)
    assert copy.json("pack", "-o", "r.tar", "--recipes-only")["entries"] == 2
    assert "warm --from" in copy.fails("unpack", "r.tar")
    assert "cannot write nowhere/b.tar" in copy.fails("pack", "-o", "nowhere/b.tar")


def test_any_cut_or_altered_byte_is_refused(filled, project):
    data, rng, path = (filled.root / "bundle.tar").read_bytes(), random.Random(3), project.root / "bad.tar"
    places = [0, len(data) - 1, len(data) - 1024, *(rng.randrange(len(data)) for _ in range(300))]
    for at in places:
        for bad in (data[:at], data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(JaxCacheError), open_bundle(str(path)):
                pass
    path.write_bytes(data[:-3000])
    assert "cut short or altered" in project.fails("unpack", path) and not project.cache.exists()


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("../escaped", tarfile.REGTYPE, "outside the cache"),
        ("entries/../../escaped", tarfile.REGTYPE, "outside the cache"),
        (f"entries/{make_key('jit_f', 0)}-cache", tarfile.SYMTYPE, "is a link"),
        (f"entries/{make_key('jit_f', 0)}-cache", tarfile.LNKTYPE, "is a link"),
        ("manifest.json", tarfile.REGTYPE, "format version 2"),
    ],
)
def test_links_escapes_and_newer_bundles_are_refused(filled, project, name, kind, words):
    content = json.dumps({"format": "jaxcache-bundle", "version": 2}).encode() * (kind == tarfile.REGTYPE)
    added = tarfile.TarInfo(name)
    added.type, added.linkname, added.size = kind, "manifest.json", len(content)
    with tarfile.open(filled.root / "bundle.tar") as good, tarfile.open(project.root / "bad.tar", "w") as bad:
        for member in good:
            bad.addfile(member, good.extractfile(member)) if member.name != name else None
            bad.addfile(added, io.BytesIO(content)) if member.name == "manifest.json" else None
    assert words in project.fails("unpack", "bad.tar")
    assert not project.cache.exists() and not (project.root / "escaped").exists()


@pytest.mark.jax
def test_relocate_keeps_old_keys_pins_and_last_use(filled, copy):
    for path in copy.cache.glob("*-atime"):
        path.write_bytes((10**18).to_bytes(8, "little"))
    for path in copy.cache.glob("*-cache"):
        backdate(path, DAY)
    old, before = copy.stored(), snapshot(copy.cache)
    lacking = copy.without("zstandard")
    plan = copy.json("relocate", "--codec", "zlib", "--dry-run")
    assert snapshot(copy.cache) == before
    assert copy.json("relocate", "--codec", "zlib") == plan | {"dry_run": False}
    assert (plan["rekeyed"], [row["key"] for row in plan["skipped"]]) == (2, [filled.unrecorded])
    assert set(old) < set(copy.stored())
    assert {row["last_used"] for row in copy.json("ls")["entries"]} == {"2001-09-09T01:46:40Z"}
    for key in old:
        (copy.cache / f"{key}-atime").write_bytes((11 * 10**17).to_bytes(8, "little"))
    moved = copy.json("relocate", "--codec", "zlib", "--move")
    assert {row["last_used"][:4] for row in copy.json("ls")["entries"]} == {"2004"}
    assert (moved["rekeyed"], moved["removed"], len(copy.stored())) == (0, 2, 3)
    assert [path.name for path in copy.cache.glob(".jaxcache/pins/*")] == [
        copy.entry("step").name.removesuffix("-cache")
    ]
    assert copy.stock(env=lacking).score == (2, 2)


def test_an_interrupted_move_loses_nothing_and_can_be_run_again(copy):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    old, cache, target = copy.stored(), LocalEntryStore(str(copy.cache)), Destination("elsewhere", "zlib", "zlib")
    with pytest.raises(KeyboardInterrupt):
        relocation.relocate(cache, target, move=True, dry_run=False, progress=interrupt)
    assert set(old) < set(copy.stored())
    assert relocation.relocate(cache, target, move=True, dry_run=False, progress=no_progress).removed == 2
    assert copy.json("verify", "--deep")["checked"] == 3
