"""A release that changes one private name costs only what needs that name. Each test alters a copy of JAX."""

import ast
import functools
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from jaxcache_cli.hooks.jax import names
from jaxcache_cli.hooks.jax.versions import DESCRIPTIONS

from ..jobs import SAME_KEYS, SHARE_BINARY, forked_job, outcomes, rank_program
from ..support import OWN_PYTHON, ROOT, TWO_FUNCTIONS

[JAX] = OWN_PYTHON.prefix.glob("lib/*/site-packages/jax")
WITH_KEYS = {"keys", "names", "previews", "loading", "replaying"}
WITH_LOWERING = {"previews", "loading", "replaying"}

# For each name: a pattern that ends where it does, wherever JAX writes it, and what is lost without it.
RENAMINGS = {
    names.REQUEST: (r"\bcompile_or_get_cached", {"replaying", "waiting", "signals"}),
    names.WRITE: (r"\b_cache_write", set()),
    names.KEY: (r"cache_key\.get|^def get(?=\(\s*module)", WITH_KEYS | {"rekeying"}),
    names.COMPONENT: (r"\b_log_cache_key_hash", WITH_KEYS),
    names.BYTECODE: (r"\b_canonicalize_ir", set()),
    names.CLEAR: (r"\bclear_all_caches", set()),
    names.HARDWARE: (r"\b_hash_accelerator_config", set()),
    names.BACKENDS: (r"(?:def |xb\.|xla_bridge\.|[ (])backends(?=\(\))|(?<!_)backends(?= as backends)", set()),
    names.CUSTOM_HOOK: (r"\bcustom_hook(?=\()", {"replaying"}),
    names.FLAG_PREFIXES: (r"\badd_flag_prefixes", {"replaying"}),
    names.LABELLED_KEY: (r"\bget_cache_key", {"rekeying"}),
    names.LOOKUP: (r"\bget_executable_and_time", {"pickles"}),
    names.IS_USED: (r"\bis_cache_used", set()),
    names.OPEN: (r"\bget_file_cache", set()),
    names.RESET: (r"(?:def |compilation_cache\.|^ *)reset_cache", set()),
    names.SLOT: (r"(?<![\w.])_cache", set()),
    names.IS_OPENED: (r"\b_cache_initialized", set()),
    names.SLOT_LOCK: (r"\b_cache_initialized_mutex", set()),
    names.COMPRESS: (r"\bcompress_executable", set()),
    names.DECOMPRESS: (r"\bdecompress_executable", set()),
    names.VERIFIER: (r"\bVerificationCache", set()),
    names.INTERFACE: (r"\bCacheInterface", set()),
    names.TIMER: (r"\blog_elapsed_time", {"timing"}),
    names.NEW_SIGNATURE: (r"\bInferParamsCacheEntry", set()),
    names.TRACE_SCOPE: (r"\breset_name_stack", set()),
    names.TRACE_CONTEXT: (r"config\.trace_context|^trace_context(?= =)", set()),
    names.CONTEXT_NAMES: (
        r"config\.trace_context_names|^trace_context_names(?= =)|^  trace_context_names(?= =)",
        set(),
    ),
    names.TRACES: (r"\b_infer_params_cached", set()),
    names.LOWERINGS: (r"\b_pjit_lower", set()),
    names.TRACING_CALL: (r"\b_infer_params", set()),
    names.RANK: (r"(?:global_state\.|self\.|^  )process_id", set()),
    names.RANKS: (r"(?:global_state\.|self\.|^  )num_processes", set()),
    names.CLIENT: (r"global_state\.client", set()),
    names.JOIN: (r"global_state\.initialize|^  def initialize(?=\(self,)", set()),
    names.LEAVE: (r"global_state\.shutdown|^  def shutdown(?=\(self\):\n    if self.(?:preemption|client))", set()),
    names.SHARING: (r"config\.share_binary_between_hosts|^share_binary_between_hosts", set()),
    names.JITTED_CALL: (r"\b_cpp_pjit", {"names"}),
    names.FROM_HLO: (r"\bfrom_hlo", {"names"}),
    names.ARGUMENT_TYPES: (
        r"all_args_info\.in_avals|^  in_avals(?=: .*\n  debug_info)",
        {"names"},
    ),
    names.LOWERING: (r"\bcompile_args", WITH_LOWERING),
    names.LOWERED: (r"(?<=[.\"])_lowering", WITH_LOWERING),
    names.IR_CONTEXT: (r"\bmake_ir_context", {"replaying"}),
    names.THREAD_POOL: (r"\bglobal_thread_pool", set()),
    names.REGISTER_PASS: (r"\bregister_hlo_module_transformation", set()),
    names.XLA: (r"(?:lib import |^import jaxlib\.xla_client as )xla_client", {"loading", "replaying", "pickles"}),
    names.CUDA_PATH: (r"\bcuda_path", set()),
}


