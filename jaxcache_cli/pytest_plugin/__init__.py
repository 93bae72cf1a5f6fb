"""`pytest --jaxcache`. Every pytest of the environment loads this file, so it imports nothing until it is turned on."""

from __future__ import annotations

import pytest

_ONLY_LISTING = ("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jaxcache", "JAX's compilation cache")
    group.addoption(
        "--jaxcache",
        action="store_true",
        help="Cache what JAX compiles, and say where its time went. Each option below turns this on too.",
    )
    group.addoption("--jaxcache-dir", metavar="DIR", help="The cache. Default: as `jaxcache config` shows.")
    group.addoption(
        "--jaxcache-durations",
        metavar="N",
        type=int,
        help="Show the N tests that spent most in the compiler. Default: 5. 0 shows all.",
    )
    group.addoption(
        "--jaxcache-fail-on-miss", action="store_true", help="Fail the session if anything had to be compiled."
    )
    parser.addini("jaxcache", "Turn --jaxcache on.", type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Turn the plugin on if it is asked for, and this early since a `conftest.py` may compile as it is imported."""
    given = early_config.known_args_namespace
    is_on = early_config.getini("jaxcache") or given.jaxcache or given.jaxcache_fail_on_miss
    is_on = is_on or given.jaxcache_dir is not None or given.jaxcache_durations is not None
    if is_on and not any(getattr(given, option, None) for option in _ONLY_LISTING):
        from ..errors import JaxCacheError, require_posix

        try:
            require_posix()
        except JaxCacheError as error:
            raise pytest.UsageError(f"jaxcache: {error}") from None
        from .session import register

        register(early_config)
