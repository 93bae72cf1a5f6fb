"""Direct mode as a user meets it."""

import shutil

import pytest

from jaxcache_cli.hooks.direct.fingerprint import own_checksum
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.sidecars.shortcuts import Shortcuts, seal, unseal

from ...jobs import forked_job, rank_program
from ...support import ROOT, TWO_FUNCTIONS
from .programs import DIRECT, MODEL, run, shortcuts, write_program

pytestmark = pytest.mark.jax


def test_the_third_run_goes_straight_to_the_entry(confirmed):
    done = run(confirmed, "--fail-on-miss")
    assert (done.state, done.report["direct_hits"], done.score) == ("hit", 1, (1, 1))
    assert not {"jaxpr_trace_duration", "jaxpr_to_mlir_module_duration"} & done.events.keys()
    assert "jaxcache: direct step [hit]: its trace was skipped" in done.stderr and not done.warnings
    assert done.printed == confirmed.stock().printed
    [row] = confirmed.json("profile")["functions"]
    assert (row["function"], row["direct_hits"], row["hits"], row["traces"]) == ("step", 1, 1, 0)
    assert "step [hit]: its trace was skipped" in confirmed.cli("why").stdout
    assert confirmed.hooked().report["direct"] == []


def test_later_calls_take_jaxs_fast_path_and_a_guard_lets_them(confirmed):
    more = """
from jaxcache_cli import forbid_compiles
calls = []
with forbid_compiles():
    step(X)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    step(X)
    sys.setprofile(None)
print(calls, type(step).__name__)
"""
    write_program(confirmed, more)
    done = run(confirmed, env={"PYTHONPATH": f"site-packages:{ROOT}"})
    assert (done.state, done.printed[1]) == ("hit", "[] PjitFunction")


def test_an_edit_a_global_an_upgrade_and_an_import_are_each_named(confirmed):
    done = run(confirmed, factor=2, env={"RATE": 4})
    assert (done.state, done.message) == ("changed", "model.RATE changed")
    confirmed.write("model.py", MODEL.replace("x * RATE", "x * RATE * 3"))
    assert run(confirmed, factor=6, env={"RATE": 4}).message == "model.py was edited"
    site = confirmed.root / "site-packages"
    (site / "fakelib-1.0.dist-info").rename(site / "fakelib-1.1.dist-info")
    assert run(confirmed, factor=6, env={"RATE": 4}).message == "the package fakelib changed"
    (site / "fakelib-1.1.dist-info").rename(site / "fakelib-1.0.dist-info")
    confirmed.write("model.py", "# A comment moves every line.\n" + MODEL)
    assert run(confirmed).state == "hit"
    confirmed.write("model.py", "import jax.experimental.ode\n" + MODEL)
    assert run(confirmed).message == "the program now imports jax.experimental.ode, jax.flatten_util"


