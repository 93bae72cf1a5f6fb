import pytest

from jaxcache_cli.words import ranks_named


@pytest.mark.parametrize(
    ("ranks", "named"),
    [
        ([3, 3], "rank 3"),
        ([5, 2, 0, 1], "ranks 0-2, 5"),
        (range(1000), "ranks 0-999"),
        (range(0, 2000, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14, ... (1,000 in all)"),
    ],
)
def test_ranks_are_named_briefly(ranks, named):
    assert ranks_named(ranks) == named
