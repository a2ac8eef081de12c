# Test servers, linters and packagers, installed on first use.
export OFFRAMP_TOOLS ?= $(HOME)/.cache/offramp/tools

# For `make dist`: x86_64 or arm64.
ARCH ?= $(subst aarch64,arm64,$(shell uname -m))

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
FUNCTIONS := $(patsubst functions/%/Cargo.toml,offramp-%,$(wildcard functions/*/Cargo.toml))

KUBERNETES_PACKAGES := kubernetes-server=1.34 kubernetes-client=1.34 etcd
NODE_PACKAGES := nodejs=22
ACTIONLINT_PACKAGES := actionlint=1.7.12
TOFU_PACKAGES := opentofu=1.11.5 terraform-provider-aws=6.46.0 terraform-provider-random=3.9.0
PACKAGER_PACKAGES := cargo-lambda==1.9.2 ziglang==0.17.1

# A tool's stamp is named for what it installs, so that a fresh checkout does not install it again.
stamp = $(OFFRAMP_TOOLS)/$1/installed-$(firstword $(shell $2 | cksum))
PYTHON_TOOLS := $(call stamp,python,cat tests/tools/requirements.txt)
KUBERNETES := $(call stamp,kubernetes,echo $(KUBERNETES_PACKAGES))
IAM_SIMULATOR := $(call stamp,iam,(echo $(NODE_PACKAGES); cat tests/tools/iam/*.js*))
ACTIONLINT := $(call stamp,actionlint,echo $(ACTIONLINT_PACKAGES))
TOFU := $(call stamp,tofu,echo $(TOFU_PACKAGES))
PACKAGER := $(call stamp,packager,echo $(PACKAGER_PACKAGES))

VENV := $(OFFRAMP_TOOLS)/python
CONDA_INSTALL := $(VENV)/bin/python tests/tools/install_conda.py
# It links against a C library that is as old as Lambda's, whatever this machine has.
RELEASE_BUILD := PATH="$(OFFRAMP_TOOLS)/packager/bin:$$PATH" \
	cargo lambda build --locked --release --$(subst _,-,$(ARCH)) --lambda-dir $(TARGET)/lambda
# A test that starts a process or a server cannot pause the clock, so it is a plain `#[tokio::test]`.
REAL_TIME_TESTS = $(shell grep -rhFA1 '[tokio::test]' tests/suite | sed -n 's/^async fn \([a-z0-9_]*\).*/\1/p')

.PHONY: help build demo sandbox test test-fast test-core test-dist lint dist archive bench storm tools

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

build: ## Build everything, unoptimised
	cargo build --locked --workspace

demo: $(KUBERNETES) ## Drain pods under live traffic on the simulated AWS, without Offramp and with it
	cargo build --locked --workspace --bin demo --bin offramp-drain --bin offramp-gate --bin offramp-sweep
	@$(TARGET)/debug/demo

sandbox: build $(KUBERNETES) ## Start the simulated AWS with a sample cluster, and leave it running
	@$(TARGET)/debug/sandbox

test: build tools $(if $(ONLY),,test-dist) ## Run every test; ONLY=name picks some
	cargo test --locked --workspace -- --test-threads=4 $(ONLY)

test-fast: ## Run every test that needs no real server or real time
	@cargo test --locked --workspace -- $(addprefix --skip ::,$(REAL_TIME_TESTS)) $(ONLY)

test-core: ## Run the tests of the decisions alone, which need no AWS SDK and no tools
	cargo test --locked --package offramp-model --package offramp-engine --package offramp-gate-rules --package offramp-cli-rules -- $(ONLY)

test-dist: $(PYTHON_TOOLS) $(TOFU) ## Check the template, the packaging and the Terraform module, with no build
	tests/tools/test_dist.sh $(FUNCTIONS)

lint: $(PYTHON_TOOLS) $(IAM_SIMULATOR) $(ACTIONLINT) $(TOFU) ## Check formatting, lints and types
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check --no-cache deploy tests/tools
	$(VENV)/bin/mypy --strict --cache-dir=/dev/null deploy tests/tools
	$(VENV)/bin/shellcheck .ci/* deploy/update-stack tests/tools/*.sh
	$(OFFRAMP_TOOLS)/iam/bin/node $(OFFRAMP_TOOLS)/iam/node_modules/.bin/oxlint --deny-warnings tests/tools/iam
	$(OFFRAMP_TOOLS)/actionlint/bin/actionlint -shellcheck $(VENV)/bin/shellcheck .github/workflows/*
	$(OFFRAMP_TOOLS)/tofu/bin/tofu fmt -check -diff -recursive terraform

dist: $(PACKAGER) ## Build dist/, which installs with no compiler; ARCH=arm64 picks the other processor
	$(RELEASE_BUILD) $(addprefix --bin ,offramp $(FUNCTIONS))
	python3 deploy/package.py --architecture $(ARCH) $(TARGET)/lambda dist $(FUNCTIONS)

archive: dist ## Pack dist/ into one file and its checksum, as a release has them
	tar --create --gzip --file offramp-$(ARCH).tar.gz --transform 's/^dist/offramp/' dist
	sha256sum offramp-$(ARCH).tar.gz > offramp-$(ARCH).tar.gz.sha256

bench: dist $(KUBERNETES) ## Measure dist/; ONLY=help lists the parts that it can run alone
	$(RELEASE_BUILD) --bin bench
	install -D $(TARGET)/lambda/bench/bootstrap $(TARGET)/bench/bench
	install dist/offramp $(TARGET)/bench/offramp
	cd $(TARGET)/bench && for name in $(FUNCTIONS); do \
		python3 -m zipfile --extract $(CURDIR)/dist/$$name.zip . && install bootstrap $$name || exit; done
	@CARGO_MANIFEST_DIR=$(CURDIR)/tests $(TARGET)/bench/bench $(ONLY)

storm: ## Judge the traffic's storm with no release build; ONLY="story 17" or "ratchet 300" does that instead
	cargo build --locked --workspace --bin bench
	@CARGO_MANIFEST_DIR=$(CURDIR)/tests $(TARGET)/debug/bench $(or $(ONLY),judge 300)

tools: $(PYTHON_TOOLS) $(KUBERNETES) $(IAM_SIMULATOR) ## Install moto, a Kubernetes control plane and an IAM simulator

$(PYTHON_TOOLS):
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement tests/tools/requirements.txt
	touch $@

$(KUBERNETES): | $(PYTHON_TOOLS)
	$(CONDA_INSTALL) $(@D) $(KUBERNETES_PACKAGES)
	touch $@

# The simulator is under the AGPL. It runs as a program of its own, in tests only.
$(IAM_SIMULATOR): | $(PYTHON_TOOLS)
	$(CONDA_INSTALL) $(@D) $(NODE_PACKAGES)
	cp tests/tools/iam/*.js* $(@D)
	cd $(@D) && PATH="$(@D)/bin:$$PATH" npm ci --silent --ignore-scripts
	touch $@

$(ACTIONLINT): | $(PYTHON_TOOLS)
	$(CONDA_INSTALL) $(@D) $(ACTIONLINT_PACKAGES)
	touch $@

# The providers are filed under Terraform's name for their source, and OpenTofu looks under its own.
$(TOFU): | $(PYTHON_TOOLS)
	$(CONDA_INSTALL) $(@D) $(TOFU_PACKAGES)
	cp -RlfT $(@D)/plugins/registry.terraform.io $(@D)/plugins/registry.opentofu.org
	touch $@

$(PACKAGER):
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGER_PACKAGES)
	touch $@
