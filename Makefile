# Needs Python 3.11 or later. Everything else is installed inside the checkout, in .venv and .tools.

PYTHON ?= $(shell command -v python3.11 >/dev/null && python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
PYTEST_ARGS ?= -n 3

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
REDIS := $(if $(shell command -v redis-server || command -v valkey-server),,.tools/redis-server/.installed)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/redis-server/bin:$(CURDIR)/.tools/docker-compose/bin

.PHONY: demo test test-oldest properties bench lightning lightning-elastic torchrun lint format constraints clean

demo: .venv/.installed $(REDIS)
	@$(BIN)/admitq demo

test: .venv/.installed-dev $(REDIS)
	$(BIN)/pytest $(PYTEST_ARGS)

# The scheduler's properties, on many more random pools than `test` has time for.
properties: .venv/.installed-dev
	ADMITQ_SEEDS=$${ADMITQ_SEEDS:-0:200} $(BIN)/pytest $(PYTEST_ARGS) tests/scheduler/policy/test_*properties.py

# The peers get an environment of their own, since Celery pins another python-dateutil than ours.
bench: .venv/.installed $(REDIS)
	$(BIN)/python -m venv .tools/bench
	grep -v ^python-dateutil constraints.txt > .tools/bench/constraints.txt
	.tools/bench/bin/pip install --quiet -c .tools/bench/constraints.txt -e . -r benchmarks/speed/peers.txt
	.tools/bench/bin/python -m benchmarks.speed
	.tools/bench/bin/python benchmarks/core.py
	.tools/bench/bin/python benchmarks/run.py

# PyTorch is large, so it gets an environment of its own.
lightning: .tools/lightning/.ready $(REDIS)
	.tools/lightning/bin/python -u examples/lightning/run.py

lightning-elastic: .tools/lightning/.ready $(REDIS)
	.tools/lightning/bin/python -u examples/lightning/elastic.py

torchrun: .tools/lightning/.ready $(REDIS)
	.tools/lightning/bin/python -u examples/torchrun/run.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Pins what .venv holds now. To upgrade, empty constraints.txt and run `make clean constraints`.
constraints: .venv/.installed-dev
	{ echo '# The versions that the tests run on. `make constraints` writes this file.'; \
	  $(BIN)/python -m pip list --format=freeze --exclude admitq --exclude pip --exclude setuptools; \
	} > constraints.txt

clean:
	rm -rf .venv .tools dist .*_cache .hypothesis

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("admitq needs Python 3.11 or later: make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e . py-rattler
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch .venv/.installed $@

.tools/lightning/.ready: pyproject.toml constraints.txt examples/lightning/requirements.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -c constraints.txt -e . -r examples/lightning/requirements.txt
	@touch $@

.tools/%/.installed:
	@$(MAKE) --no-print-directory .venv/.installed
	$(BIN)/python scripts/install_tool.py $* $(@D)
	@touch $@

# The tests on the oldest redis-py that pyproject.toml allows, in an environment of its own.
test-oldest: $(REDIS) | $(BIN)/python
	$(BIN)/python -m venv .tools/oldest
	{ grep -v ^redis== constraints.txt; sed -n 's/^ *"redis>=\([0-9.]*\),.*/redis==\1/p' pyproject.toml; \
	} > .tools/oldest/constraints.txt
	.tools/oldest/bin/pip install --quiet --disable-pip-version-check -c .tools/oldest/constraints.txt -e '.[dev]'
	PATH="$(CURDIR)/.tools/oldest/bin:$$PATH" .tools/oldest/bin/pytest $(PYTEST_ARGS)
