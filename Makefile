PYTHON ?= python3
SEED ?= 1
WORKERS ?= 4
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
WITH_NODE := $(BIN)/python -m tests.support.javascript
CLIENT := clients/typescript
APP := examples/photo-app

.PHONY: demo photo-app test test-faults test-long chaos lint bench contracts

demo: .venv/product
	$(BIN)/jobrelay demo

photo-app: .venv/product $(APP)/.next/BUILD_ID
	$(WITH_NODE) $(BIN)/python $(APP)/run.py

test: lint
	$(BIN)/pytest -m 'not long and not faults' --numprocesses $(WORKERS) --dist worksteal

test-faults: .venv/tools
	$(BIN)/pytest -m 'faults and not long' --numprocesses $(WORKERS) --dist worksteal

test-long: .venv/tools
	$(BIN)/pytest -m long --numprocesses 2 --dist worksteal
	$(MAKE) chaos

chaos: .venv/tools
	$(BIN)/python -m tests.chaos --seed $(SEED)
	$(BIN)/python -m tests.chaos --seed $(SEED) --brokers 3 --jobs 3000 --faults 46

lint: .venv/tools $(CLIENT)/dist/index.js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(WITH_NODE) npm --prefix $(CLIENT) run lint

bench: .venv/tools
	$(BIN)/python -m bench $(ROWS)

contracts: .venv/tools $(CLIENT)/node_modules/.package-lock.json
	$(BIN)/python -m tests.support.contracts
	$(BIN)/python -m tests.support.typescript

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

# Without this line, make would keep the output of a compiler that failed, and take it as current.
.DELETE_ON_ERROR:

%/node_modules/.package-lock.json: %/package-lock.json | .venv/product
	$(WITH_NODE) npm --prefix $* ci --ignore-scripts

$(CLIENT)/dist/index.js: $(CLIENT)/node_modules/.package-lock.json $(wildcard $(CLIENT)/src/* $(CLIENT)/*.json)
	$(WITH_NODE) npm --prefix $(CLIENT) run build

$(CLIENT)/build/page.js: $(CLIENT)/dist/index.js $(wildcard $(CLIENT)/test/*)
	$(WITH_NODE) npm --prefix $(CLIENT) run build:tests

$(APP)/.next/BUILD_ID: $(CLIENT)/dist/index.js $(APP)/node_modules/.package-lock.json $(APP)/next.config.ts \
		$(wildcard $(APP)/app/* $(APP)/app/*/* $(APP)/lib/*)
	NEXT_TELEMETRY_DISABLED=1 $(WITH_NODE) $(APP)/node_modules/.bin/next build $(APP)
