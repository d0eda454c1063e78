PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo quick test types all-tests bench gpu paper reference install

# All four stages on the bundled digits, from the start each time.
demo: .venv/.installed
	rm -rf demo
	$(BIN)/fecam run --run-dir demo --report

install: .venv/.installed

# For each edit: every layer, and the commands in brief. It takes under two minutes on two cores.
quick: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m "not slow"

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --no-print-directory --jobs 2 types all-tests

types: .venv/.installed-dev
	$(BIN)/mypy

all-tests: .venv/.installed-dev
	$(BIN)/python -m compileall -q fecam_cli
	$(PYTEST)

# Needs CIFAR-100; see docs/performance.md.
bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU tests and comparisons, in under ten minutes.
gpu: .venv/.installed-dev
	$(BIN)/pytest -q -m devices -k $(if $(filter --miniature,$(ARGS)),cpu,cuda)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The paper's 200 epochs on CIFAR-100. With MINUTES=9 it stops after so long, and goes on next time.
paper: .venv/.installed
	$(BIN)/python -m benchmarks.paper $(if $(MINUTES),--minutes $(MINUTES)) $(ARGS)

reference: .venv/.installed
	$(BIN)/python -m fecam_cli.cli.reference > docs/cli.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@ .venv/.installed
