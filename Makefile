PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench reference install

# All four stages on the bundled digits, from the start each time.
demo: .venv/.installed
	rm -rf demo
	$(BIN)/fecam run --run-dir demo --report

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# Needs CIFAR-100; see docs/performance.md.
bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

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
