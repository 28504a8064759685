PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/locked.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint $(PINS)
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup
SITE := -c 'import site; print(site.getsitepackages()[0])'

# The tools share the tests' harness.
export PYTHONPATH := tests/support
# Many containers set this, and uv installs no bytecode, so each process of the tests would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-oldest test-deepspeed test-axolotl lock lint bench sanitize check-ascend

run: $(VENV)/.compare
	$(BIN)/rooftile compare $(or $(ARGS),--script examples/sft.py)

test: $(VENV)/.dev
	$(PYTEST) --quick $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv/oldest PINS=requirements/oldest.txt

# Once DeepSpeed is installed, other libraries import it, so it gets an environment of its own. It needs a C++ compiler.
test-deepspeed:
	$(MAKE) .venv/deepspeed/.dev VENV=.venv/deepspeed
	.venv/deepspeed/bin/uv pip install --python .venv/deepspeed/bin/python --constraint $(PINS) deepspeed==0.20.4
	PATH="$(CURDIR)/.venv/deepspeed/bin:$$PATH" .venv/deepspeed/bin/pytest -k deepspeed $(ARGS)

# Axolotl pins its own versions of everything.
test-axolotl: | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(BIN)/python .venv/axolotl
	$(BIN)/uv pip install --python .venv/axolotl/bin/python --editable . axolotl==0.19.0 hypothesis pytest
	.venv/axolotl/bin/pytest tests/integrations/test_axolotl.py $(ARGS)

# Moves every pin to the newest release that pyproject.toml allows.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --quiet --upgrade --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements/locked.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every op and every training job against every peer. The cases are sized for an H200. ARGS go to `bench trainer`.
bench: $(VENV)/.dev
	$(INSTALL) liger-kernel==0.8.7 cut-cross-entropy==25.1.1 torchao==0.17.0
	$(BIN)/rooftile bench $$($(BIN)/python -c 'from rooftile.bench.providers import OP_WORKLOADS as ops; print(*ops)') \
		--seconds 0.5 --output bench-results/h200.json \
		--provider 'rooftile-triton*' --provider 'rooftile-cutile*' --provider '[!r]*'
	PYTHONPATH=tools:tests/support $(BIN)/python tools/gpu/warm_caches.py
	$(BIN)/rooftile bench training_step --seconds 0.5 --output bench-results/h200-steps.json \
		--provider rooftile-triton --provider '[!r]*'
	$(BIN)/rooftile bench trainer --output bench-results/h200-trainers.json $(ARGS)
	cp bench-results/h200.json bench-results/h200-steps.json bench-results/h200-trainers.json benchmarks/results
	$(BIN)/python tools/report.py

# With caching off each tensor is its own allocation, so that any overrun shows.
SANITIZER = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --target-processes application-only --launch-timeout 0
GLUON = regex=^_(adapted_outputs|gated_outputs|input_gradient|sorted_|exp_products)

# Needs an NVIDIA GPU. Racecheck always reports Triton's own code in the Gluon kernels, so those are listed for reading.
sanitize: $(VENV)/.dev
	set -e; for backend in triton cutile; do for tool in memcheck racecheck; do \
		skip=$$([ $$tool = memcheck ] || echo '--kernel-name-exclude $(GLUON)'); \
		ROOFTILE_BACKEND=$$backend $(SANITIZER) --tool $$tool --error-exitcode 1 \
			--kernel-name 'regex=^_[a-z]' $$skip $(BIN)/python tools/sanitize.py; \
	done; done
	$(SANITIZER) --tool racecheck --kernel-name '$(GLUON)' $(BIN)/python tools/sanitize.py

# Huawei's Triton cannot share an environment with the usual one, so it gets its own, which borrows PyTorch.
check-ascend: .venv/ascend/.installed
	.venv/ascend/bin/python tools/ascend.py

.venv/ascend/.installed: | $(VENV)/.dev
	$(BIN)/python -m venv .venv/ascend
	.venv/ascend/bin/pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy==1.26.*' setuptools
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv/ascend/bin/python $(SITE))/dev.pth"
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements/locked.txt uv

# One stamp file per installed extra.
$(VENV)/.compare $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(PINS) | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@
