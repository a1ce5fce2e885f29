# Each target builds what it needs in .venv, from the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# One worker more than there are cores, since many tests wait for a process or a timeout.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 4))')
# The files keep their order, since xdist would put those with a few long tests last.
PARALLEL = -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder
TREE_TESTS := tests/test_crossing.py tests/engine/test_random_deploys.py
PINS := pyproject.toml constraints.txt
# Many tests start a process, which would compile rath again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-trees test-services test-real test-lowest test-vendors coverage lint docs bench pins

demo: .venv/.demo
	$(BIN)/rath demo

# `make test ARGS="-p randomly"` shuffles the order. Warnings are always errors.
test: .venv/.test
	$(BIN)/pytest $(PARALLEL) $(addprefix --ignore=,$(TREE_TESTS)) $(ARGS)

test-slow: .venv/.test
	$(BIN)/pytest $(PARALLEL) --dist load -m "slow and not service" $(ARGS)

TREES ?= 40
test-trees: .venv/.test
	TREES=$(TREES) $(BIN)/pytest $(PARALLEL) --dist load $(TREE_TESTS)

test-services: .venv/.all .venv/.docs
	$(BIN)/pytest $(PARALLEL) -m service

test-real: .venv/.all
	$(BIN)/pytest -q -m real

# The quick and the slow tests, on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv/.test
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip compile -q pyproject.toml --extra all --resolution lowest-direct \
		--python $(BIN)/python -o .venv/lowest/pins.txt
	$(BIN)/uv pip install -q --python .venv/lowest -c .venv/lowest/pins.txt -e ".[all,dev]"
	.venv/lowest/bin/pytest $(PARALLEL) -m "not (real or service or pinned)" $(ARGS)

# The tests of the model clients, on the lowest and on the newest litellm and openai that
# pyproject.toml allows. `make test` and `make test-slow` have the pinned ones.
VENDOR_TESTS := $(filter-out tests/llm/test_local% tests/llm/test_encoder% %_fuzz_local.py,$(wildcard tests/llm/test_*.py))
test-vendors: test-vendors-lowest-direct test-vendors-highest
test-vendors-%: .venv/.test
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/vendors-$*
	grep -oE '"(litellm|openai)[^"]*>=[^"]*"' pyproject.toml | tr -d '"' \
		| $(BIN)/uv pip compile -q - --no-deps --resolution $* --python $(BIN)/python \
		> .venv/vendors-$*/pins.txt
	$(BIN)/uv pip install -q --python .venv/vendors-$* -c .venv/vendors-$*/pins.txt -e . \
		hypothesis pytest pytest-timeout pytest-xdist
	grep == .venv/vendors-$*/pins.txt
	.venv/vendors-$*/bin/pytest $(PARALLEL) -m "not (real or service or pinned)" $(VENDOR_TESTS) $(ARGS)

# Of the quick, the slow and the service tests together.
coverage: .venv/.all .venv/.docs
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PARALLEL) -m "not real"
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

lint: .venv/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual in site/. A broken link, or a page that is not in the navigation, fails it.
docs: .venv/.docs
	$(BIN)/mkdocs build --strict -f docs/config/mkdocs.yml

# About 15 minutes, on an idle machine. `make bench ARGS=--write` also updates docs/explanation/performance.md.
bench: .venv/.test
	$(BIN)/python benchmarks/peers/run.py $(ARGS); peers=$$?; \
		$(BIN)/python benchmarks/idle.py || peers=1; \
		$(BIN)/python benchmarks/context.py $(filter --write,$(ARGS)) || peers=1; \
		$(BIN)/python benchmarks/peers/durable.py $(filter --write,$(ARGS)) || peers=1; \
		$(BIN)/python benchmarks/growth.py $(filter --write,$(ARGS)) && exit $$peers

# Moves every pin to the newest version that pyproject.toml allows.
pins: $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.11 \
		--upgrade --no-header --no-annotate -o constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rath needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRAS = local,routing,search
.venv/.test: EXTRAS = dev
.venv/.docs: EXTRAS = docs
.venv/.all: EXTRAS = all,dev
.venv/.demo .venv/.test .venv/.docs .venv/.all: $(PINS) | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[$(EXTRAS)]"
	@# pip would compile on one core. Some packages ship files that are not valid Python.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	@touch $@
