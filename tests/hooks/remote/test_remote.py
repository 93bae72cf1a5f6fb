"""A remote behind the local directory."""

import contextlib
import signal

import pytest

from jaxcache_cli.store.opening import open_entries

from ...limits import WriteLimits
from ...support import EMBED_CONSTANTS, REUSE_DESCRIPTORS, TWO_FUNCTIONS, Project

pytestmark = pytest.mark.jax


def machine(project, name, body=TWO_FUNCTIONS):
    other = Project(project.root / name, project.python)
    other.program(body)
    return other


def test_a_second_machine_hits_everything(any_remote, project):
    first, second = machine(project, "first"), machine(project, "second")
    flags = ["--remote", any_remote.url]
    if any_remote.proxy:
        any_remote.proxy.limit = WriteLimits(may_delete=False)
    cold, warm = first.hooked(flags=flags), second.hooked(env={"JAXCACHE_REMOTE": any_remote.url, "PYTHONHASHSEED": 1})
    assert (cold.score, warm.score, cold.warnings, warm.warnings) == ((0, 2), (2, 2), [], [])
    assert second.json("explain", "step")["key_verified"] and second.stock().score == (2, 2)
    assert len(open_entries(any_remote.url).keys()) == 2
    written = [path.read_bytes() for path in project.root.rglob("*") if path.is_file()]
    assert not any(b"dummy-" in data for data in written)
    if any_remote.proxy:
        assert any_remote.proxy.limit.refused == []
        any_remote.proxy.requests.clear()
        assert second.hooked(flags=flags).score == (2, 2) and any_remote.proxy.requests == []


def test_a_shared_folder_needs_nothing_but_jax(on_release):
    flags = ["--remote", on_release.root / "shared"]
    machine(on_release, "first").hooked(flags=flags)
    assert machine(on_release, "second").hooked(flags=flags).score == (2, 2)


def test_misses_cost_no_round_trip_and_read_only_never_uploads(s3, project):
    project.program("for size in range(1, 16): jax.jit(jnp.sin)(np.ones(size))")
    assert project.hooked(flags=["--remote", s3.url, "--read-only"]).score == (0, 15)
    assert len(s3.proxy.requests) <= 6 and {method for method, *_ in s3.proxy.requests} == {"GET"}


def test_a_slow_listing_does_not_hold_up_a_hit(s3, project):
    machine(project, "first").hooked(flags=["--remote", s3.url])
    s3.proxy.fault = lambda method, path: "stall" if "delimiter" in path and "none" not in path else None
    done = machine(project, "second").hooked(flags=["--remote", s3.url])
    assert (done.score, done.warnings) == ((2, 2), [])


@contextlib.contextmanager
def broken(how, s3, moto):
    s3.proxy.fault = lambda method, path: None if how == "frozen" else how
    moto[1].send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGCONT)
    try:
        yield
    finally:
        moto[1].send_signal(signal.SIGCONT)
        s3.proxy.fault = lambda method, path: None


@pytest.mark.parametrize("how", ["frozen", "reset", 503, 403])
def test_a_broken_remote_costs_a_whole_run_one_warning(s3, moto, project, how):
    body = TWO_FUNCTIONS + "import subprocess\nif len(sys.argv) == 1: subprocess.run([sys.executable, 'other.py'])"
    project.program(body)
    project.program("jax.jit(jnp.cos)(1.0)", "other.py")
    with broken(how, s3, moto):
        done = project.hooked(flags=["--remote", s3.url])
    assert done.printed[0].endswith(" 6.0") and len(done.warnings) == 1 and "dummy" not in done.stderr
    assert [miss["reason"] for miss in done.report["misses"]] == ["remote-unavailable"] * 3
    assert "used up" in done.miss("cos")["message"], "the second process must not wait again"
    assert "3 entries not uploaded" in done.stderr and project.json("push", s3.url)["copied"] == 3


def test_a_remote_that_answers_slowly_is_given_up_when_it_has_cost_its_budget(s3, project):
    body = "for size in range(1, 13): jax.jit(jnp.sin)(np.ones(size))"
    machine(project, "first", body).hooked(flags=["--remote", s3.url])
    s3.proxy.latency = 1
    done = machine(project, "second", body).hooked(flags=["--remote", s3.url, "--no-load-ahead"])
    assert 0 < done.score[0] < 10 and len(done.warnings) == 1
    assert {miss["reason"] for miss in done.report["misses"]} == {"remote-unavailable"}


def test_uploads_that_stall_are_left_for_push(s3, project):
    project.program()
    s3.proxy.fault = lambda method, path: "stall" if method == "PUT" and "jit_step" in path else None
    done = project.hooked(flags=["--remote", s3.url])
    assert len(done.warnings) == 1 and "1 entry not uploaded" in done.warnings[0]


def test_a_damaged_object_is_a_miss_and_is_replaced(s3, project):
    flags, remote = ["--remote", s3.url], open_entries(s3.url)
    machine(project, "first").hooked(flags=flags)
    [name] = [name for name in remote.store.names() if "step" in name]
    remote.store.write(name, remote.store.read(name)[:-20] + bytes(20))
    second = machine(project, "second").hooked(flags=flags)
    assert (second.score, second.miss("step")["reason"], len(second.warnings)) == ((1, 2), "corrupt", 1)
    assert project.json("verify", "-d", s3.url)["checked"] == 2
    assert machine(project, "third").hooked(flags=flags).score == (2, 2)


