"""Which values are kept as text."""

import collections

import pytest

from jaxcache_cli.keys.masking import is_hidden, is_same, masked
from jaxcache_cli.runs.commands import program_name, without_command_string


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mode", "'twelve-chars'"),
        ("mode", '"it\'s"'),
        ("level", "'token'"),
        ("axes", "('data', 'model', 'expert')"),
        ("tokenizer", "'bpe'"),
        ("author", "'me'"),
        ("max_tokens", "512"),
        ("key_sizes", "(1, 2.5e-05)"),
        ("api_key", "None"),
        ("auth", "a Session"),
        ("activation", "partial(leaky_relu, slope=0.1)"),
    ],
)
def test_kept(name, text):
    assert masked(name, text) == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mode", "'thirteen-char'"),
        ("cfg.api_key", "'abc'"),
        ("cfg.hfToken", "'abc'"),
        ("DB_PASSWORD", "'1234'"),
        ("APIKEY", "'abc'"),
        ("cfg.secrets.db", "'abc'"),
        ("state['auth'].user", "'abc'"),
        ("pair", "(1, ('a', 'https://me:pw@example.org'))"),
        ("pair", "('password', 'abc')"),
        ("fetch", "partial(get, token='abc')"),
        ("url", f"'{'x' * 63}...0123abcd"),
        ("url", f"'{'x' * 62}\\...0123abcd"),
    ],
)
def test_hidden_once_and_for_all(name, text):
    hidden = masked(name, text)
    assert is_hidden(hidden) and masked(name, hidden) == hidden and is_same(hidden, text)


def test_a_tag_tells_a_change_and_fits_many_guesses():
    tags = [masked("password", repr(f"{number:06}")) for number in range(100_000)]
    assert min(collections.Counter(tags).values()) > 5
    assert sum(map(is_same, tags, tags[1:])) < 100


def test_the_checksum_of_what_was_clipped_confirms_no_guess_either():
    assert masked("sizes", "(1, 2, 3...0123abcd") == "(1, 2, 3...012"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["/usr/bin/python3", "-u", "src/train.py", "--token", "x.py"], "python3 train.py"),
        (["python", "-m", "pytest", "test_a.py"], "python -m pytest"),
        (["python", "-W", "ignore", "-Xdev", "-u", "-m", "a.b"], "python -m a.b"),
        (["python", "train", "-m", "secret"], "python"),
        (["python", "-mtool", "-m", "secret"], "python"),
        (["python", "-m", "TOKEN=x"], "python"),
        (["srun", "-c", "4", "python", "train.py"], "srun train.py"),
        (["bash", "-ec", "TOKEN=x python train.py"], "bash"),
        (["bash", "-o", "pipefail", "-lc", "secret.py"], "bash"),
        (["env", "TOKEN=x.py", "sh", "-c", "secret.py"], "env"),
        (["ssh", "host", "TOKEN=a/b python train.py"], "ssh"),
        (["uv", "run", "https://me:secret@example.org/x?y.py"], "uv"),
        (["python", "-Bc", "secret.py"], "python"),
        (["TOKEN=x python train.py"], "a command"),
    ],
)
def test_a_programs_name_is_never_from_a_command_string(words, name):
    assert program_name(words) == name == without_command_string(name)


@pytest.mark.parametrize(
    "stored", ["bash TOKEN=x python train.py", "bash secret.py", "ssh secret python train.py", "python -m a secret"]
)
def test_one_that_an_earlier_release_took_from_there_is_cut(stored):
    assert without_command_string(stored) == stored.split()[0]
