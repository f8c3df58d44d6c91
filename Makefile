PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PROTO_OUT ?= .
CLIENT := clients/typescript
EXAMPLE := examples/typescript
# By its version, since a withdrawn line of releases sorts higher.
ENGINE := github.com/cometbft/cometbft/cmd/cometbft@v0.40.0
FUZZ_SECONDS ?= 30
SOAK_SECONDS ?= 600
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# These start, kill or simulate many processes, or load whole frameworks. CI runs them too.
SLOW := $(addprefix tests/,cli cost daemon deploy faults integrations js limits peer replication report \
	rpc simulation web federation/anchoring federation/witness graph/fields/test_bound_classes.py \
	graph/fields/test_bound_receivers.py graph/fields/test_receiver_state.py \
	partition/disclosure/test_disclosing.py partition/disclosure/test_grants.py \
	partition/disclosure/test_runs_of_a_period.py partition/disclosure/test_what_leaves.py \
	partition/erasure partition/fsck partition/restore proof/test_saved_anchors.py \
	released/test_beside.py released/test_upgrading.py sdk/client \
	sdk/run/results/test_typed_calls.py sdk/run/test_killed.py store/blobs store/sql \
	store/test_scrubbing.py test_agent_docs.py test_benchmarks.py test_docs.py test_examples.py \
	test_interface.py typescript)

.PHONY: demo engine console example test test-slow crashes soak fuzz bench lint lint-typescript proto docs

demo: $(RUNNABLE)
	@$(BIN)/fednode demo
	@echo "From this clone, that is: make console"

# Only a partition with replicas needs it. It takes Go 1.25 or later.
engine: $(RUNNABLE)
	GOBIN=$(CURDIR)/$(BIN) CGO_ENABLED=0 go install $(ENGINE)

console: $(RUNNABLE)
	@$(BIN)/fednode demo --console

example: $(RUNNABLE) $(EXAMPLE)/node_modules/.package-lock.json
	@cd $(CLIENT) && npm run --silent prepare
	@cd $(EXAMPLE) && npm run --silent build
	@$(BIN)/python $(EXAMPLE)/story.py

test: $(INSTALLED)
	$(PYTEST) $(addprefix --ignore=,$(SLOW)) -k 'not postgresql'

test-slow: $(INSTALLED)
	$(PYTEST) $(SLOW)
	$(PYTEST) $(addprefix --ignore=,$(SLOW)) -k postgresql

crashes: $(INSTALLED)
	$(BIN)/python -m tests.faults.crashes

soak: $(INSTALLED)
	$(BIN)/python -m tests.faults.soak --seconds $(SOAK_SECONDS)

fuzz: $(INSTALLED)
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS)

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks $(BENCH)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# Building is what checks the types.
lint-typescript: $(CLIENT)/node_modules/.package-lock.json $(EXAMPLE)/node_modules/.package-lock.json
	cd $(CLIENT) && npm run --silent lint && npm run --silent build
	cd $(EXAMPLE) && npm run --silent build

proto: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(PROTO_OUT) \
		--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy --mypy_out=quiet:$(PROTO_OUT) \
		proto/fednode/v1/*.proto

docs: $(INSTALLED)
	$(BIN)/python -m scripts.api_reference
	$(BIN)/python -m scripts.openapi

# pip arrives last, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fednode needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The demo needs none of the frameworks and tools that the tests do.
$(RUNNABLE): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	@touch $@

# npm writes this file last.
%/node_modules/.package-lock.json: %/package-lock.json
	cd $* && npm ci --ignore-scripts --prefer-offline --no-audit --no-fund --loglevel=error
