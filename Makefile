# Every target makes its own virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Python compiles only the modules that are imported, and must keep the result for the many processes that tests start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-bounds test-python lint docs bench misuse interrupts soak
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(BIN)/python examples/cartpole_dqn.py $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

KERNEL_TESTS := $(addprefix tests/,buffer/test_buffer.py buffer/test_model.py buffer/test_rollout.py classic compiled \
	checkpoint/test_damage.py delivery/test_transfers.py engine/test_coverage.py fields kernels \
	released/test_formats.py samplers table views)

# The tests that exercise the kernels, with every index and argument type checked, in a cache folder of their own.
test-bounds: $(VENV)/.has-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.cache/numba-bounds $(BIN)/python -m pytest -n 2 --dist worksteal \
		-m "not slow" $(KERNEL_TESTS) $(ARGS)

# The kernels as plain Python must give the same results, among them the batches that the first release drew.
test-python: $(VENV)/.has-dev
	NUMBA_DISABLE_JIT=1 $(BIN)/python -m pytest -m "not slow and not bulky and not exhaustive" \
		$(addprefix tests/,fields kernels released/test_draws.py samplers/test_sumtree.py views) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench $(VENV)/.has-plots
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/build_torchrl_tree.py
	$(BIN)/python -m benchmarks $(ARGS)

misuse: $(VENV)/.has-dev
	$(BIN)/python -m tests.soak.misuse

interrupts: $(VENV)/.has-dev
	$(BIN)/python -m tests.soak.interrupts

# The longest goes last, so that the others fail early.
soak: misuse
	$(MAKE) test-python ARGS='-n 2 -m exhaustive'
	$(BIN)/python -m tests.soak $(ARGS)
	$(MAKE) interrupts

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --upgrade pip
	$(INSTALL) torch
	$(INSTALL) --editable ".[$*]"
	touch $@
