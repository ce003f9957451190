# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= 2.13.0
# The CUDA tests need a CUDA build of torch, which the default one may not be.
CUDA_TORCH ?= $(patsubst 2.13.0,2.14.1,$(TORCH))
OLDEST_TORCH := 2.11.0
BENCH ?= compare
ARGS ?=

VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
CUDA_VENV := .venv-$(CUDA_TORCH)
CUDA_PYTHON := $(CUDA_VENV)/bin/python
OLDEST_VENV := .venv-$(OLDEST_TORCH)
# Compiling every module of torch in advance takes longer than compiling those that are used.
PIP_INSTALL := -m pip install --quiet --no-compile
# Those must then be cached, or each of the tests' many processes would compile them again.
unexport PYTHONDONTWRITEBYTECODE
# Two test processes share the cores, so their idle threads must not spin.
PYTEST := -m pytest -n 2 --dist worksteal
cuda_tests = $(1) -m model_gpu --computing --if-needed $(1) $(PYTEST) -m cuda
test test-oldest test-twin test-sanitized: export OMP_WAIT_POLICY := passive
# The oldest torch repeats the tests that depend on its allocator and on its build of the core.
FOLDING_TESTS := tests/step/test_folding.py::test_random_programs
OLDEST_TESTS := $(wildcard tests/backends/test_cuda_pool*.py) $(FOLDING_TESTS)
OLDEST_TESTS += tests/promises/test_hard_cases.py::test_settled_steps
# The twin and the sanitized core repeat the tests that reach most of a core.
CORE_TESTS := tests/step/test_following.py tests/promises/test_surroundings.py tests/promises/test_random_programs.py::test_same_bits_at_random_budgets
TWIN_TESTS := $(CORE_TESTS) tests/promises/test_lifecycle.py tests/promises/test_hard_cases.py::test_settled_steps
SANITIZERS := CXXFLAGS="-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
SANITIZERS += LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)"
SANITIZERS += ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 PYTHONMALLOC=malloc
BUILD_CORE := -c "from superneurons._core.build import load_native; load_native()"
with_oldest_torch = PYTHONPATH=$$($(OLDEST_VENV)/bin/python -c "import site; print(site.getsitepackages()[0])")
# ARGS may select tests for only one of the two runs, and pytest ends with 5 when it has none.
OR_NONE := || test $$? = 5
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/superneurons/_backends/native/* src/superneurons/_backends/*/native/*)

.PHONY: install install-cpu cuda-torch demo test test-oldest test-twin test-sanitized test-long lint bench bench-gpu bench-cards paper clean

install: install-cpu $(CUDA_VENV)/installed-gpu

install-cpu: $(VENV)/installed-dev

cuda-torch: $(CUDA_VENV)/with-torch

# Tests would build these on first use, one at a time.
.PHONY: cores core-cpu core-cuda core-sanitized model-gpu
cores: core-sanitized core-cpu core-cuda model-gpu

core-cpu: $(VENV)/installed-dev
	$(BIN)/python $(BUILD_CORE)

core-sanitized: $(VENV)/installed-dev
	$(SANITIZERS) $(BIN)/python $(BUILD_CORE)

core-cuda: $(CUDA_VENV)/installed-gpu
	$(CUDA_PYTHON) $(BUILD_CORE)

model-gpu: $(CUDA_VENV)/installed-gpu
	$(CUDA_PYTHON) -m model_gpu --computing --if-needed $(CUDA_PYTHON) -c "import model_gpu; model_gpu.prepare_torch()"

demo: $(VENV)/installed
	$(BIN)/superneurons demo $(ARGS)

test: install
	$(BIN)/python $(PYTEST) -m "not cuda" $(ARGS) $(OR_NONE)
	$(call cuda_tests,$(CUDA_PYTHON)) $(ARGS) $(CUDA_ARGS) $(OR_NONE)

# The oldest torch goes ahead of the CUDA tests' own, so that nothing else is installed or built again.
test-oldest: $(CUDA_VENV)/installed-gpu $(OLDEST_VENV)/with-torch
	export $(with_oldest_torch) && \
	$(CUDA_PYTHON) -c "import torch; assert torch.__version__.startswith('$(OLDEST_TORCH)')" && \
	$(call cuda_tests,$(CUDA_PYTHON)) $(OLDEST_TESTS) $(CUDA_ARGS)

test-twin: install
	SUPERNEURONS_CORE=python $(BIN)/python $(PYTEST) -m "not cuda" $(TWIN_TESTS)
	SUPERNEURONS_CORE=python $(call cuda_tests,$(CUDA_PYTHON)) tests/step/test_following.py tests/memory/test_attention.py $(CUDA_ARGS)

# A sanitizer's own memory would count against a real budget.
test-sanitized: core-sanitized
	$(SANITIZERS) $(BIN)/python $(PYTEST) -m "not cuda" -k "not budget_holds" $(CORE_TESTS) $(FOLDING_TESTS)

test-long:
	$(MAKE) test ARGS="--programs 5000 --all-operators --full-size $(ARGS)"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-dev
	$(BIN)/python benchmarks/$(BENCH).py $(ARGS)

bench-gpu: $(CUDA_VENV)/installed-gpu
	$(CUDA_PYTHON) -m benchmarks.gpu $(ARGS)

bench-cards: $(CUDA_VENV)/installed-gpu
	$(CUDA_PYTHON) -m benchmarks.cards $(ARGS)

paper: $(VENV)/installed-dev
	$(BIN)/python benchmarks/paper.py $(ARGS)

clean:
	rm -rf .venv-* build dist results src/*.egg-info src/superneurons/_backends/*/*.so

.PRECIOUS: .venv-%/with-torch .venv-%/installed
.venv-%/with-torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) "torch==$*"
	touch $@

.venv-%/installed: .venv-%/with-torch $(BUILD_INPUTS)
	$(@D)/bin/python $(PIP_INSTALL) "torch==$*" --editable .
	touch $@

.venv-%/installed-dev: .venv-%/with-torch $(BUILD_INPUTS)
	$(@D)/bin/python $(PIP_INSTALL) "torch==$*" --editable ".[dev]"
	touch $@

.venv-%/installed-gpu: .venv-%/with-torch $(BUILD_INPUTS)
	$(@D)/bin/python $(PIP_INSTALL) "torch==$*" --editable ".[gpu-tests]"
	touch $@
