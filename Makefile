# Each target sets up what it needs in .venv, but for `floors`, which has an environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= .venv-floors
QUICK := -n auto --maxprocesses 4 --dist worksteal --quick

.PHONY: demo test test-all test-arm64 test-windows fuzz floors lint docs bench clean
.PRECIOUS: $(VENV)/has-%
.NOTPARALLEL:

# make demo PHOTO=holiday.jpg
demo: $(VENV)/has-demo
	$(BIN)/python examples/photo.py $(if $(PHOTO),"$(PHOTO)")

# make test ARGS="-k scalars"
test: $(VENV)/has-test
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

# With the tests of tests/slow.txt too.
test-all: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# A sample of the quick tests on another system, under QEMU or Wine. ARGS replaces the sample.
test-arm64 test-windows: test-%: | $(BIN)/pip
	HOST_PYTHON=$(BIN)/python tools/ports/$*.sh -m pytest --quick $(or $(ARGS),--sample=tools/ports/$*.txt)

# Compares generated kernels and programs with plain Python: make fuzz ARGS="--seconds 600"
fuzz: $(VENV)/has-test
	$(BIN)/python -m tests.fuzzing $(ARGS)

# The quick tests on the lowest version of every dependency. Those have wheels for Python 3.11.
floors: $(FLOORS)/installed
	$(FLOORS)/bin/python -m pytest $(QUICK) $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site with a search: open build/docs/index.html.
docs: $(VENV)/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir tools/site . build/docs

# make bench ARGS="--tier cpu --only saxpy sum"
bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(FLOORS) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Treadle needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# One stamp for each of pyproject.toml's extras.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(FLOORS)/installed: pyproject.toml tools/floors.py
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python tools/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --disable-pip-version-check -r $(FLOORS)/floors.txt --editable .
	@touch $@
