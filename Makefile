PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint sanitize

run: .venv/.compare
	$(BIN)/rooftile compare $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs an NVIDIA GPU. With caching off each tensor is its own allocation, so that any overrun shows.
sanitize: .venv/.dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name 'regex=^_[a-z]' \
		$(BIN)/python -m pytest -q -m odd_shapes

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp file per installed extra.
.venv/.compare .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
