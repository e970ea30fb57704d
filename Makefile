# Ray has no build for a newer Python.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench dev

demo: .venv/.base
	$(BIN)/raygrad demo

test: dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(patsubst benchmarks/bench_%.py,bench-%,$(wildcard benchmarks/bench_*.py))

bench-%: .venv/.bench
	$(BIN)/python -m benchmarks.bench_$*

bench-migration_quality: .venv/.bench
	$(BIN)/python -m benchmarks.bench_migration_quality --seed 0
	$(BIN)/python -m benchmarks.bench_migration_quality --seed 2
	$(BIN)/python -m benchmarks.bench_migration_quality distilgpt2 --seed 2 --pairs adamw:lion adamw:sgd lion:adamw

bench-migration_cost: .venv/.bench
	$(BIN)/python -m benchmarks.bench_migration_cost
	$(BIN)/python -m benchmarks.bench_migration_cost --ranks 2
	$(BIN)/python -m benchmarks.bench_migration_cost --ranks 2 --dtype bfloat16 adamw:adafactor adamw:muon muon:adamw

dev: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