def test_it_makes_no_difference_whether_a_library_had_its_bytecode(direct):
    """Python imports unicodedata when it compiles such a name, as in the first run after `uv pip install`."""
    direct.env |= {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPATH": "site-packages"}
    direct.write("site-packages/greek.py", "def twice(ω):\n    import spelling\n    return ω * 2")
    direct.write("site-packages/spelling.py", "import unicodedata")
    direct.program("""
        import greek
        def step(x):
            return greek.twice(x)
        print(float(jax.jit(step)(np.float32(1))))
    """)
    states = [direct.hooked(flags=DIRECT).report["direct"][0]["state"] for _ in range(3)]
    shutil.rmtree(direct.root / "site-packages/__pycache__")
    assert (*states, direct.hooked(flags=DIRECT).report["direct"][0]["state"]) == ("recording",) * 2 + ("hit",) * 2


def test_a_check_traces_all_the_same(confirmed):
    passed = run(confirmed, "--direct-check")
    assert (passed.state, passed.report["direct_hits"]) == ("hit", 0) and "jaxpr_trace_duration" in passed.events


@pytest.mark.parametrize(("size", "difference"), [(1, "another program"), (999, "other constants")])
def test_a_stale_shortcut_fails_the_check_and_is_dropped(direct, size, difference):
    """A patch to Python's own code, which runs none of the program's, is outside the guarantee."""
    direct.program(f"""
        import functools, operator, os, statistics
        statistics._sum = functools.partial(operator.getitem, {{(1,): (float, int(os.environ["VALUE"]), 1)}})
        def step(x):
            return (x * np.full({size}, statistics.mean((1,)), "f4")).sum()
        print(float(jax.jit(step)(np.ones(1, "f4"))))
    """)
    for _ in range(2):
        direct.hooked(flags=DIRECT, env={"VALUE": 1})
    done = direct.hooked(flags=[*DIRECT, "--direct-check"], env={"VALUE": 2}, status=1)
    [said] = done.report["direct"]
    assert said["state"] == "stale" and difference in said["message"]
    assert "--direct-check: 1 stale shortcut" in done.stderr and not shortcuts(direct.cache)
    after = direct.hooked(flags=DIRECT, env={"VALUE": 2})
    assert done.printed == after.printed == direct.stock(env={"VALUE": 2}).printed
    assert after.report["direct"][0]["state"] == "refused"


@pytest.mark.parametrize(("name", "reason"), [("stpe", "was called"), ("step", "no call had a confirmed shortcut")])
def test_a_check_that_compared_nothing_does_not_pass(direct, name, reason):
    write_program(direct)
    assert reason in direct.hooked(flags=["--direct", name, "--direct-check"], status=2).stderr


def test_a_check_goes_through_the_code_that_serves_a_hit(confirmed):
    fault = "from _jaxcache.hooks.direct.jax import executable as program\n"
    fault += "program._as_constant = lambda data, _: data + 1\n"
    main = (confirmed.root / "main.py").read_text()
    confirmed.write("main.py", main.replace("X = ", fault + "X = "))
    done = run(confirmed, "--direct-check", status=1)
    assert (done.state, "other constants" in done.message) == ("stale", True)


def test_a_value_that_changes_after_a_trace_in_a_later_run_alone_gives_a_fresh_traces_result(direct):
    """The one limit."""
    direct.program("""
        import os
        rate, inner = 2, jax.jit(lambda x: x * rate)
        os.environ.get("EARLIER") and inner(1)
        rate = 3
        def step(x):
            return inner(x)
        print(int(jax.jit(step)(1)))
    """)
    assert [direct.hooked(flags=DIRECT).printed for _ in range(2)] == [["3"]] * 2
    env = {"EARLIER": 1}
    assert (direct.hooked(flags=DIRECT, env=env).printed, direct.stock(env=env).printed) == (["3"], ["2"])
    assert direct.hooked(flags=[*DIRECT, "--direct-check"], env=env, status=1).printed == ["2"]


@pytest.mark.real_start
def test_with_a_fixed_hash_seed_the_order_of_a_set_counts(direct):
    direct.program("""
        def step(x):
            return x * ord(list(set("abcdefgh"))[0])
        def by_address(x):
            return x * len(list({step, by_address}))
        print(int(jax.jit(step)(1)) == ord(list(set("abcdefgh"))[0]))
        jax.jit(by_address)(1)
    """)
    runs = [direct.hooked(flags=["--direct", "*"], env={"PYTHONHASHSEED": seed}) for seed in (1, 1, 1, 2)]
    states = [{each["function"]: each["state"] for each in done.report["direct"]} for done in runs]
    assert states == [
        {"step": state, "by_address": "refused"} for state in ("recording", "recording", "hit", "changed")
    ]
    assert [done.printed for done in runs] == [["True"]] * 4


@pytest.mark.real_start
def test_numpys_first_import_and_jaxs_deprecations_are_no_obstacle(direct):
    direct.program("""
        TABLE = np.ones(3)
        def step(x):
            return x / TABLE.sum() * np.polynomial.legendre.leggauss(2)[1]
        jax.jit(step)(1)
    """)
    runs = [direct.hooked(flags=DIRECT, env={"PYTHONWARNINGS": "error::DeprecationWarning"}) for _ in range(3)]
    assert runs[-1].report["direct_hits"] == 1


def test_a_debugger_sees_the_trace(confirmed):
    done = confirmed.hooked(
        "-m",
        "pdb",
        "-c",
        "break model.py:5",
        "-c",
        "continue",
        "main.py",
        flags=DIRECT,
        stdin="clear 1\ncontinue\nquit\n",
    )
    assert "-> return x * RATE" in done.stdout and done.report["direct_hits"] == 0


def test_another_projects_function_of_the_same_name_has_no_effect(direct):
    bodies = {"first": "x + (hash('') > 0)", "second": "x + 1", "third": "x[:1]"}
    states = []
    for name, body in bodies.items():
        code = f"import jax, numpy\ndef step(x):\n    return {body}\njax.jit(step)(numpy.ones(2))"
        done = direct.hooked(direct.write(f"{name}/train.py", code), flags=DIRECT)
        states.append(done.report["direct"][0]["state"])
    assert states == ["refused", "recording", "recording"]


def test_a_shortcut_of_version_1_is_not_served(confirmed):
    place = Shortcuts(FolderStore(str(confirmed.cache)))
    [name] = place.every_name()
    old = name._replace(home=None)
    place.add(old, seal(old, unseal(place.read(name)))), place.remove([name])
    assert place.read(old) and run(confirmed).message == "it hits once another run agrees with this one"


def test_our_release_is_known_by_all_of_its_files_whatever_their_names(tmp_path, monkeypatch):
    def checksum(files):
        shutil.rmtree(tmp_path / "ours", ignore_errors=True)
        for name, text in files.items():
            (path := tmp_path / "ours" / name).parent.mkdir(parents=True, exist_ok=True), path.write_text(text)
        return own_checksum.__wrapped__()

    monkeypatch.setattr("jaxcache_cli.hooks.direct.fingerprint.OUR_FOLDER", str(tmp_path / "ours"))
    first = checksum({"hooks/direct/a.py": "1", "b.py": "2"})
    assert first == checksum({"moved/z.py": "1", "b.py": "2"}) != checksum({"moved/z.py": "1", "b.py": "3"})


def test_a_refusal_is_remembered_until_its_cause_is_edited_away(direct):
    write_program(direct)
    direct.write("model.py", MODEL.replace("    return", "    hash('')\n    return"))
    first, second = run(direct), run(direct)
    assert first.message == second.message == "it uses hash, whose result differs from run to run, at model.py:5"
    assert not shortcuts(direct.cache) and (first.state, second.report["hits"]) == ("refused", 1)
    direct.write("model.py", MODEL)
    assert [run(direct).state for _ in range(3)] == ["recording", "recording", "hit"]


def test_the_variable_and_install_ask_for_it_too(confirmed):
    done = confirmed.hooked(env={"JAXCACHE_DIRECT": "absent, st*"})
    assert done.report["direct_hits"] == 1
    assert len(done.warnings) == 1 and "no function that matches 'absent'" in done.warnings[0]
    program = (confirmed.root / "main.py").read_text()
    confirmed.write("main.py", "import jaxcache_cli\njaxcache_cli.install(direct=['step', 'typo'])\n" + program)
    done = confirmed.stock(env={"PYTHONPATH": f"site-packages:{ROOT}"})
    assert "jaxpr_trace_duration" not in done.events and done.score == (1, 1)
    assert len(done.warnings) == 1 and "no function that matches 'typo'" in done.warnings[0]


def test_it_steps_aside_for_a_setting_that_needs_the_trace(confirmed):
    done = run(confirmed, env={"JAX_DEBUG_NANS": 1})
    assert (done.state, done.message) == ("refused", "jax_debug_nans is on")


def test_the_ranks_of_a_job_all_trace(direct):
    rank_program(direct, "def step(x): return x + 1\nassert jax.jit(step)(1) == 2")
    [said] = forked_job(direct, 2, flags=DIRECT).report["direct"]
    assert said["state"] == "refused" and "multi-process job" in said["message"]


def test_it_is_off_if_jax_has_renamed_what_it_needs(confirmed):
    program = (confirmed.root / "main.py").read_text()
    renaming = (
        "import jax, jaxcache_cli\ndel jax._src.lax.linalg.initialize_lapack\njaxcache_cli.install(direct='step')\n"
    )
    confirmed.write("main.py", renaming + program)
    done = confirmed.stock(env={"PYTHONPATH": f"site-packages:{ROOT}"})
    assert len(done.warnings) == 1 and "off, because JAX has changed" in done.warnings[0] and done.score == (1, 1)


def test_elsewhere_it_says_once_that_it_is_off(project):
    if project.python.at_least("0.12.1"):
        pytest.skip("this JAX has direct mode")
    project.program(TWO_FUNCTIONS)
    done = project.hooked(flags=["--direct", "step", "--direct", "scale", "--direct-check"], status=2)
    assert len(done.warnings) == 1 and "direct mode is off, because it " in done.warnings[0]
    assert (done.report["direct"], done.report["requests"], shortcuts(project.cache)) == ([], 2, [])
    findings = project.json("doctor", env={"JAXCACHE_DIRECT": "step"})["findings"]
    assert [row["severity"] for row in findings if row["check"] == "capability-direct"] == ["warning"]


def test_bad_ways_to_ask(project):
    assert "--direct is empty" in project.fails("run", "--direct", " ", "--", "true")
    assert "nothing to check" in project.fails("run", "--direct-check", "--", "true")
    assert "MIN_SECONDS is 'soon'" in project.fails("run", "--", "true", env={"JAXCACHE_DIRECT_MIN_SECONDS": "soon"})
    assert "JAXCACHE_DIRECT_CHECK" in project.fails("run", "--", "true", env={"JAXCACHE_DIRECT_CHECK": "maybe"})


def test_native_code_on_another_thread_can_read_a_module_during_a_trace(direct):
    """Such a thread has no Python frame."""
    direct.program("""
        import _thread, math, queue
        seen, asked = queue.SimpleQueue(), queue.SimpleQueue()
        _thread.start_new_thread(list, (map(seen.put, map(getattr, iter(asked.get, None), ["pi"])),))
        def step(x):
            asked.put(math)
            return x * seen.get(timeout=10)
        print(int(jax.jit(step)(1.0)))
    """)
    assert direct.hooked(flags=DIRECT).printed == ["3"]


def test_a_shortcut_spells_out_no_word_that_its_trace_printed_or_took_for_a_key(direct):
    direct.program("""
        import os
        token, tiers, memo = os.environ["TOKEN"], {"free": 1}, {}
        def step(x):
            print("signing in with", token, "and", os.environ["PIN"])
            key, memo[os.environ["USER_KEY"]], memo[f"layer_{len(tiers)}"] = token, 1, 2
            return x * tiers.get(key, 2) * memo.setdefault((token, 1), 3)
        jax.jit(step)(1)
    """)
    secrets = {"TOKEN": "FAKE-904417$sesame", "PIN": 555123, "USER_KEY": "FAKE_word"}
    runs = [direct.hooked(flags=DIRECT, env=secrets) for _ in range(3)]
    assert (runs[2].report["direct_hits"], runs[2].printed) == (1, ["signing in with FAKE-904417$sesame and 555123"])
    [plain] = (unseal(path.read_bytes()) for path in shortcuts(direct.cache))
    assert not [word for word in (b"FAKE", b'"904417"', b"$", b"sesame", b"signing", b'"555123"') if word in plain]


ON_DEVICES = """
from _jaxcache.hooks.direct.jax.executable import needs_lapack
def offloaded(a):
    return jax.device_put(jax.device_put(a, jax.memory.Space.Host), jax.memory.Space.Device) + 1
def foreign(a):
    return jax.ffi.ffi_call("cusolver_of_mine", jax.ShapeDtypeStruct(a.shape, a.dtype))(a)
linalg = jnp.linalg.inv, jnp.linalg.cholesky, jnp.linalg.eigh, jnp.linalg.qr, jnp.linalg.svd
for function in (*linalg, lambda a: jnp.empty((8, 8)).at[0].set(a[0]), offloaded, foreign):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct((8, 8), "float32"))
    for platform in ("cuda", "tpu"):
        try:
            needs_lapack(traced.lower(lowering_platforms=(platform,)).as_text())
        except Exception as error:
            print(platform, error)
"""


def test_jaxs_own_calls_for_a_device_are_allowed_and_no_others(direct):
    refusal = "it has a custom_call @cusolver_of_mine, which lowering may have to prepare"
    assert direct.hooked(direct.program(ON_DEVICES)).printed == [f"cuda {refusal}", f"tpu {refusal}"]