FOR_THE_GUARD = {
    names.CONTEXT_NAMES: "would compile: x changed from f32[2] to f32[3].",
    names.TRACES: "would compile: x changed from f32[2] to f32[3].",
    names.LOWERINGS: "would compile: it is called with x: f32[3].",
}
# Names that have nothing to do with each other share a copy, if no loss of one's could hide another's.
TOGETHER = [
    [names.WRITE, names.OPEN, names.COMPRESS, names.NEW_SIGNATURE, names.THREAD_POOL],
    [names.IS_USED, names.SLOT, names.DECOMPRESS, names.TRACE_SCOPE, names.CUDA_PATH],
    [names.RESET, names.VERIFIER, names.TRACE_CONTEXT, names.RANK],
    [names.IS_OPENED, names.INTERFACE, names.TRACING_CALL, names.HARDWARE],
    [names.SLOT_LOCK, names.REGISTER_PASS, names.BACKENDS, names.BYTECODE, names.CLEAR],
    [names.CUSTOM_HOOK, names.LABELLED_KEY, names.JITTED_CALL],
    [names.FLAG_PREFIXES, names.TIMER, names.ARGUMENT_TYPES],
    [names.IR_CONTEXT, names.LOOKUP, names.FROM_HLO],
]
FOR_DIRECT_MODE = {names.REQUEST, names.LOOKUP, names.KEY, names.COMPONENT, names.JITTED_CALL, names.TRACE_CONTEXT}
FOR_DIRECT_MODE |= {names.TIMER, names.IR_CONTEXT, names.XLA, names.LABELLED_KEY, names.LOWERED, names.LOWERING}
FOR_JOBS = [names.RANKS, names.CLIENT, names.JOIN, names.LEAVE, names.SHARING]
ALONE = [[name] for name in RENAMINGS if name not in itertools.chain(FOR_THE_GUARD, FOR_JOBS, *TOGETHER)]


def direct_if(is_lost):
    """Where it is not offered, `doctor` does not try it."""
    return {"direct"} if is_lost and OWN_PYTHON.at_least("0.12.1") else set()


@functools.cache
def sources():
    return {path.relative_to(JAX): path.read_text() for path in JAX.rglob("*.py")}


class ChangedJax:
    """Links to JAX's files and their bytecode, but for those that are edited."""

    def __init__(self, project):
        self.project, self._folder, self._texts = project, project.root / "changed" / "jax", dict(sources())
        shutil.copytree(JAX, self._folder, copy_function=os.symlink)
        project.env |= {"PYTHONPATH": self._folder.parent, "PYTHONDONTWRITEBYTECODE": None}

    def edit(self, pattern, replacement, only=None, word=""):
        """`word` is part of every match. Finding it is far quicker than trying the pattern on all of JAX."""
        has_matched = False
        for path in [Path("_src", only)] if only else [path for path, text in self._texts.items() if word in text]:
            text, matches = re.subn(pattern, replacement, self._texts[path], flags=re.MULTILINE)
            if matches:
                has_matched, self._texts[path] = True, text
                (self._folder / path).unlink()
                (self._folder / path).write_text(text)
        assert has_matched, f"this JAX has no {pattern}"

    def rename(self, name):
        pattern, word = RENAMINGS[name][0], name.path.rpartition(".")[2]
        self.edit(rf"(?:{pattern})\b", r"\g<0>_renamed", word=word if word in pattern else "")
        if name == names.CLIENT:
            self.edit(r"\bself\.client\b|^  client(?=:)", r"\g<0>_renamed", "distributed.py")
        if name == names.XLA:
            self.edit(r"(lib import xla_client_renamed)(?! as)", r"\1 as xla_client")
            self.edit(r"(?<![\w.])xla_client\b(?!_)", "xla_client_renamed", "lib/__init__.py")

    def add_first_parameter(self, name):
        """JAX's own calls pass it. Ours do not know it, so it has a default, and then so must the rest."""
        module = f"{name.module}.py"
        tree = ast.parse(self._texts[Path("_src", module)])
        [arguments] = [node.args for node in tree.body if getattr(node, "name", None) == name.path]
        arguments.args.insert(0, ast.arg("added"))
        arguments.defaults[:0] = [ast.Constant(None)] * (len(arguments.args) - len(arguments.defaults))
        self.edit(r"(?s)\A.*", lambda _: ast.unparse(tree), module)
        prefix = r"(?<!def )\b" if name.path.startswith("_") else rf"\b{name.module}\."
        self.edit(rf"{prefix}{name.path}\(", r"\g<0>'added', ", word=name.path)

    def not_working(self):
        """As `doctor` finds by trying each."""
        findings = self.project.json("doctor", status=None)["findings"]
        tried = {row["check"].removeprefix("capability-"): row for row in findings if "capability-" in row["check"]}
        assert tried.keys() == DESCRIPTIONS.keys() | direct_if(True), findings
        return {capability for capability, row in tried.items() if row["severity"] != "ok"}


