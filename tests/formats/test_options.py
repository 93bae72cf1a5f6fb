import pytest

from jaxcache_cli.formats import entry, options
from jaxcache_cli.formats.container import compile_options

from ..support import sample_bytes


@pytest.mark.parametrize(
    ("release", "is_on"), [("cuda-0.8.3", True), ("cuda-0.10.2", True), ("cuda-0.12.1", True), ("cpu-0.4.30", False)]
)
def test_sharded_autotuning_is_read_from_real_options(release, is_on):
    serialized = compile_options(memoryview(entry.decompress(sample_bytes(release)))[entry.HEADER_BYTES :])
    assert options.shards_autotuning(bytes(serialized)) is is_on
