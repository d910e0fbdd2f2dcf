PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: demo test test-fast lint install gpu-check lowest

demo: .venv/.product
	$(BIN)/reagent-lite demo

# One thread a process: OpenMP's threads spin, and would starve the other process.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: install
	$(BIN)/python -m benchmarks.devices gpu
	$(BIN)/python -m pytest tests/training/test_gpu.py

# The demo and the tests of online training, with every dependency as old as pyproject.toml allows.
LOWEST := .venv-lowest/bin/python
lowest:
	$(PYTHON) -m venv .venv-lowest
	$(LOWEST) tools/lowest_versions.py > .venv-lowest/constraints.txt
	$(LOWEST) tools/install_torch.py .venv-lowest/constraints.txt
	$(LOWEST) -m pip install --constraint .venv-lowest/constraints.txt --editable '.[ray]' pytest pytest-xdist
	$(LOWEST) -m reagent_lite train --help > /dev/null
	$(LOWEST) -m reagent_lite demo --output runs/lowest
	$(LOWEST) -m pytest tests/pipeline/test_online.py tests/training/test_actors.py

install: .venv/.everything

$(BIN)/python:
	@$(PYTHON) tools/check_system.py
	$(PYTHON) -m venv .venv

# The demo leaves out PySpark, Ray and the development tools, which are over a gigabyte.
.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python tools/install_torch.py constraints.txt
	$(PIP) --editable .
	@touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python tools/install_torch.py constraints.txt
	$(PIP) --editable '.[spark,minari,ray,dev]'
	@touch $@ .venv/.product
