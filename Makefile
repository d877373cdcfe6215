PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: help run test lint bench gpu-check kill-check

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-11s %s\n", $$1, $$2}' Makefile

run: $(READY) ## Set up .venv and train the quickstart
	$(BIN)/python train.py experiment=quickstart method=dynamic depth=56 seed=12

test: $(READY) ## Set up .venv and run the tests
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(READY) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lightning_interventions -p callbacks -p quantum_ext
	$(BIN)/lint-imports

bench: $(READY) ## Time the product beside its peers; IMAGES=folder uses your images
	$(BIN)/pip install --quiet --no-deps biotorch==0.0.16
	$(BIN)/pip install --quiet aalpy
	$(BIN)/python scripts/bench.py $(if $(IMAGES),--images "$(IMAGES)")

gpu-check: $(READY) ## Check and time the GPU path
	$(BIN)/python scripts/gpu_check.py

kill-check: $(READY) ## Kill a run 200 times, and compare its weights with an unbroken run's
	$(BIN)/python scripts/kill_check.py

$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$($(BIN)/python lightning_interventions/strategy/devices/torch_build.py)
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
