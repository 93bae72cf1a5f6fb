"""A journal stays bounded, and still adds up."""

import random

import pytest

from jaxcache_cli.runs.journal import THE_REST, Repeats


def work(name, seconds):
    function = {"name": name, "kind": "own", "file": "model.py", "line": 1}
    spans = [("trace", 0.0, seconds), ("load", seconds, 1.0)]
    return {"event": "work", "function": function, "time": 0.0, "thread": 1, "spans": spans, "outcome": "hit"}


def count(lines):
    return sum(line.get("count", 1) for line in lines)


def test_lines_grow_with_the_logarithm_and_lag_by_a_hundredth():
    journal, lines, generator, seconds = Repeats(), [], random.Random(0), 0
    for number in range(1, 50_001):
        seconds += (length := generator.randrange(1, 9))
        lines += journal.add_work(work("step", length))
        if number in (199, 1000, 50_000):
            assert len(lines) == number == 199 or number * 0.99 <= count(lines) <= number
    lines += journal.held()
    assert len(lines) < 800 and count(lines) == 50_000 and journal.held() == []
    assert sum(length for line in lines for phase, _, length in line["spans"] if phase == "trace") == seconds


@pytest.mark.parametrize(("event", "seconds"), [("hit", 2), ("miss", 2000)])
def test_a_key_saves_once_but_compiles_each_time(event, seconds):
    journal = Repeats()
    lines = [line for _ in range(1000) for line in journal.add_request({"event": event, "key": "k", "seconds": 2.0})]
    lines += journal.held()
    assert (count(lines), sum(line["seconds"] for line in lines)) == (1000, seconds) and len(lines) < 400


def test_endless_new_functions_are_summed_and_endless_new_keys_are_owned_up_to(monkeypatch):
    monkeypatch.setattr("jaxcache_cli.runs.journal.MAX_KINDS_OF_WORK", 10)
    monkeypatch.setattr("jaxcache_cli.runs.journal.MAX_KEYS", 10)
    journal = Repeats()
    lines = [line for number in range(5000) for line in journal.add_work(work(f"f{number}", 1))] + journal.held()
    assert len(lines) < 600 and count(line for line in lines if line["function"] == THE_REST) == 4990
    requests = ({"event": "hit", "key": f"k{number}", "seconds": 1.0} for number in range(5000))
    *listed, notice = [line for request in requests for line in journal.add_request(request)]
    assert (len(listed), notice["kind"]) == (10, "uncounted")
