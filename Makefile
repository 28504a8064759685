PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.compare
	$(BIN)/rooftile compare $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp file per installed extra.
.venv/.compare .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
