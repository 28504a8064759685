PYTHON ?= python3
BIN := .venv/bin
SITE := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: run test lint bench sanitize check-ascend

run: .venv/.compare
	$(BIN)/rooftile compare $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every op against every peer, but for our own plain-PyTorch back end. The cases are sized for an H200.
bench: .venv/.dev
	$(BIN)/pip install liger-kernel==0.8.7 cut-cross-entropy==25.1.1
	$(BIN)/rooftile bench --seconds 0.5 --output bench-results/full.json \
		--provider 'rooftile-triton*' --provider 'rooftile-cutile*' --provider '[!r]*'
	cp bench-results/full.json benchmarks/results/h200.json
	$(BIN)/python benchmarks/report.py

# Needs an NVIDIA GPU. With caching off each tensor is its own allocation, so that any overrun shows.
sanitize: .venv/.dev
	set -e; for backend in triton cutile; do for tool in memcheck racecheck; do \
		ROOFTILE_BACKEND=$$backend PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name 'regex=^_[a-z]' $(BIN)/python tests/sanitize.py; \
	done; done

# Huawei's Triton cannot share an environment with the usual one, so it gets its own, which borrows PyTorch.
check-ascend: .venv/ascend/.installed
	.venv/ascend/bin/python tests/ascend.py

.venv/ascend/.installed: | .venv/.dev
	$(BIN)/python -m venv .venv/ascend
	.venv/ascend/bin/pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy==1.26.*' setuptools
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv/ascend/bin/python $(SITE))/dev.pth"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp file per installed extra.
.venv/.compare .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
