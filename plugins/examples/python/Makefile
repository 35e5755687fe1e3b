# Builds target/examples/owner.wasm. It needs Python 3.11 or later, and installs its tools under target/.

ROOT := ../../..
OUT := $(ROOT)/target/examples
BIN := $(OUT)/venv/bin
COMPONENTIZE := $(BIN)/componentize-py --wit-path $(ROOT)/wit --world provision-plugin

.PHONY: lint

$(OUT)/owner.wasm: owner.py $(ROOT)/wit/policy.wit $(OUT)/installed
	$(COMPONENTIZE) componentize owner --output $@

lint: $(OUT)/installed
	rm -rf $(OUT)/bindings
	$(COMPONENTIZE) bindings $(OUT)/bindings
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --line-length 120 --check .
	MYPYPATH=$(OUT)/bindings $(BIN)/mypy --strict --follow-imports silent --cache-dir $(OUT)/mypy owner.py

$(OUT)/installed: requirements.txt
	python3 -m venv $(OUT)/venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.txt
	touch $@
