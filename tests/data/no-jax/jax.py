"""Stands in for JAX in a test that is not marked as starting it."""

import os

open(os.environ["JAXCACHE_TEST_STARTED_JAX"], "w").close()
raise ImportError("this test is not marked with pytest.mark.jax")
