# `make` leaves a working installation in .venv. `make demo` and `make test` start with it.

PYTHON ?= python3
# What `make gpu-trial` runs on. `simulated` rehearses it.
DEVICE := cuda
ON_A_GPU := $(filter test-gpu $(if $(filter cuda,$(DEVICE)),gpu-trial),$(MAKECMDGOALS))
# Each compiler process needs about 2 GiB for torch's headers.
JOBS ?= $(if $(ON_A_GPU),$(shell env -u OMP_NUM_THREADS nproc),2)
WITH_STACKS := $(filter test-stacks,$(MAKECMDGOALS))
# A release such as 2.10, or `installed` for the one that $(PYTHON) has. Each gets its own environment and build.
TORCH ?= $(if $(ON_A_GPU),installed,$(if $(WITH_STACKS),2.16))

VENV := .venv$(if $(WITH_STACKS),-stacks)$(if $(TORCH),-$(TORCH))
BUILD := build/$(if $(WITH_STACKS),stacks-)$(if $(TORCH),torch-$(TORCH),release)
TITAN := $(VENV)-titan
TITAN_TESTS := tests/stacks/test_torchtitan.py
BIN := $(CURDIR)/$(VENV)/bin
CPP_FILES = $(shell find include src tests examples benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu')

export OMP_NUM_THREADS ?= 1
export PATH := $(BIN):$(PATH)
export ISOSHARD_BUILD := $(BUILD)

.PHONY: build demo test cpp-tests test-cpp test-python test-gpu test-simulated test-sanitizers test-installs soak \
  test-stacks test-titan gpu-trial wheel bench lint format clean

build: $(VENV)/.core
	cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE="$(BIN)/python" $(CMAKE_FLAGS) --log-level=WARNING
	cmake --build $(BUILD) -j $(JOBS) --target _C

PIP_INSTALL = "$(BIN)/python" -m pip install --quiet
# If that Python has all that is needed, nothing may wait for a network. Otherwise the second try fetches the rest.
pip = $(if $(filter installed,$(TORCH)),$(PIP_INSTALL) --no-index $(1) 2>/dev/null || )$(PIP_INSTALL) \
  $(if $(filter-out installed,$(TORCH)),'torch==$(TORCH).*') $(1)
# The package is installed in place. CMake, not pip, builds the extension, so that rebuilds are incremental.
install = $(call pip,--no-build-isolation --config-settings=wheel.cmake=false --editable $(1))

$(VENV)/.core: pyproject.toml
	@command -v $(PYTHON) >/dev/null || { echo "isoshard needs Python 3.10 or later. Name one with PYTHON=."; exit 1; }
	@PATH="$(subst $(BIN):,,$(PATH))" $(PYTHON) build_support/environment.py $(VENV) '$(CXX)' \
	  $(if $(filter installed,$(TORCH)),--reuse-packages)
	@echo "Installing what is missing into $(VENV). The first time takes a few minutes."
	$(call pip,cmake ninja 'scikit-build-core>=0.11')
	$(call install,.)
	@touch $@

$(VENV)/.test $(VENV)/.test-gpu $(VENV)/.test-stacks $(VENV)/.lint: $(VENV)/.%: $(VENV)/.core
	$(call install,'.[$*]')
	@touch $@

demo: build
	"$(BIN)/isoshard" demo $(ARGS)

PYTEST = "$(BIN)/python" -m pytest
TITAN_PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(TITAN)/bin/python -m pytest

test: test-cpp test-python

cpp-tests bench lint: CMAKE_FLAGS += -DISOSHARD_TESTS=ON

cpp-tests: build
	cmake --build $(BUILD) -j $(JOBS)

# Older sanitizer runtimes cannot start at a random address. Containers may forbid turning that off.
AT_FIXED_ADDRESS = $$(setarch -R true 2>/dev/null && echo setarch -R)

test-cpp: cpp-tests
	$(BUILD)/tests/cpp/isoshard_tests --gtest_brief=1
	$(BUILD)/tests/cpp/isoshard_rank_tests --gtest_brief=1
	$(AT_FIXED_ADDRESS) $(BUILD)/tests/cpp/isoshard_thread_tests --gtest_brief=1
	$(AT_FIXED_ADDRESS) $(BUILD)/tests/cpp/isoshard_cuda_tests --gtest_brief=1

test-python: cpp-tests $(VENV)/.test
	@# Many tests start an interpreter, which may be set to cache nothing.
	"$(BIN)/python" -m compileall -q python
	$(PYTEST) -q $(ARGS)

# The tests that run on ranks, on GPUs: over NCCL, then over Gloo with the ranks sharing one. It needs no network if
# $(PYTHON) has torch, pytest, hypothesis and the build tools.
test-gpu: build $(VENV)/.test-gpu
	@"$(BIN)/python" -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a GPU, and torch finds none.')"
	status=0; for backend in nccl gloo; do $(PYTEST) -q --device=cuda --backend=$$backend $(ARGS) || status=1; done; exit $$status

# The most telling of those tests, and the benchmarks, on one GPU. It ends within nine minutes, the build included.
STARTED := $(shell date +%s)
gpu-trial: $(if $(ON_A_GPU),build $(VENV)/.test-gpu,cpp-tests $(VENV)/.test-gpu)
	"$(BIN)/python" benchmarks/gpu_trial.py --device=$(DEVICE) $(if $(ON_A_GPU),--started=$(STARTED)) $(ARGS)

# The same tests, on the accelerator of tests/simulator/. `make test` runs only those that are about streams there.
test-simulated: cpp-tests $(VENV)/.test
	$(PYTEST) -q --device=simulated $(ARGS)

# One wheel in dist/, for the Python release of $(PYTHON), with a build for each torch release, or for those in TORCHES.
WHEEL_PYTHON := $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')" 2>/dev/null)
WHEEL := build/wheel-$(WHEEL_PYTHON)
wheel: $(WHEEL)/.installed
	PATH="$(CURDIR)/$(WHEEL)/tools/bin:$$PATH" CXX=x86_64-conda-linux-gnu-g++ CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  $(WHEEL)/tools/bin/python build_support/release.py $(WHEEL) $(WHEEL)/old/lib/libstdc++.so.6 $(TORCHES)

# The compiler sees glibc 2.28, whatever this machine has. The C++ library of GCC 7 is the newest that the tag allows.
CONDA = micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/$(WHEEL)/$(1)"
$(WHEEL)/.installed:
	@[ "$$(uname -m)" = x86_64 ] && command -v micromamba >/dev/null || { echo "make wheel needs x86-64 and micromamba."; exit 1; }
	$(call CONDA,tools) python=$(WHEEL_PYTHON) pip gxx_impl_linux-64=12 sysroot_linux-64=2.28
	$(call CONDA,old) libgcc-ng=7 libstdcxx-ng=7
	$(WHEEL)/tools/bin/python -m pip install --quiet 'pip>=25.1' auditwheel cmake ninja patchelf 'scikit-build-core>=0.11' wheel
	@touch $@

# That wheel, the source distribution and git, each into new environments.
test-installs: wheel $(VENV)/.test-gpu
	$(PYTEST) -q tests/installs $(ARGS)

# Other projects' trainers, at pinned releases, in an environment of their own.
test-stacks: build $(VENV)/.test-stacks $(TITAN)/.installed
	$(PYTEST) -q tests/stacks --ignore=$(TITAN_TESTS) $(ARGS)
	$(TITAN_PYTEST) -q $(TITAN_TESTS) $(ARGS)

# A short slice of that, for CI.
test-titan: build $(TITAN)/.installed
	$(TITAN_PYTEST) -q -m 'not slow' $(TITAN_TESTS) $(ARGS)

# Torchtitan and transformers need different releases of huggingface_hub. So this environment lies over the other.
$(TITAN)/.installed: $(VENV)/.core
	"$(BIN)/python" build_support/environment.py $(TITAN) '$(CXX)' --reuse-packages
	$(TITAN)/bin/python -m pip install --quiet --no-warn-conflicts pytest "torchtitan==0.4.0; python_version >= '3.11'"
	@touch $@

soak: build $(VENV)/.test
	$(PYTEST) -q --soak $(addprefix tests/python/,failures/test_faults.py failures/test_endurance.py contract/test_sequences.py \
	  reproducible/test_habits.py reproducible/test_trainer_habits.py snapshots) $(ARGS)

# Leaks are not looked for: torch keeps its registries until the process ends.
SANITIZED := build/sanitized
test-sanitizers: export ASAN_OPTIONS = detect_leaks=0
test-sanitizers: $(VENV)/.test
	cmake -S . -B $(SANITIZED) -G Ninja -DPython_EXECUTABLE="$(BIN)/python" -DISOSHARD_PYTHON=OFF -DISOSHARD_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g1"
	cmake --build $(SANITIZED) -j $(JOBS)
	$(SANITIZED)/tests/cpp/isoshard_tests --gtest_brief=1
	ISOSHARD_BUILD=$(SANITIZED) $(PYTEST) -q tests/python/project/test_cpp.py -k front_end

RESULTS := build/results
ON_TWO_RANKS = "$(BIN)/python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2
# DeepSpeed lies outside the environment, since trainers change their ways when they find it.
DEEPSPEED := $(VENV)/deepspeed
$(DEEPSPEED)/.installed: $(VENV)/.core
	$(PIP_INSTALL) --upgrade --target $(DEEPSPEED) einops hjson msgpack psutil py-cpuinfo pydantic
	PYTHONPATH=$(DEEPSPEED) DS_ACCELERATOR=cpu DS_BUILD_OPS=0 \
	  $(PIP_INSTALL) --upgrade --target $(DEEPSPEED) --no-deps --no-build-isolation deepspeed==0.20.4
	touch $@

TORCHFT := $(VENV)/torchft
$(TORCHFT)/.installed: $(VENV)/.core
	$(PIP_INSTALL) --upgrade --target $(TORCHFT) 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	$(PIP_INSTALL) --upgrade --target $(TORCHFT) --no-deps torchft==0.2.0
	touch $@

STEPS = PYTHONPATH=$(DEEPSPEED) DS_ACCELERATOR=cpu $(ON_TWO_RANKS) benchmarks/step.py --json $(RESULTS)/steps
bench: cpp-tests $(VENV)/.test $(DEEPSPEED)/.installed $(TORCHFT)/.installed
	rm -rf $(RESULTS) && mkdir -p $(RESULTS)
	@cmake --build $(BUILD) --target isoshard_kernel_benchmarks || { echo "make bench needs Google Benchmark (libbenchmark-dev)."; exit 1; }
	$(BUILD)/benchmarks/isoshard_kernel_benchmarks --benchmark_repetitions=5 --benchmark_min_time=0.2 \
	  --benchmark_enable_random_interleaving=true --benchmark_format=json > $(RESULTS)/kernels
	$(STEPS) --rounds 11
	$(STEPS) --dtype bfloat16 --rounds 7 --workloads 'small layers' 'large layers' \
	  --contenders floor isoshard 'isoshard, its AdamW' 'isoshard on Gloo' FSDP2 'FSDP2, no reshard' DDP
	$(STEPS) --dtype bfloat16 --rounds 3 --workloads compute-bound \
	  --contenders floor isoshard 'isoshard, its AdamW' FSDP2 'FSDP2, no reshard' DDP
	$(STEPS) --rounds 5 --workloads distilgpt2 --contenders isoshard FSDP2 DDP
	for name in optimizer reproducible switch_checks muon checkpoints pretrained ledger snapshots; do \
	  $(ON_TWO_RANKS) benchmarks/$$name.py > $(RESULTS)/$$name || exit; done
	for name in memory scale launches between_hosts switch_on_hosts overlap trees switch_memory; do \
	  "$(BIN)/python" benchmarks/$$name.py > $(RESULTS)/$$name || exit; done
	PYTHONPATH=$(TORCHFT) "$(BIN)/python" benchmarks/recovery.py > $(RESULTS)/recovery
	"$(BIN)/python" benchmarks/report.py $(RESULTS)

lint: build $(VENV)/.lint $(VENV)/.test
	clang-format --dry-run --Werror $(CPP_FILES)
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/python" .ci/layers.py
	"$(BIN)/mypy"
	"$(BIN)/python" .ci/tidy.py $(BUILD) $(JOBS)

format: $(VENV)/.lint
	clang-format -i $(CPP_FILES)
	"$(BIN)/ruff" check --fix-only --quiet .
	"$(BIN)/ruff" format .

clean:
	rm -rf build python/isoshard/_builds
