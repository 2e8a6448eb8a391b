PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
UV := .venvs/uv/bin/uv
OLDEST_PYTHON := 3.11
NEWEST_PYTHON ?= 3.14
# The tests that lean most on other packages: exporters, solvers, workers and the command line.
QUICK := tests/test_docs.py tests/released tests/exact/lp/test_lp.py tests/exact/milp/test_milp.py \
	$(patsubst %,tests/fastdual/%.py,test_bounds graph/test_precision importers/test_trace) \
	$(patsubst %,tests/fastdual/importers/test_onnx_%.py,exporters file folding ops) \
	$(patsubst %,tests/crosscheck/%.py,cli/test_cli pages/test_html decide/test_verify) \
	$(patsubst %,tests/crosscheck/%.py,commands/test_evidence commands/test_workers train/test_train_edges)

.PHONY: install demo test sweep lint test-versions test-lowest test-newest

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard fastdual/boxes/kernel/*.h) fastdual/boxes/kernel/rows.cpp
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

test-versions: test-lowest test-newest

test-lowest: VERSION := $(OLDEST_PYTHON)
test-lowest: RESOLUTION := lowest-direct
test-newest: VERSION := $(NEWEST_PYTHON)
test-newest: RESOLUTION := highest
test-lowest test-newest: test-%: $(UV)
	$(UV) venv --quiet --clear --python $(VERSION) .venvs/$*
	$(UV) pip install --python .venvs/$* --resolution $(RESOLUTION) --editable '.[test]'
	.venvs/$*/bin/pytest $(QUICK)

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv
