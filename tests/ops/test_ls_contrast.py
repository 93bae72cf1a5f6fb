import random

from jaxcache_cli.keys.signature import Argument, Signature
from jaxcache_cli.ops.ls_functions import shorten_signatures


def model(depth=20, width=8, batch=4, results=("f32[]",), **statics):
    layers = [Argument(f"params[{index}]['w']", f"f32[{width},{width}]") for index in range(depth)]
    results = tuple(Argument(None, kind) for kind in results)
    return Signature((*layers, Argument("tokens", f"s32[{batch}]")), tuple(statics.items()), results)


def shown(*signatures):
    texts = shorten_signatures(signatures)
    return [texts[signature] for signature in signatures]


def test_a_wider_model_does_not_hide_a_larger_batch():
    assert shown(model(), model(width=16, batch=8)) == [
        "params[0]['w']: f32[8,8], tokens: s32[4], ...",
        "params[0]['w']: f32[16,16], tokens: s32[8], ...",
    ]


def test_a_sweep_of_depths_is_told_by_the_number_of_arrays():
    depths = range(10, 40)
    assert shown(*map(model, depths)) == [f"params: {depth} arrays, ..." for depth in depths]


def test_an_argument_that_one_lacks():
    assert shown(model(), model(mode="'eval'")) == ["no mode, ...", "mode='eval', ..."]


def test_equal_signatures_are_summed_up_alike():
    assert shown(model(), model()) == ["params: 20 arrays, tokens: s32[4]"] * 2


def test_results_are_shown_where_nothing_else_differs():
    results = ("f32[]",) * 9
    assert shown(model(results=(*results, "f32[2]")), model(results=(*results, "f32[3]"))) == [
        f"params: 20 arrays, tokens: s32[4] -> result 9: f32[{size}], ..." for size in (2, 3)
    ]


def test_what_only_a_record_says_is_no_difference():
    unrecorded = model(batch=8)._replace(statics=None)
    assert shown(model(mode="'eval'"), unrecorded) == ["tokens: s32[4], ...", "tokens: s32[8], ..."]


def test_signatures_that_differ_never_read_the_same():
    choose = random.Random(0).choice
    for _ in range(100):
        signatures = set()
        for _ in range(30):
            statics = {f"config.{name}": choose("0001") for name in "abcdefgh"}
            results = (choose(["f32[]", "f32[2]"]),) * choose([1, 5])
            signatures.add(model(choose([2, 9, 10]), choose([8, 8, 16]), choose([4, 4, 8]), results, **statics))
        assert len(set(shorten_signatures(signatures).values())) == len(signatures)
