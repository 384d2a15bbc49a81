PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start thousands of Pythons. What they import is compiled once, and nothing else is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench bench-all

# The example wants six GPUs. With fewer it gives them all to tasks; with none it simulates them.
GPUS = $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
SIMULATED = --master 'local-cluster[2,8,8192]' --simulate-gpus 8
REAL = --master 'local-cluster[1,$(GPUS),65536]' $(if $(filter 1 2 3 4 5,$(GPUS)),$(FEW))
FEW = --conf spark.driver.resource.gpu.amount=0 --conf spark.executor.resource.gpu.amount=1

demo: $(VENV)/installed
	$(BIN)/gpuyard submit --properties-file examples/gpus.properties \
		$(if $(filter 0,$(GPUS)),$(SIMULATED),$(REAL)) examples/primes.py

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 4

test-all: test $(VENV)/installed-engines
	$(BIN)/pytest -n 4 -m slow
	$(BIN)/pytest -n 3 -m engines

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks

bench-all: bench
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.delays
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.environments
	$(BIN)/python -m benchmarks.outputs
	$(BIN)/python -m tests.faults.scenario 10000

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
