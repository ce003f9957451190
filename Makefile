# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= 2.13.0
BENCH ?= compare
ARGS ?=

VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
# Two test processes share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/superneurons/_devices/native/*)

.PHONY: demo test test-long lint bench paper clean

demo: $(VENV)/installed
	$(BIN)/superneurons demo $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

test-long: $(VENV)/installed-dev
	$(PYTEST) --programs 5000 --all-operators --full-size $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-dev
	$(BIN)/python benchmarks/$(BENCH).py $(ARGS)

paper: $(VENV)/installed-dev
	$(BIN)/python benchmarks/paper.py $(ARGS)

clean:
	rm -rf .venv-* build dist results src/*.egg-info src/superneurons/_devices/*.so

$(VENV)/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[dev]"
	touch $@
