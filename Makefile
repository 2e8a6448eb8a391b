PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test sweep lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py fastdual/kernel/rows.cpp
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/dualcheck demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

sweep: $(INSTALLED)
	DUALCHECK_SEEDS=18 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
