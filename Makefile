PYTHON ?= python3
# The index URL of a CPU or CUDA build of torch, from pytorch.org/get-started. By default pip chooses the build.
TORCH_INDEX ?=
BIN := .venv/bin
READY := .venv/.installed
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo test test-slow test-gpu lint bench bench-gpu

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 is required. Set PYTHON=python3.15.")'
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet --constraint constraints.txt --index-url '$(TORCH_INDEX)' torch)
	$(INSTALL) '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m xnli_tta demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 2 -m '' tests/test_fault_tolerance.py tests/test_distributed.py

test-gpu: $(READY)
	XNLI_TTA_TEST_GPU=1 $(BIN)/pytest -m gpu tests/test_cuda.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(INSTALL) '.[bench]'
	$(BIN)/python -m compileall -q src  # pip has done this for the peers
	$(BIN)/python benchmarks/bench.py $(DATA) $(MBERT) $(XLMR) $(FLAGS)

bench-gpu: $(READY)
	$(INSTALL) '.[bench]'
	$(BIN)/python benchmarks/gpu.py $(DATA) $(FLAGS)
