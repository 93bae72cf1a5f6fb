import pytest

from jaxcache_cli.keys.names import entry_key, entry_names, hash_of, module_of

HASH = "0123456789abcdef" * 4


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (f"jit_f-{HASH}-cache", f"jit_f-{HASH}"),
        (f"my-module-{HASH}-cache", f"my-module-{HASH}"),
        (f"jit_f-{HASH}", f"jit_f-{HASH}"),
        (f"another_tool-{HASH}", None),
        (f"jit_f-{HASH}-atime", None),
        (f"jit_f-{HASH}-cache-cache", None),
        (f"-{HASH}-cache", None),
        (f"._jit_f-{HASH}-cache", None),
        (f"jit_f-{HASH[1:]}-cache", None),
        (f"jit_f-{HASH}0-cache", None),
        (f"jit_f-{HASH.upper()}-cache", None),
        (f"jit_f-{HASH.replace('7', 'g')}-cache", None),
        (f"../jit_f-{HASH}-cache", None),
    ],
)
def test_which_files_are_entries(name, key):
    assert entry_key(name) == key
    assert key is None or (name in entry_names(key) and (f"{module_of(key)}-{HASH}", hash_of(key)) == (key, HASH))