@pytest.fixture
def changed(project):
    project.program()
    return ChangedJax(project)


def assert_one_warning_of(done, lost):
    assert len(done.warnings) == bool(lost), done.stderr
    if lost:
        gone, kept = re.search(r"Lost: (.*)\. Still working: (.*)\. Upgrade", done.warnings[0]).groups()
        assert set(gone.split("; ")) == {DESCRIPTIONS[capability] for capability in lost}
        assert set(kept.split("; ")) - {"nothing"} == {DESCRIPTIONS[each] for each in DESCRIPTIONS.keys() - lost}


def assert_the_gate_works(project, lost):
    cold = project.hooked(flags=["--fail-on-miss"], status=1)
    warm = project.hooked(flags=["--fail-on-miss"])
    assert [(done.report["hits"], done.report["requests"]) for done in (cold, warm)] == [(0, 2), (2, 2)]
    assert (cold.score, warm.score, cold.printed) == ((0, 2), (2, 2), warm.printed)
    assert [miss["stored"] for miss in cold.report["misses"]] == [True, True]
    assert len(list(project.cache.glob(".jaxcache/records/*"))) == (0 if "keys" in lost else 2)
    assert_one_warning_of(cold, lost)
    return cold


def test_every_name_that_we_use_is_altered_here():
    assert RENAMINGS.keys() | {names.OLD_LOWERINGS, names.OLD_SHARING} == {
        name for name in vars(names).values() if isinstance(name, names.Name)
    }


@pytest.mark.jax
@pytest.mark.parametrize("renamed", [*TOGETHER, *ALONE], ids=lambda renamed: ",".join(name.path for name in renamed))
def test_a_name_that_is_renamed_costs_only_what_needs_it(changed, renamed):
    for name in renamed:
        changed.rename(name)
    lost = {capability for name in renamed for capability in RENAMINGS[name][1]}
    cold = assert_the_gate_works(changed.project, lost)
    assert all(str(name) in cold.warnings[0] for name in renamed if RENAMINGS[name][1])
    assert changed.not_working() == lost | direct_if(FOR_DIRECT_MODE.intersection(renamed))


@pytest.mark.jax
@pytest.mark.parametrize("name", [*FOR_THE_GUARD, names.TIMER], ids=str)
def test_the_guard_never_lets_a_compilation_by(changed, name):
    changed.rename(name)
    guarded = """
        import jaxcache_cli
        double = jax.jit(lambda x: x * 2)
        double(np.ones(2, "f4"))
        with jaxcache_cli.forbid_compiles():
            double(np.ones(3, "f4"))
    """
    done = changed.project.stock(changed.project.program(guarded), status=1)
    assert FOR_THE_GUARD.get(name, "so forbid_compiles cannot see what it compiles") in done.stderr


@pytest.mark.jax
@pytest.mark.parametrize("name", FOR_JOBS, ids=str)
def test_ranks_that_cannot_agree_all_compile_and_say_so_once(changed, name):
    changed.rename(name)
    rank_program(changed.project, SAME_KEYS, "compiled('step'), jax.clear_caches(), compiled('step')")
    done = forked_job(changed.project, 2, env=SHARE_BINARY)
    assert (
        outcomes(done) == {"step": "miss miss miss miss"}
        and len(changed.project.stored(changed.project.root / "disk0/cache")) == 1
    )
    assert len(done.warnings) == 1 and f"it has no {name}" in done.warnings[0]
    assert {miss["reason"] for miss in done.report["misses"]} == {"other-ranks"}


