import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcache_cli.projects import Project
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.sidecars import usage_notes
from jaxcache_cli.store.sidecars.usage_notes import CacheUser, UsageNotes, merged, short_hash

from ...support import make_key


def user(number):
    return CacheUser(Project(None, f"/gone/{number}"), "machine")


@pytest.fixture
def notes(project):
    return UsageNotes(FolderStore(str(project.cache)))


def test_writers_and_mergers_lose_nothing_and_stay_bounded(project, notes):
    hashes, chance = [short_hash(project.add()) for _ in range(60)], random.Random(1)
    uses = [(user(chance.randrange(3)), frozenset(chance.sample(hashes, 2))) for _ in range(150)]

    def use(note):
        notes.note_use(*note)
        return note[1] <= merged(notes.read_all())[note[0]]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, uses))
    assert merged(notes.read_all()) == merged(uses)
    assert len(notes.every_name()) <= 3 * (usage_notes.MAX_FOR_A_USER + 4)


def test_a_prune_forgets_the_entries_that_are_gone(project, notes):
    kept, pruned = project.add(), project.add()
    for key in (kept, pruned, make_key("jit_never_stored", 0)):
        notes.note_use(user(0), [short_hash(key)])
    project.cli("prune", pruned)
    assert [note.hashes for note in notes.read_all()] == [{short_hash(kept)}]


def test_an_entry_of_a_forgotten_project_is_not_anothers_alone(project, notes, monkeypatch):
    monkeypatch.setattr(usage_notes, "MAX_USERS", 8)
    shared, own = project.add(), project.add()
    os.utime(project.cache / notes.folder / str(notes.note_use(user(0), [short_hash(shared)])), (1, 1))
    for number in range(1, 30):
        notes.note_use(user(number), [short_hash(project.add())])
    notes.note_use(user("last"), map(short_hash, (shared, own)))
    assert len(notes.every_name()) <= 9
    assert project.json("prune", "--project", "last")["removed"] == [own]


def test_a_damaged_note_is_passed_by_and_written_again(project, notes):
    key = project.add()
    path = project.cache / notes.folder / str(notes.note_use(user(0), [short_hash(key)]))
    path.write_bytes(path.read_bytes()[:20])
    assert [row["project"] for row in project.json("ls", "--by", "project")["projects"]] == [None]
    notes.note_use(user(0), [short_hash(key)])
    assert [row["project"] for row in project.json("ls", "--by", "project")["projects"]] == ["0"]


def test_a_project_that_runs_on_many_machines_is_not_forgotten(project, notes, monkeypatch):
    monkeypatch.setattr(usage_notes, "MAX_USERS", 8)
    for number in range(30):
        notes.note_use(CacheUser(Project("app", f"/job/{number}"), f"node {number}"), [short_hash(project.add())])
    assert len(notes.every_name()) <= 9 and len(project.json("prune", "--project", "app")["removed"]) == 30
