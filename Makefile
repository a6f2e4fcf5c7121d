# Each target does the set-up that it needs, through sudo where that takes root.

PYTHON := $(CURDIR)/.venv/bin/python
# Root leaves no bytecode in a checkout that another user owns.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PYTHONDONTWRITEBYTECODE=1)
PYTEST := $(PYTHON) -m pytest -p no:cacheprovider --durations=15 --tb=short
# Tests spend much of their time waiting, so there is one more worker than there are CPUs, up to eight.
WORKERS ?= $(shell seq 2 8 | head -n $$(nproc) | tail -n 1)
PARALLEL := --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
ROUNDS ?= 20

.PHONY: setup demo test test-twins test-firecracker test-deploy test-kubernetes bench bench-firecracker lint protos requirements

.venv/installed: pyproject.toml requirements.txt services/gateway/package-lock.json
	scripts/make_venv.sh
	touch $@

setup: .venv/installed
	$(PYTHON) -m compileall -q cli libs sdk services
	.venv/bin/aenv setup

demo: setup
	$(ROOT) scripts/with_cluster.sh $(PYTHON) examples/rollouts.py

# PARTS narrows a run, as in: make bench PARTS="life --rounds 5"
bench: setup
	$(ROOT) $(PYTHON) -m benchmarks.targets $(PARTS)
	$(if $(PARTS),,$(ROOT) $(PYTHON) -m benchmarks.hibernation)

bench-firecracker: setup
	$(ROOT) $(PYTHON) -m tests.rig.prepare
	$(ROOT) $(PYTHON) -c 'from benchmarks import beside_docker; beside_docker.fetch()'
	$(ROOT) $(PYTHON) -m tests.rig.suite --run benchmarks.microvm
	$(ROOT) $(PYTHON) -m tests.rig.suite --run benchmarks.microvm_memory

# TESTS narrows a run, as in: make test TESTS="tests/contract -k fork"
test: setup
	$(ROOT) $(PYTHON) -m tests.prepare
	$(ROOT) $(PYTEST) $(or $(TESTS),$(PARALLEL) --ignore tests/firecracker --ignore tests/deploy)

test-twins: export AENV_TEST_TWIN_ROUNDS = $(ROUNDS)
test-twins: setup
	$(ROOT) $(PYTHON) -m tests.prepare
	$(ROOT) $(PYTEST) --numprocesses=$(WORKERS) -rP tests/twins

# TESTS=--smoke runs the few that CI does.
test-firecracker: setup
	$(ROOT) $(PYTHON) -m tests.rig.prepare
	$(if $(filter --smoke,$(TESTS)),,$(ROOT) $(PYTHON) -m tests.firecracker.prepare)
	$(ROOT) $(PYTHON) -m tests.rig.suite $(TESTS)

test-deploy: setup
	$(ROOT) $(PYTHON) -m tests.deploy.prepare
	$(ROOT) $(PYTEST) $(or $(TESTS),tests/deploy --ignore tests/deploy/test_fleet.py)

test-kubernetes: setup
	$(ROOT) $(PYTHON) -m tests.deploy.prepare --kubernetes
	$(ROOT) $(PYTEST) tests/deploy/test_fleet.py $(TESTS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	$(PYTHON) scripts/generate_stubs.py --check
	$(PYTHON) scripts/check_docs.py

protos: .venv/installed
	$(PYTHON) scripts/generate_stubs.py

requirements:
	.venv/bin/uv pip compile pyproject.toml --extra dev --python-version 3.11 --no-header --no-annotate \
		--quiet --output-file requirements.txt
