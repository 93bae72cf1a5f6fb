"""What differs between two stored notes, as values and as words."""

from typing import get_args

import pytest

from jaxcache_cli.explainer.compare import compare
from jaxcache_cli.explainer.reasons import UNSTORED, Cause, Delta, Diagnosis, Difference, What, root_causes
from jaxcache_cli.explainer.wording import as_changes, as_miss
from jaxcache_cli.runs.events import NEVER_STORED, UnservedReason

from .notes import miss_of, note_of

FAST_MATH = Delta(What.FLAG, "--xla_cpu_enable_fast_math", None, ("true",))
LONGER = Delta(What.ARGUMENT_TYPE, "x", "f32[2]", "f32[3]")
BATCH = Delta(What.ARGUMENT_TYPE, "batch", "f32[3]", "f32[4]")

# For each function that the second run changed: the causes, each with what differs.
EDITS = {
    "reshaped": {"signature": [Delta(What.ARGUMENT_TYPE, "batch['x']", "f32[32,8]", "f32[48,8]")]},
    "weakened": {"signature": [Delta(What.ARGUMENT_WEAKNESS, "rate", "weakly typed f32[]", "f32[]")]},
    "grown": {
        "signature": [
            Delta(What.ARGUMENT_ADDED, "tree['c']", None, "f32[4,4]"),
            Delta(What.ARGUMENT_ADDED, "tree['d']", None, "f32[4,4]"),
            Delta(What.ARGUMENT_REMOVED, "tree['b']", "f32[4,4]", None),
        ]
    },
    "widened": {"signature": [Delta(What.ARGUMENT_TYPE, f"tree[{leaf}]", "f32[2]", "f32[3]") for leaf in range(4)]},
    "keyworded": {"signature": [Delta(What.ARGUMENT_ORDER)]},
    "renamed": {"signature": [Delta(What.RESULT_NAME, None, "result['loss']", "result['cost']")]},
    "broadcast_in_dim": {"signature": [Delta(What.RESULT_TYPE, "its result", "f32[5]", "f32[6]")]},
    "resharded": {"sharding": [Delta(What.ARGUMENT_SHARDING, "x", "P('data', None)", "P(None, 'model')")]},
    "placed": {"sharding": [Delta(What.RESULT_SHARDING, "result", "P('data', None)", "P('model', None)")]},
    "remeshed": {"sharding": [Delta(What.MESH, "x", "data=2, model=2", "data=4, model=1")]},
    "donating": {"donation": [Delta(What.DONATED, "state")]},
    "keeping": {"donation": [Delta(What.UNDONATED, "state")]},
    "closing": {"constant": [Delta(What.CONSTANT, "f32[]", "0.1", "0.2", "main.py:31", user="own")]},
    "tabled": {"constant": [Delta(What.CONSTANT_ELEMENT, "f32[10]", "9.0", "10.0", "main.py:138", 9, user="own")]},
    "lengthened": {"constant": [Delta(What.CONSTANT_TYPE, None, "f32[3]", "f32[4]", "main.py:142", user="own")]},
    "embedding": {"constant": [Delta(What.LARGE_CONSTANT, "f32[120]", source="main.py:35", user="own")]},
    "moded": {"constant": [Delta(What.STATIC, "mode", "'train'", "'eval'")]},
    "configured": {
        "constant": [Delta(What.STATIC, "activation", "sin", "silu"), Delta(What.STATIC, "config.depth", "2", "3")]
    },
    "precise": {"program": [Delta(What.SETTING, "jax_default_matmul_precision", "bfloat16", "highest")]},
    "edited": {"program": [Delta(What.OPERATION, None, "`sine`", "`cosine`", "main.py:65")]},
    "partitioned": {"unstable-pointer": [Delta(What.PARTITIONING_ADDRESS, source="main.py:94")]},
    "both": {"signature": [BATCH], "constant": [Delta(What.CONSTANT, "f32[]", "0.1", "0.2", "main.py:51", user="own")]},
    "twice": {"signature": [BATCH], "donation": [Delta(What.DONATED, "state")]},
}
UPGRADE = {
    "jaxlib-version": [Delta(What.JAXLIB, None, "0.10.2", "0.6.2")],
    "compression": [Delta(What.CODEC, None, "zstandard", "zlib")],
}
ENVIRONMENTS = {
    ("plain", "plain"): {},
    ("plain", "flag"): {"xla-flags": [FAST_MATH]},
    ("flag", "plain"): {"xla-flags": [FAST_MATH._replace(before=("true",), after=None)]},
    ("plain", "flag-and-shape"): {"xla-flags": [FAST_MATH], "signature": [LONGER]},
    ("plain", "option"): {"compile-options": [Delta(What.OPTION, "xla_embed_ir_in_executable", None, "true")]},
    ("plain", "no-shardy"): {"compile-options": [Delta(What.OPTION, "use_shardy_partitioner", "true", None)]},
    ("plain", "no-xla-caches"): {"compile-options": [Delta(What.XLA_CACHES, after="off")]},
    ("plain", "hook"): {"custom-hook": [Delta(What.CUSTOM_HOOK, None, "''", "'v2'")]},
    ("plain", "backend"): {"backend-version": [Delta(What.BACKEND_TEXT, None, "'cpucpu'", "'cuda 13'")]},
    ("plain", "moved"): {"cache-path": [Delta(What.CACHE_PATH, None, "cache", "moved")]},
    ("plain", "zlib"): {"compression": [Delta(What.CODEC, None, "zstandard", "zlib")]},
    ("plain", "located"): {"source-locations": [Delta(What.LOCATIONS_HASHED)]},
    ("located", "located-lower"): {"source-locations": [Delta(What.MOVED, None, "main.py:10", "main.py:12")]},
    ("four-devices", "second-device"): {"devices": [Delta(What.DEVICES_USED, None, "device 0", "device 1")]},
    ("plain", "other-jaxlib"): UPGRADE,
    ("plain", "other-jaxlib-and-shape"): UPGRADE | {"signature": [LONGER]},
}


