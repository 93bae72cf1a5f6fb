"""The conversation with a worker, where it needs no JAX."""

import sys

import pytest

from jaxcache_cli.hooks.launcher import plain_environment
from jaxcache_cli.workers.protocol import LOAD, SAMPLE
from jaxcache_cli.workers.worker import TaskError, Worker, WorkerDiedError


def ask(python, task, arguments):
    with Worker(str(python), plain_environment()) as worker:
        return list(worker.run(task, arguments))


def test_a_worker_refuses_arguments_of_another_shape():
    with pytest.raises(TaskError, match="does not know"):
        ask(sys.executable, LOAD, {"place": 1})


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        ("echo 'not json'", TaskError, "answer that is not known"),
        ("""echo '{"kind": "result", "value": 1}'""", TaskError, "answer that is not known"),
        ("""echo '{"kind": "later", "value": 1}'""", TaskError, "answer that is not known"),
        ("echo cause >&2; echo 'jaxcache: debug: noise' >&2; exit 3", WorkerDiedError, "status 3: cause$"),
    ],
)
def test_a_broken_worker_is_an_error(project, script, error, words):
    python = project.root / project.write("python", f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    with pytest.raises(error, match=words):
        ask(python, SAMPLE, None)


def test_no_installations_hooks_reach_a_worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/older/site-packages/jaxcache_cli/hooks/boot:/mine")
    assert plain_environment()["PYTHONPATH"] == "/mine"
