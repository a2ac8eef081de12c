# Test servers and linters, installed on first use.
export OFFRAMP_TOOLS ?= $(HOME)/.cache/offramp/tools

TARGET := $(or $(CARGO_TARGET_DIR),target)
VENV := $(OFFRAMP_TOOLS)/python
# Named for their inputs' contents, so that a fresh checkout does not install them again.
PYTHON_TOOLS := $(VENV)/installed-$(firstword $(shell cksum tests/tools/requirements.txt))
KUBERNETES := $(OFFRAMP_TOOLS)/kubernetes/installed-$(firstword $(shell cksum tests/tools/install_kubernetes.py))

.PHONY: help build demo sandbox test lint bench tools

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-8s %s\n", $$1, $$2}' Makefile

build: ## Build everything, unoptimised
	cargo build --locked --workspace

demo: build ## Scale in and leak ENIs on the simulated AWS, without Offramp and with it
	@$(TARGET)/debug/demo

sandbox: build tools ## Start the simulated AWS with a sample cluster, and leave it running
	@$(TARGET)/debug/sandbox

test: build tools ## Run every test; ONLY=name picks some
	$(VENV)/bin/cfn-lint template.yaml
	cargo test --locked --workspace -- --test-threads=4 $(ONLY)

lint: $(PYTHON_TOOLS) ## Check formatting, lints and types
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check --no-cache tests/tools
	$(VENV)/bin/mypy --strict --cache-dir=/dev/null tests/tools
	$(VENV)/bin/shellcheck .ci/run

bench: tools ## Measure release builds; ONLY=drain, overload, sweep, binaries, reap or seeds picks a part
	cargo build --locked --workspace --release
	@$(TARGET)/release/bench $(ONLY)

tools: $(PYTHON_TOOLS) $(KUBERNETES) ## Install moto, the linters and a Kubernetes control plane

$(PYTHON_TOOLS):
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement tests/tools/requirements.txt
	touch $@

$(KUBERNETES): | $(PYTHON_TOOLS)
	$(VENV)/bin/python tests/tools/install_kubernetes.py $(@D)
	touch $@
