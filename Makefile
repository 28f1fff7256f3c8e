# Each target installs what it needs into .venv. KERAS_BACKEND=jax or torch picks the backend, and
# ARGS passes options on, as in: make demo ARGS="--dim 2".
PYTHON ?= python3
KERAS_BACKEND ?= tensorflow
export KERAS_BACKEND
# Packages are installed without bytecode. Unless the first import may write it, every process
# compiles TensorFlow anew, which triples the time that it takes to start.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal
BACKEND := $(if $(filter-out tensorflow,$(KERAS_BACKEND)),.venv/has-$(KERAS_BACKEND))
# The tests of a backend's own front end also need the libraries that it works with.
PEERS_jax := .venv/has-flax
PEERS_torch := .venv/has-geoopt
TESTS := .venv/has-dev $(BACKEND) $(PEERS_$(KERAS_BACKEND))
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
GEOOPT := geoopt==0.5.1

.PHONY: demo poses links vowels fashion digits transformer notebooks docs dist test test-slow test-install lint bench accuracy
.PRECIOUS: .venv/has-%

demo: .venv/has-examples $(BACKEND)
	$(BIN)/python examples/wordnet.py $(ARGS)

poses: .venv/has-examples $(BACKEND)
	$(BIN)/python examples/pose_graph.py $(ARGS)

links: .venv/has-examples $(BACKEND)
	$(BIN)/python examples/links.py $(ARGS)

vowels fashion digits transformer: .venv/has-data $(BACKEND)
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python examples/$@.py $(ARGS)

notebooks: .venv/has-notebooks $(BACKEND)
	$(BIN)/jupyter lab notebooks $(ARGS)

docs: .venv/has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

dist: .venv/has-dev
	$(BIN)/python -m build

test: $(TESTS)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(TESTS)
	$(PYTEST) -m slow $(ARGS)

# Installs the wheel, the sdist and the repository's URL, or those that ARGS names.
test-install: .venv/has-dev
	$(BIN)/python -m tests.install $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS are those of the Adam benchmark, which then runs alone.
bench: .venv/has-torch .venv/has-bench
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python benchmarks/adam_step.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-solvers)

# Any one file of benchmarks/, as in: make bench-growth.
bench-%: .venv/has-torch .venv/has-bench
	TF_CPP_MIN_LOG_LEVEL=2 PYTHONPATH=examples $(BIN)/python benchmarks/$*.py $(ARGS)

accuracy: .venv/has-dev $(BACKEND)
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python -m tests.accuracy $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	touch $@

# The version that the tests and the figures in docs/ were run with.
.venv/has-torch: | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	touch $@

# Without PyTorch in place, geoopt would bring the newest.
.venv/has-geoopt: .venv/has-torch
	$(INSTALL) $(GEOOPT)
	touch $@

# What .ci/run needs, in one run of pip.
.venv/has-ci: pyproject.toml .venv/has-torch
	$(INSTALL) --editable ".[dev,flax]" $(GEOOPT)
	touch $(addprefix .venv/has-,dev docs jax flax geoopt ci)
