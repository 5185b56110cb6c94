PYTHON ?= python3
SEED ?= 1
WORKERS ?= 4
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-faults test-long chaos lint bench contracts

demo: .venv/product
	$(BIN)/jobrelay demo

test: lint
	$(BIN)/pytest -m 'not long and not faults' --numprocesses $(WORKERS) --dist worksteal

test-faults: .venv/tools
	$(BIN)/pytest -m 'faults and not long' --numprocesses $(WORKERS) --dist worksteal

test-long: .venv/tools
	$(BIN)/pytest -m long --numprocesses 2 --dist worksteal

chaos: .venv/tools
	$(BIN)/python -m tests.chaos --seed $(SEED)
	$(BIN)/python -m tests.chaos --seed $(SEED) --brokers 3 --jobs 3000 --faults 46

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/tools
	$(BIN)/python -m bench $(ROWS)

contracts: .venv/tools
	$(BIN)/python -m tests.support.contracts

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jobrelay needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing jobrelay into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/tools: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing jobrelay and its test tools into .venv"
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/product
