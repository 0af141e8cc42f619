# Each target makes its own virtual environment on first use.
PYTHON ?= python3

.PHONY: demo test benchmark reference

demo: .venv-core/installed
	.venv-core/bin/resift demo

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest --numprocesses 2 --dist worksteal

benchmark: .venv/installed
	.venv/bin/python benchmarks/scoring.py $(ARGS)

reference: .venv/installed
	.venv/bin/python docs/generate_reference.py > docs/reference.md

# The core alone, built and installed as a user gets it.
.venv-core/installed: pyproject.toml $(shell find src -type f -not -name '*.pyc')
	$(PYTHON) -m venv .venv-core
	.venv-core/bin/python -m pip install --quiet .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --group dev --editable '.[study,datasets,formats,serve,cluster]'
	touch $@
