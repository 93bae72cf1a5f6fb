import pytest

from jaxcache_cli import JaxCacheError
from jaxcache_cli.units import format_size, parse_duration, parse_size

SIZES = {
    "500M": 500_000_000,
    "1.5GB": 1_500_000_000,
    "2 GiB": 2 << 30,
    "3ki": 3072,
    "1.1k": 1100,
    "12": 12,
    "12b": 12,
    " 1T ": 10**12,
    "0": 0,
}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "M", "-5M", "1,5G", "5X", "1e9", "nan", "1.5", "5iB", "5 M B"])
def test_bad_sizes_are_named(text):
    with pytest.raises(JaxCacheError, match="is not a size"):
        parse_size(text)


def test_a_small_bare_limit_is_a_forgotten_unit():
    with pytest.raises(JaxCacheError, match="no unit"):
        parse_size("9999", refuse_small_bare=True)
    assert [parse_size(text, refuse_small_bare=True) for text in ("0", "10000", "50B")] == [0, 10000, 50]


def test_durations():
    assert [parse_duration(text) for text in ("90s", "30m", "12h", "7D", "1.5w")] == [90, 1800, 43200, 604800, 907200]
    for text in ("7", "", "d", "-1d", "1y"):
        with pytest.raises(JaxCacheError, match="is not a duration"):
            parse_duration(text)


def test_a_capital_m_could_be_minutes_or_months():
    with pytest.raises(JaxCacheError, match=r"3m\b.*90d"):
        parse_duration("3M")


def test_a_size_never_rounds_up_to_a_thousand():
    assert [format_size(size) for size in (999, 1000, 999_999)] == ["999 B", "1.0 kB", "1.0 MB"]
