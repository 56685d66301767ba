PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-system oldest lint bench bytecode

# The digits example, from the start.
demo: .venv/.has-examples
	rm -rf examples/digits/runs/demo
	$(BIN)/dasktrain run examples/digits/pipeline.yaml --out examples/digits/runs/demo

# The quick tier: all that needs no cluster, and a few whole runs.
test: .venv/.has-test bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -m "not system" $(ARGS)

# The rest. More processes than cores, as many of these mostly wait for a queue or a timeout.
test-system: .venv/.has-test .venv/.mlflow-server bytecode
	$(BIN)/python -m pytest -n 4 --dist worksteal -m system $(ARGS)

# MLflow's server needs an older pyarrow than the tests, so it has an environment of its own.
.venv/.mlflow-server: constraints.txt | $(BIN)/python
	$(BIN)/python -m venv --clear .venv/mlflow-server
	.venv/mlflow-server/bin/python -m pip install --quiet $$(grep '^mlflow==' constraints.txt)
	touch $@

# The lower bounds of pyproject.toml, laid over the test environment.
oldest: .venv/.oldest
	DASKTRAIN_OLDEST=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest tests/repository/oldest.py $(ARGS)

.venv/.oldest: .venv/.has-test
	rm -rf .venv/oldest
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target .venv/oldest $$($(BIN)/python -m tests.repository.oldest)
	touch $@

lint: .venv/.has-lint .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One thread each, since the replays of searches run a process on each core.
bench: .venv/.has-bench .venv/.has-test bytecode
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks $(ARGS)

# pip compiles no editable install. Under PYTHONDONTWRITEBYTECODE, each process would do it again.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q dasktrain

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the package with one of its extras, at the tested versions.
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