FORKING = """
import os, time, types
from _jaxcache.hooks import start
jax.jit(jnp.cos)(1.0)
[(cache, *_)] = start._session._pipelines.values()
keys = cache.entries.keys()
while not list(cache.remote().candidates(None, keys)):
    time.sleep(0.05)
if (child := os.fork()) == 0:
    # XLA itself cannot compile in a forked child, so ask the remote directly.
    os._exit(len(list(cache.remote().candidates(None, keys))))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
jax.jit(jnp.sin)(1.0)
"""


def test_a_program_that_reuses_the_helpers_descriptors_keeps_its_files(project):
    body = "jax.jit(jnp.sin)(1.0)\nmine = reuse_descriptors()\njax.jit(jnp.cos)(1.0)\nprint(are_untouched(mine))"
    done = project.hooked(project.program(REUSE_DESCRIPTORS + body), flags=["--remote", project.root / "shared"])
    assert (done.printed, done.score) == (["True"], (0, 2)) and "closed a descriptor" in done.stderr


def test_a_forked_child_can_use_the_remote_and_its_parent_goes_on(s3, project):
    project.program(FORKING)
    assert project.hooked(flags=["--remote", s3.url]).printed == ["1"]
    assert len(open_entries(s3.url).keys()) == 2


def test_without_obstore_it_says_what_to_install(s3, project):
    project.program()
    done = project.hooked(flags=["--remote", s3.url], env=project.without("obstore"))
    assert len(done.warnings) == 1 and "pip install obstore" in done.warnings[0] and len(project.stored()) == 2


def test_the_program_needs_no_obstore_of_its_own(s3, project):
    hidden = project.without("obstore")["PYTHONPATH"]
    body = (
        f"import os; sys.path.insert(0, {hidden!r}); os.environ['PYTHONPATH'] = os.environ['PYTHONHOME'] = {hidden!r}"
    )
    project.program(body + TWO_FUNCTIONS)
    assert project.hooked(flags=["--remote", s3.url]).warnings == [] and len(open_entries(s3.url).keys()) == 2


def test_jaxs_own_directory_as_a_url_without_etils(s3, project):
    env = {"JAX_COMPILATION_CACHE_DIR": s3.url}
    machine(project, "first").hooked(env=env)
    done = machine(project, "second").hooked(env=env)
    assert (done.score, done.warnings, len(open_entries(s3.url).keys())) == ((2, 2), [], 2)


def test_jaxs_own_directory_as_a_url_with_etils(s3, on_release):
    env = {"JAX_COMPILATION_CACHE_DIR": s3.url, **on_release.python.with_package("etils")}
    on_release.program()
    cold = on_release.hooked(env=env)
    assert (cold.warnings, on_release.stock(env=env).score) == ([], (2, 2))
    remote = open_entries(s3.url)
    remote.store.write(remote.keys()[0] + "-cache", b"damaged")
    assert [miss["reason"] for miss in on_release.hooked(env=env).report["misses"]] == ["corrupt"]
    assert on_release.json("verify", "-d", s3.url)["checked"] == 2


def test_doctor_checks_a_remote(s3, project):
    def remote_findings(*flags, status=1):
        findings = project.json("doctor", "--remote", s3.url, *flags, status=status)["findings"]
        return {row["check"]: row["severity"] for row in findings if row["check"].startswith("remote")}

    # One trial of JAX's capabilities is enough, and an interpreter with no JAX has none.
    no_trial = ["--python", project.python_with(project.without("jax"))]
    s3.proxy.limit = WriteLimits(may_delete=False)
    assert remote_findings(status=0) == dict.fromkeys(["remote-reachable", "remote-readable", "remote-writable"], "ok")
    s3.proxy.fault = lambda method, path: 403 if method == "PUT" else None
    assert remote_findings(*no_trial)["remote-writable"] == "error"
    s3.proxy.fault = lambda method, path: "reset"
    assert remote_findings(*no_trial) == {"remote-reachable": "error"}


LARGE = f"""
import os
{EMBED_CONSTANTS}
weights = np.random.RandomState(0).rand(1000, 1000).astype("f4")
print(float(jax.jit(lambda x: (x @ weights).sum())(np.ones(1000, "f4"))))
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no children")
"""


def test_a_large_entry_that_the_local_cap_refuses_still_goes_up_and_comes_down(s3, project):
    first = machine(project, "first", LARGE).hooked(flags=["--remote", s3.url, "--max-size", "100k"])
    assert (first.report["misses"][0]["not_stored"], first.printed[1]) == ("too-large", "no children")
    second = machine(project, "second", LARGE).hooked(flags=["--remote", s3.url])
    assert (second.score, second.printed) == ((1, 1), first.printed)
    s3.proxy.fault = lambda method, path: "cut" if path.endswith("-cache") and method == "GET" else None
    third = machine(project, "third", LARGE).hooked(flags=["--remote", s3.url])
    assert third.printed == first.printed and third.score[0] == len(third.warnings) - 1 == 0
