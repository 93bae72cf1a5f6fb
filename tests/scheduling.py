"""Shares the tests out between workers so that they end together, under `--dist loadgroup`."""

import os

import pytest


def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a timeout or a server."""
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) + 1


def _releases(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [value.version for value in given if hasattr(value, "at_least")]


def _group(item):
    """A name for the tests that share its fixtures of a class or a module. They stay on one worker, in their order."""
    scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
    if not scopes & {"module", "class"}:
        return None
    owner = item.cls.__name__ if "module" not in scopes and item.cls else item.module.__name__.removeprefix("tests.")
    return "-".join([owner, *_releases(item)])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long pieces go first: the groups, and then what starts JAX. The quick tests fill the gaps at the end.

    Those of one release follow each other, so that its fork servers are not started again and again.
    """
    groups = {item: _group(item) for item in items}
    for item, group in groups.items():
        if group:
            item.add_marker(pytest.mark.xdist_group(group))
    result = yield
    items.sort(
        key=lambda item: (not groups[item], groups[item] or "", not item.get_closest_marker("jax"), _releases(item))
    )
    return result
