# `make` leaves a working installation in .venv. `make demo` and `make test` start with it.

PYTHON ?= python3
# Each compiler process needs about 2 GiB for torch's headers.
JOBS ?= 2

VENV := .venv
BIN := $(abspath $(VENV))/bin
BUILD := build/release
CPP_FILES = $(shell find include src tests -name '*.h' -o -name '*.cc')

export OMP_NUM_THREADS ?= 1
export PATH := $(BIN):$(PATH)

.PHONY: build demo test test-cpp test-python lint format clean

build: $(VENV)/.core
	cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_FLAGS) --log-level=WARNING
	cmake --build $(BUILD) -j $(JOBS) --target _C

# The package is installed in place. CMake, not pip, builds the extension, so that rebuilds are incremental.
INSTALL = $(BIN)/pip install --quiet --no-build-isolation --config-settings=wheel.cmake=false --editable

$(VENV)/.core: pyproject.toml
	@command -v $(CXX) >/dev/null || { echo "isoshard needs a C++20 compiler. Install g++ 12 or later."; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing torch and the build tools into $(VENV). The first time takes a few minutes."
	$(BIN)/pip install --quiet cmake ninja scikit-build-core
	$(INSTALL) '.[examples]'
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) '.[$*]'
	@touch $@

demo: build
	$(BIN)/python examples/demo.py $(ARGS)

test: test-cpp test-python

test-cpp lint: CMAKE_FLAGS += -DISOSHARD_TESTS=ON
test: CMAKE_FLAGS += -DISOSHARD_TESTS=ON

test-cpp: build
	cmake --build $(BUILD) -j $(JOBS) --target isoshard_tests
	$(BUILD)/tests/cpp/isoshard_tests --gtest_brief=1

test-python: build $(VENV)/.test
	$(BIN)/pytest -q $(ARGS)

lint: build $(VENV)/.lint $(VENV)/.test
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py $(BUILD) $(JOBS)

format: $(VENV)/.lint
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

clean:
	rm -rf build python/isoshard/_C.*.so python/isoshard/_built_for_torch.txt
