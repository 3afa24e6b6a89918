VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
HAS_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
BIN := .venv/bin

.PHONY: demo test test-all lint install install-dev docs constraints

demo: .venv/installed
	$(BIN)/raymill demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# TESTS=slow runs only those that `make test` leaves out.
test-all: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "$(TESTS)"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

install-dev: .venv/installed-dev

docs: .venv/installed
	$(BIN)/python scripts/write_config_reference.py

# Pins what the venv holds, except CUDA's packages: torch chooses those, on the machines that have any.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable | grep -vE '^(pip=|setuptools=|triton=|nvidia-|cuda-)' | sed 's/+.*//' > constraints.txt

# A venv of another Python is made again.
ifneq ($(shell $(BIN)/python $(HAS_VERSION) 2>/dev/null && echo same),same)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	@$(PYTHON) $(HAS_VERSION) 2>/dev/null || { echo "raymill needs python$(VERSION) on the PATH: get it with 'uv python install $(VERSION)', or from python.org" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