@pytest.mark.jax
def test_parameters_that_are_added_and_moved_change_nothing(changed):
    for name in (names.REQUEST, names.WRITE, names.KEY, names.COMPONENT, names.LOOKUP, names.LABELLED_KEY):
        changed.add_first_parameter(name)
    assert_the_gate_works(changed.project, set())
    assert changed.not_working() == set()


@pytest.mark.jax
def test_a_parameter_that_we_need_is_renamed(changed):
    changed.edit(r"\bhashfn\b", "feed", "cache_key.py")
    cold = assert_the_gate_works(changed.project, WITH_KEYS)
    assert "_log_cache_key_hash does not take hashfn" in cold.warnings[0]
    for command in (["fingerprint"], ["verify", "--load"]):
        assert "does not take hashfn" in changed.project.fails(*command)
    assert changed.project.json("prune", "--unused")["removed"] == []


@pytest.mark.jax
def test_install_warns_once_however_often_it_is_called(changed):
    changed.rename(names.COMPONENT)
    changed.project.program(before="import jaxcache_cli; jaxcache_cli.install(); jaxcache_cli.install('cache')")
    assert_one_warning_of(changed.project.stock(), WITH_KEYS)
    assert changed.project.stock().score == (2, 2)


@pytest.mark.jax
def test_a_key_that_its_components_do_not_make_gets_no_record(changed):
    changed.edit(r"^(  sym_name = .*)", r"  hash_obj.update(b'unreported')\n\1", "cache_key.py")
    cold = assert_the_gate_works(changed.project, WITH_KEYS)
    assert "do not hash to it" in cold.warnings[0]
    assert changed.not_working() == WITH_KEYS | direct_if(True)


@pytest.mark.jax
def test_without_our_store_requests_are_still_counted_and_recorded(changed):
    changed.rename(names.SLOT), changed.rename(names.OPEN)
    assert_the_gate_works(changed.project, {"store", "waiting"})
    assert changed.project.json("explain", "step")["key_verified"]
    changed.project.program(TWO_FUNCTIONS.replace("x * 3", "x + 4"))
    changed.project.hooked(flags=["--read-only"])
    assert len(changed.project.stored()) == 2


@pytest.mark.jax
def test_where_nothing_can_count_the_gate_and_prune_unused_refuse(changed):
    project = changed.project
    project.hooked()
    stale = project.add("jit_stale")
    for name in (names.LOOKUP, names.SLOT, names.OPEN):
        changed.rename(name)
    done = project.hooked(flags=["--fail-on-miss"], status=2)
    assert done.score == (2, 2) and "could not count requests" in done.stderr
    assert "could not count requests" in project.fails("prune", "--unused") and stale in project.stored()
    installing = "import jaxcache_cli; jaxcache_cli.install()"
    project.hooked(env={"PYTHONPATH": None})
    project.stock(project.program(before=installing))
    assert "could not count requests" in project.fails("prune", "--unused")
    assert {"store", "counting"} <= changed.not_working()
    project.cli("doctor", status=1)


@pytest.mark.jax
def test_a_release_that_the_table_lacks_is_asked_for_its_options(project):
    ours = shutil.copytree(ROOT / "jaxcache_cli", project.root / "jaxcache_cli")
    table = json.loads((ours / "formats/releases.json").read_text())
    table["releases"] = {"0.4.30": table["releases"]["0.4.30"]}
    table["debug"] = {number: row for number, row in table["debug"].items() if "fast_math" not in row[0]}
    (ours / "formats/releases.json").write_text(json.dumps(table))

    def options(*arguments):
        explained = project.json("explain", *arguments)
        [summary] = [row["summary"] for row in explained["components"] if row["name"] == "compile_options"]
        return summary.partition(";")[0]

    project.program()
    project.hooked()
    assert options("step") == "the defaults"
    project.hooked(env={"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"})
    assert options("step") == options("step", "--python", project.python.path) == "xla_cpu_enable_fast_math=true"
    other = project.python_with(project.without("jaxlib"))
    assert "nearest releases stand in" in project.json("explain", "step", "--python", other)["note"]
