# `make demo` and `make test` need nothing but Python 3.11+ and a C++ compiler.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# `make demo MODEL=tiny TP=2 DP=2`, or any flags of examples/finetune.py in ARGS.
FLAGS := $(if $(MODEL),--model "$$MODEL") $(if $(TEXT),--text "$$TEXT") $(if $(TP),--tp "$$TP") $(if $(DP),--dp "$$DP")

.PHONY: demo test test-wide lint

demo: $(VENV)/ready
	$(BIN)/python examples/finetune.py $(FLAGS) $(ARGS)

# One test opens the diff page in a browser: the system's, or else Playwright's own, or else Debian's.
test: $(VENV)/ready
	@command -v chromium >/dev/null || $(BIN)/playwright install chromium || (apt-get update -qq && apt-get install -y -qq chromium)
	$(BIN)/python -m pytest -m "not wide" $(ARGS)

# More architectures, meshes and published models. Run it after a change to the passes.
test-wide: $(VENV)/ready
	$(BIN)/python -m pytest -m wide $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes in first, so that no other package picks its version.
$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