def edit_of(function, runs=("before", "after")):
    return compare(*(note_of(f"edits/{run}", function) for run in runs))


def between(*runs):
    return compare(*(note_of(f"environments/{run}") for run in runs))


def by_reason(differences):
    return {cause.reason: list(cause.deltas) for cause in root_causes(differences)}


@pytest.mark.parametrize("function", EDITS)
def test_an_edit(function):
    found = by_reason(edit_of(function))
    assert found == EDITS[function] and list(found) == list(EDITS[function])


@pytest.mark.parametrize("runs", ENVIRONMENTS, ids="/".join)
def test_another_environment(runs):
    assert by_reason(between(*runs)) == ENVIRONMENTS[runs]


def test_more_devices_are_named_by_number():
    [[delta]] = by_reason(between("plain", "four-devices")).values()
    assert (delta.what, delta.before.split()[0], delta.after.split()[0]) == (What.HARDWARE, "1", "4")


@pytest.mark.parametrize(
    ("differences", "side_effects"),
    [
        (lambda: edit_of("reshaped"), ["constant"]),
        (lambda: edit_of("moded"), ["program"]),
        (lambda: edit_of("both"), []),
        (lambda: between("plain", "flag"), ["compile-options"]),
        (lambda: between("plain", "other-jaxlib"), ["backend-version", "compile-options", "unknown", "devices"]),
    ],
    ids=["a mean's divisor", "a static branch", "a constant of its own", "a flag's option", "an upgrade"],
)
def test_what_follows_from_the_cause_comes_last_and_is_marked(differences, side_effects):
    found = differences()
    assert [each.reason for each in found[len(root_causes(found)) :] if each.side_effect] == side_effects


def test_another_operation_from_the_same_source_is_told_from_an_edit():
    edited, unedited = (edit_of("unordered", runs)[0] for runs in (("before", "after"), ("after", "again")))
    assert (edited.deltas[0].what, unedited.deltas[0].what) == (What.OPERATION, What.OPERATION_ORDER)


@pytest.mark.parametrize(
    ("function", "message", "remedy"),
    [
        ("grown", "it now takes tree['c'] (f32[4,4]), tree['d'] (f32[4,4]); it no longer takes tree['b']", None),
        (
            "widened",
            "tree[0] changed from f32[2] to f32[3]; tree[1] changed from f32[2] to f32[3]; 2 more changed too",
            None,
        ),
        ("weakened", "rate changed from weakly typed f32[] to f32[]", None),
        ("remeshed", "the mesh of x changed from (data=2, model=2) to (data=4, model=1)", None),
        (
            "tabled",
            "a constant f32[10] used at main.py:138 changed, first at element 9, from 9.0 to 10.0",
            "If it changes",
        ),
    ],
)
def test_the_words(function, message, remedy):
    change = as_changes(edit_of(function))[0]
    assert change.message == message and (change.remedy.startswith(remedy) if remedy else change.remedy is None)


def test_the_programs_own_names():
    before, after = (note_of(f"closures/{run}") for run in ("before", "after"))
    found = [
        (delta.what, delta.variable or delta.name)
        for cause in root_causes(compare(before, after))
        for delta in cause.deltas
    ]
    assert found == [
        (What.COMMITTED, "x"),
        (What.CLOSURE, "axis"),
        (What.OPERATION, None),
        (What.CONSTANT, "rate"),
        (What.LARGE_CONSTANT, "table"),
    ]
    assert after.facts["closure"]["TOKEN"].startswith("#") and "secret" not in str(after.facts)


def test_every_value_has_words():
    assert {reason.upper().replace("-", "_") for reason in get_args(UnservedReason)} <= Cause.__members__.keys()
    assert UNSTORED.keys() == set(NEVER_STORED)
    note = note_of("environments/plain")
    for what in What.__members__.values():
        assert as_changes([Difference("computation", "unknown", [Delta(what, "x", "f32[1]", "f32[2]")])])[0].message
    for cause in Cause.__members__.values():
        diagnosis = Diagnosis(cause, "read-only", "so", differences=between("plain", "flag"))
        assert as_miss(miss_of(note), diagnosis, note.header).cause


def test_no_two_values_are_taken_for_one():
    assert (len(What), len(Cause)) == (len(What.__members__), len(Cause.__members__))
