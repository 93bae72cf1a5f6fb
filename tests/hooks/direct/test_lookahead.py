"""Functions that are built at random read no key of a dict that their bytecode did not foretell."""

import os
import random
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="direct mode needs Python 3.12")

SEED = int(os.environ.get("JAXCACHE_TEST_SEED", 0))
HELPERS = """
def first(one, other=None): return one["a"]
def second(one, *, other): return other.get("b", 0)
def unused(one): return 0
def same(one): return one
"""
READS = [
    *("D['a']", "D.get('b')", "D.get('c', x)", "D[key]", "('c' in D)", "(D is None)", "len(D)", "first(D)"),
    *("first(D, abs(x) + 1)", "first(other=x, one=D)", "second(x, other=D)", "second(D, other=D)", "unused(D['c'])"),
    *("same(D)['c']", "(first if x else unused)(D)", "(lambda: D['b'])()", "sum(D['c'] for _ in 'x')", "[D][0]['b']"),
]


class Telling(dict):
    def __getitem__(self, key):
        self.read.add(key)
        return 1

    def get(self, key, default=None):
        return self[key]


def test_no_key_is_read_unforetold():
    from jaxcache_cli.hooks.direct.lookahead import paths_of

    choose, partial = random.Random(SEED), 0
    for _ in range(500):
        names, lines = ["config"], []
        for number in range(choose.randint(1, 3)):
            is_alias = choose.random() < 0.3
            value = "D" if is_alias else choose.choice(READS)
            lines.append(f"v{number} = {value.replace('D', choose.choice(names))}")
            names += [f"v{number}"] * is_alias
        source, made, config = "def f(x, config, key='c'):\n    " + "\n    ".join(lines), {}, Telling()
        exec(HELPERS + source, made)
        config.read = set()
        made["f"](1, config)
        if () not in (paths := paths_of(made["f"], "config")):
            partial += bool(config.read)
            assert config.read <= {path[0].name for path in paths if path[0].kind == "item"}, source
    assert partial > 100
