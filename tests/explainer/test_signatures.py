"""Lining up two lists of arguments."""

import random

import pytest

from jaxcache_cli.explainer.programs.alignment import Alignment
from jaxcache_cli.explainer.programs.signatures import compare_arguments
from jaxcache_cli.explainer.wording import as_changes
from jaxcache_cli.keys.signature import Argument, Signature, differences, shared_differences

LAYER, HEAD = ["f32[8]", "f32[8,8]"], ["f32[100]", "f32[8,100]"]


def numbered(name, types):
    return {f"{name}[{index}]": kind for index, kind in enumerate(types)}


@pytest.mark.parametrize(
    ("before", "after", "message", "weight"),
    [
        (
            numbered("model", LAYER * 3 + HEAD),
            numbered("model", LAYER * 2 + HEAD),
            "model has 6 arrays, not 8; it no longer takes what was model[4], what was model[5]",
            1,
        ),
        (
            numbered("model", HEAD) | {"x": "f32[4]"},
            numbered("model", LAYER + HEAD) | {"x": "f32[6]"},
            "x changed from f32[4] to f32[6]; model has 4 arrays, not 2; "
            "it now takes model[0] (f32[8]), model[1] (f32[8,8])",
            2,
        ),
        (
            numbered("model.states[0]", HEAD) | {"x": "f32[4]"},
            {"model.bias": "f32[100]", "model.kernel": "f32[8,100]", "x": "f32[6]"},
            "x changed from f32[4] to f32[6]",
            1,
        ),
        (
            numbered("w", ["f32[8]"] * 9) | {"x": "f32[4]"},
            numbered("w", ["f32[16]"] * 9) | {"x": "f32[6]"},
            "w[0] changed from f32[8] to f32[16]; x changed from f32[4] to f32[6]; 8 more changed too",
            2,
        ),
    ],
    ids=["a layer less", "a layer more and a batch", "an old record's names", "a width and a batch"],
)
def test_what_came_and_went(before, after, message, weight):
    signatures = (Signature(tuple(Argument(*each) for each in types.items())) for types in (before, after))
    [difference] = compare_arguments(*signatures)
    assert (as_changes([difference])[0].message, difference.weight) == (message, weight)


def test_differences_come_in_the_order_of_the_later_call():
    before, after = {"gone": 1, "a": 1, "same": 1, "b": 1}, {"b": 2, "new": 2, "same": 1, "a": 2}
    assert differences(before, after) == [("b", 1, 2), ("new", None, 2), ("a", 1, 2), ("gone", 1, None)]
    assert shared_differences(before, after) == [("b", 1, 2), ("a", 1, 2)]


@pytest.mark.parametrize("length", [0, 1, 30, 3000])
def test_an_alignment_keeps_each_item_once_and_in_order(length):
    chance = random.Random(length)
    for _ in range(20):
        before = [(index, chance.randrange(6)) for index in range(length)]
        kept = [item for item in before if chance.random() > chance.choice([0, 0.1])]
        after = [(index, 9 if chance.random() < 0.1 else value) for index, value in kept]
        found = Alignment(before, after, lambda item: item[1])
        assert all(old[1] == new[1] for old, new in found.pairs) and found.pairs == sorted(found.pairs)
        for side, items in enumerate((before, after)):
            assert sorted([pair[side] for pair in found.pairs] + [i for gap in found.gaps for i in gap[side]]) == items
