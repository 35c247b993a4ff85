# `make demo` and `make test` need nothing but Python 3.11+ and a C++ compiler.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The two ends of the range of torch that is supported. Each is a CUDA build on Linux, of about 6 GB.
OLDEST := 2.11.0
NEWEST := $(shell sed -n 's/^torch==//p' requirements-newest.txt)
MOCK_VENV := .venv-mock-gpu
ON_MOCK_GPU := $(MOCK_VENV)/bin/python tests/mock_gpu/launch.py
# What leans most on torch's private side: capture, Inductor, the tensor subclasses and checkpoints.
CORE := tests/capture tests/compat tests/passes/joint tests/tensors/test_training.py tests/checkpoint/test_checkpoints.py \
	tests/test_backends.py tests/test_device.py tests/test_found_faults.py tests/test_random_models.py \
	tests/test_structure.py
# `make demo MODEL=tiny TP=2 DP=2`, or any flags of examples/finetune.py in ARGS.
FLAGS := $(if $(MODEL),--model "$$MODEL") $(if $(TEXT),--text "$$TEXT") $(if $(TP),--tp "$$TP") $(if $(DP),--dp "$$DP") \
	$(if $(CP),--cp "$$CP") $(if $(PP),--pp "$$PP")

.PHONY: demo test test-slow test-wide test-newest test-oldest test-version fuzz op-samples census test-mock-gpu \
	race-mock-gpu gpu-report-on-mock test-gpu gpu-report race lint mock-gpu-environment

demo: $(VENV)/ready
	$(BIN)/python examples/finetune.py $(FLAGS) $(ARGS)

# One test opens the diff page in a browser: the system's, or else Playwright's own, or else Debian's.
test: $(VENV)/ready $(VENV)/oracles
	@command -v chromium >/dev/null || $(BIN)/playwright install chromium || (apt-get update -qq && apt-get install -y -qq chromium)
	$(BIN)/python -m pytest -m "not wide and not slow" $(ARGS)

# The longest tests, kept apart so that `make test` ends sooner. CI runs a slice of them.
test-slow: $(VENV)/ready $(VENV)/oracles
	$(BIN)/python -m pytest -m "slow and not wide" $(ARGS)

# More architectures, meshes and published models. Run it after a change to the passes. CI runs a slice of it.
test-wide: $(VENV)/ready $(VENV)/oracles
	$(BIN)/python -m pytest -m wide $(ARGS)

# The mock GPU's environment has the newest torch. Without the mock, that runs on the CPU.
test-newest: mock-gpu-environment
	$(MOCK_VENV)/bin/python -m pytest -m "not wide" $(CORE) $(ARGS)

# The patches to Inductor's GPU code, some of which only an older torch gets, and the memory budget.
test-oldest:
	$(MAKE) .venv-oldest/ready VENV=.venv-oldest TORCH=$(OLDEST)
	.venv-oldest/bin/python tests/mock_gpu/launch.py -m pytest --tb=short \
		tests/mock_gpu/test_mock_miscompiles.py tests/mock_gpu/test_mock_crashes.py tests/mock_gpu/test_mock_tokens.py \
		tests/mock_gpu/test_mock_budget.py tests/mock_gpu/test_mock_generation.py tests/mock_gpu/test_mock_float8.py $(ARGS)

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
	$(BIN)/python tests/census.py build/$(if $(findstring --padded,$(ARGS)),padded-)census.jsonl $(ARGS)

# torch's CUDA code on a mock of the device. It needs Linux.
# A long traceback would print tensors, whose values are garbage there.
test-mock-gpu: mock-gpu-environment
	$(ON_MOCK_GPU) -m pytest tests/mock_gpu --tb=short $(ARGS)

race-mock-gpu: mock-gpu-environment
	TPCOMPILE_QUIET=1 $(ON_MOCK_GPU) benchmarks/mock_race.py $(ARGS)

gpu-report-on-mock: mock-gpu-environment
	MOCK_GPU_COUNT=$${MOCK_GPU_COUNT:-1} $(ON_MOCK_GPU) benchmarks/gpu_report.py $(ARGS)

mock-gpu-environment:
	$(MAKE) $(MOCK_VENV)/ready $(MOCK_VENV)/oracles VENV=$(MOCK_VENV) TORCH=$(NEWEST)

# These three install nothing and need no network. They use the torch, transformers and pytest of $(PYTHON).
test-gpu:
	TPCOMPILE_TEST_DEVICE=cuda $(PYTHON) -m pytest -m gpu $(shell grep -rl --include='test_*.py' mark.gpu tests) $(ARGS)
	$(PYTHON) benchmarks/race.py --device cuda --smoke --repeats 1

gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

race:
	$(PYTHON) benchmarks/race.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes in first, so that no other package picks its version.
$(VENV)/ready: pyproject.toml requirements-newest.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(if $(TRANSFORMERS),transformers==$(TRANSFORMERS))
	touch $@

# torchao stays off the path, or transformers would import it in every process.
$(VENV)/oracles: | $(VENV)/ready
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "torchao>=0.18"
