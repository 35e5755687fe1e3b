# Tools that are not on PATH are installed from conda-forge into ~/.cache/sutler, if micromamba is there.

# One set of flags for every debug build, so that the demo, the lints and the tests share their dependencies.
ALL := --workspace --features sutler/e2e
KIT := target/debug/sutler-kit
SCRIPTS := $(shell find .ci deploy -type f \( -name '*.sh' -o -name run \))

.PHONY: demo demo-up test lint build debug chaos test-stock bench

## Show a claim become a volume that a plugin names, then clean up.
demo: debug
	@$(KIT) demo --sutler target/debug/sutler

## The same, but leave the cluster up and print its kubeconfig.
demo-up: debug
	@$(KIT) demo --sutler target/debug/sutler --keep

## The lints and all tests. The end-to-end ones mostly wait, so more run at once than there are cores.
test: lint
	cargo test $(ALL) -- --test-threads=4

lint: debug
	cargo fmt --all --check
	cargo clippy $(ALL) --all-targets -- --deny warnings
	cargo clippy $(ALL) --test stock -- --deny warnings
	$(KIT) wasm-cargo clippy --workspace --exclude sutler --exclude sutler-kit \
		--target wasm32-unknown-unknown --target-dir target/wasm -- --deny warnings
	$(KIT) tool shellcheck $(SCRIPTS)
	$(MAKE) --directory plugins/examples/python lint

## Leaves target/release/sutler and target/plugins/<name>.wasm.
build:
	cargo build --release --package sutler
	cargo run --package sutler-kit -- plugins

## The long chaos run. Set SUTLER_CHAOS_SEED to repeat one.
chaos:
	SUTLER_CHAOS_KILLS=500 SUTLER_CHAOS_CLAIMS=10000 cargo test $(ALL) --test e2e chaos -- --nocapture

## Runs Sutler beside the stock sidecars, whose binaries are in the folder STOCK. RECORD=1 records what they do.
test-stock:
	cargo test $(ALL) --test stock -- --test-threads=1 --show-output

## Leaves its results in target/bench. STOCK=DIR adds the stock sidecars; BENCH="life --size 500" narrows it.
bench: $(if $(BINARY),,build)
	cargo run --profile kit --package sutler-kit --bin bench -- \
		--sutler $(or $(BINARY),target/release/sutler) $(if $(STOCK),--stock $(STOCK)) $(BENCH)

include deploy/deploy.mk

debug:
	cargo build $(ALL)
