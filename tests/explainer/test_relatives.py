"""Which earlier key a miss is compared with."""

import pytest

from jaxcache_cli.explainer.function_identity import display_name, display_source, same_function
from jaxcache_cli.explainer.relatives import RelativeSearch, Requester

from .notes import evidence_of, note_of, notes_of

# The sweep calls f on the shapes (1, 9), (2, 9) and (3, 3), then on (4, 9), then after an edit on (1, 9) and (2, 9).
RUNS = ("first", "second", "edited")


def nearest_in_sweep(cache, run, number, function="f", rank=0):
    """The run and the place in it of the relative that is chosen."""
    earlier = {name: notes_of(f"sweep/{name}", function) for name in RUNS[: RUNS.index(run) + 1]}
    own = earlier[run]
    evidence = evidence_of(cache, [note for name in earlier if name != run for note in earlier[name]], own)
    requester = Requester(own[number].header["seen"]["first"], run, rank)
    relative = RelativeSearch(evidence, own[number], requester).nearest()
    places = {note.key: (name, place) for name, notes in earlier.items() for place, note in enumerate(notes)}
    return relative and places[relative.key]


@pytest.mark.parametrize(
    ("run", "number", "expected"),
    [
        pytest.param("first", 0, None, id="later keys are no relatives"),
        pytest.param("first", 1, ("first", 0), id="one of its own run"),
        pytest.param("first", 2, ("first", 1), id="the latest among equals"),
        pytest.param("second", 0, ("first", 1), id="one change beats a later two"),
        pytest.param("edited", 0, ("first", 0), id="the same call before an edit"),
        pytest.param("edited", 1, ("first", 1), id="an edit, and not the first shape, explains the second"),
    ],
)
def test_the_nearest(tmp_path, run, number, expected):
    assert nearest_in_sweep(tmp_path, run, number) == expected


def test_another_ranks_key_from_the_same_run_is_no_relative(tmp_path):
    assert nearest_in_sweep(tmp_path, "first", 1, rank=1) is None


def test_the_leaves_of_one_tree_map_are_related_only_across_runs(tmp_path):
    assert nearest_in_sweep(tmp_path / "one", "first", 1, "negative") is None
    assert nearest_in_sweep(tmp_path / "two", "second", 0, "negative")[0] == "first"


@pytest.mark.parametrize(
    ("known", "asked", "expected"),
    [
        (["plain", "flag"], "flag-and-shape", "flag"),
        (["plain", "flag-and-shape"], "other-jaxlib", "plain"),
        (["plain", "other-jaxlib"], "other-jaxlib-and-shape", "other-jaxlib"),
        (["plain", "four-devices"], "second-device", "four-devices"),
    ],
)
def test_the_nearest_across_environments(tmp_path, known, asked, expected):
    evidence = evidence_of(tmp_path, [note_of(f"environments/{run}") for run in known])
    relative = RelativeSearch(evidence, note_of(f"environments/{asked}"), Requester()).nearest()
    assert relative.header["seen"]["run"] == expected


@pytest.mark.parametrize(
    ("function", "is_same"),
    [("edited", True), ("closing", True), ("broadcast_in_dim", True), ("fn", False), ("lambda", False)],
)
def test_a_name_is_not_enough(function, is_same):
    before, after = (note_of(f"edits/{run}", function) for run in ("before", "after"))
    assert same_function(after.header, after.facts["siblings"], before.header) == is_same


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ("edited", ("edited", "main.py:63")),
        ("lambda", ("<lambda>", "main.py:106")),
        ("broadcast_in_dim", ("broadcast_in_dim", "main.py:145")),
    ],
)
def test_a_function_is_shown_at_its_definition_and_a_librarys_at_its_call(function, shown):
    note = note_of("edits/after", function)
    assert (display_name(note.header, note.key), display_source(note.header)) == shown
