PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-quick test-direct lint bench docs release

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.installed
	sh examples/demo.sh

# The tests start hundreds of interpreters, which may not be allowed to write bytecode themselves.
test: $(VENV)/.dev-installed
	$(BIN)/python -m compileall -q jaxcache_cli
	$(BIN)/python -m pytest -q -n auto --dist loadgroup --no-loadscope-reorder $(ARGS)

test-quick: $(VENV)/.dev-installed
	$(BIN)/python -m compileall -q jaxcache_cli
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not jax" $(ARGS)

# Direct mode reads bytecode and JAX's internals, so its traps run again on each other Python and JAX that it supports.
test-direct: $(VENV)/.dev-installed
	JAXCACHE_TEST_PYTHONS="$(JAXCACHE_TEST_DIRECT_PYTHONS)" $(BIN)/python -m pytest -q -n auto --dist loadgroup --no-loadscope-reorder \
		tests/hooks/direct/test_traps.py tests/hooks/direct/test_properties.py tests/hooks/direct/test_models.py $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev-installed
	$(BIN)/python -m compileall -q jaxcache_cli
	$(BIN)/python -m benchmarks $(ARGS)

release: $(VENV)/.installed
	$(BIN)/python tools/take_release.py --python $(PYTHON) "$(JAX)"

docs: $(VENV)/.installed
	$(BIN)/python tools/command_reference.py > docs/commands.md
