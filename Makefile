# Every target sets up what it needs. Pass options as ARGS, for example: make test ARGS="-k relay"
PYTHON ?= python3
# The tests mostly wait for daemons, so more workers than cores pay off. On two cores, five are far slower than four.
WORKERS ?= 4
BIN := .venv/bin
READY := .venv/ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: test test-quick test-benchmarks demo lint bench chaos differential packages test-packages lock

test: $(READY)
	$(BIN)/python -m gridmanager_sandbox.tools $(BIN)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder -m "not benchmarks" $(ARGS)

test-benchmarks: $(READY)
	$(BIN)/pytest -m benchmarks tests/product $(ARGS)

# The rules: what needs no daemons, less the tests of commands, servers and hooks, which start processes.
test-quick: $(READY)
	$(BIN)/python -m gridmanager_sandbox.tools $(BIN)
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m "not daemons" --ignore tests/operator --ignore tests/report $(ARGS)

demo: $(READY)
	$(BIN)/gridmanager demo $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

chaos: $(READY)
	$(BIN)/python -m benchmarks.chaos $(ARGS)

differential: $(READY)
	$(BIN)/python -m benchmarks.differential $(ARGS)

packages: $(READY)
	$(BIN)/python packaging/build.py

# It needs root: it boots a throwaway Debian.
test-packages: packages
	$(BIN)/pytest packaging/tests --import-mode prepend $(ARGS)

# Run this after changing a dependency in pyproject.toml.
lock: $(READY)
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --python-version 3.11 \
		--custom-compile-command "make lock" --output-file requirements.lock

$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --editable .
	touch $@
