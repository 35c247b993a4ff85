# `make demo` and `make test` need nothing but Python 3.11+ and a C++ compiler.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
MOCK_VENV := .venv-mock-gpu
ON_MOCK_GPU := $(MOCK_VENV)/bin/python tests/mock_gpu/launch.py
# `make demo MODEL=tiny TP=2 DP=2`, or any flags of examples/finetune.py in ARGS.
FLAGS := $(if $(MODEL),--model "$$MODEL") $(if $(TEXT),--text "$$TEXT") $(if $(TP),--tp "$$TP") $(if $(DP),--dp "$$DP") \
	$(if $(CP),--cp "$$CP")

.PHONY: demo test test-slow test-wide test-mock-gpu race-mock-gpu test-gpu test-version fuzz op-samples census race lint mock-gpu-environment

demo: $(VENV)/ready
	$(BIN)/python examples/finetune.py $(FLAGS) $(ARGS)

# One test opens the diff page in a browser: the system's, or else Playwright's own, or else Debian's.
test: $(VENV)/ready
	@command -v chromium >/dev/null || $(BIN)/playwright install chromium || (apt-get update -qq && apt-get install -y -qq chromium)
	$(BIN)/python -m pytest -m "not wide and not slow" $(ARGS)

# The longest tests, kept apart so that `make test` stays under 25 minutes. CI runs both.
test-slow: $(VENV)/ready
	$(BIN)/python -m pytest -m "slow and not wide" $(ARGS)

# More architectures, meshes and published models. Run it after a change to the passes.
test-wide: $(VENV)/ready
	$(BIN)/python -m pytest -m wide $(ARGS)

# `make test-version TORCH=2.11.0 TRANSFORMERS=5.17.0`, in an environment of its own.
test-version:
	$(MAKE) test test-slow VENV=.venv-$(TORCH)-$(TRANSFORMERS)

fuzz: $(VENV)/ready
	$(BIN)/python tests/random_models.py 0 1000
	$(BIN)/python tests/random_models.py 0 150 partitioned
	$(BIN)/python tests/random_models.py 0 150 partitioned dropout

op-samples: $(VENV)/ready
	$(BIN)/python tests/op_samples.py 8 $(ARGS)

# It goes on from where it stopped. Remove the file to start again.
census: $(VENV)/ready
	mkdir -p build
	$(BIN)/python tests/census.py build/census.jsonl $(ARGS)

# torch's CUDA code on a mock of the device. It needs Linux, and installs a CUDA build of torch, about 6 GB.
# A long traceback would print tensors, whose values are garbage there.
test-mock-gpu: mock-gpu-environment
	$(ON_MOCK_GPU) -m pytest tests/mock_gpu --tb=short $(ARGS)

race-mock-gpu: mock-gpu-environment
	$(ON_MOCK_GPU) benchmarks/mock_step.py $(ARGS)

mock-gpu-environment:
	$(MAKE) $(MOCK_VENV)/ready VENV=$(MOCK_VENV) TORCH=2.14.1

# These two install nothing and need no network. They use the machine's own torch, transformers and pytest.
test-gpu:
	TPCOMPILE_TEST_DEVICE=cuda $(PYTHON) -m pytest -m gpu $(shell grep -rl --include='test_*.py' mark.gpu tests) $(ARGS)
	$(PYTHON) benchmarks/race.py --device cuda --smoke --repeats 1

race:
	$(PYTHON) benchmarks/race.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes in first, so that no other package picks its version.
$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(if $(TRANSFORMERS),transformers==$(TRANSFORMERS))
	touch $@
