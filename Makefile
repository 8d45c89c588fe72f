# By default everything is set up in .venv. With PYTHON=..., that environment is used as it is,
# and nothing is downloaded or installed.
ifdef PYTHON
RUN := $(PYTHON)
else
RUN := $(CURDIR)/.venv/bin/python
ENVIRONMENT := .venv/ready
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

export LOWRANK_BUILD_DIR ?= $(CURDIR)/build/dev
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
KERNEL_TEST := $(LOWRANK_BUILD_DIR)/bin/lowrank_kernel_test
SOURCES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: bench test build bench-all sanitize test-sm75 test-installs lint tidy format

bench: build
	$(RUN) -m lowrank bench

test: build
	ctest --test-dir $(LOWRANK_BUILD_DIR) --output-on-failure
	$(RUN) -m pytest -m "not installs" $(PYTEST_FLAGS)

build: $(ENVIRONMENT)
	$(RUN) setup.py --quiet egg_info build_ext --inplace

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	$(RUN) -m pip install --quiet -r requirements-dev.txt
	echo $(CURDIR)/python > "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/lowrank.pth"
	touch $@

# Measures the figures that docs/performance.md and the README quote.
bench-all: build
	$(RUN) benchmarks/suite.py --json benchmarks/results/suite.json
	$(RUN) benchmarks/sweep.py --json benchmarks/results/sweep.json
	$(RUN) benchmarks/decode.py --json benchmarks/results/decode.json
	$(RUN) benchmarks/chart.py benchmarks/results/suite.json docs/speed.png

sanitize: build
	for tool in memcheck racecheck synccheck; do \
	  LOWRANK_TEST_CASES=20 compute-sanitizer --tool $$tool --error-exitcode 1 $(KERNEL_TEST) || exit 1; \
	done

# The oldest target's kernels, which a newer GPU compiles from their PTX.
test-sm75: $(ENVIRONMENT)
	cmake -S . -B build/sm75 -DLOWRANK_CUDA=ON -DLOWRANK_DEVELOP=ON -DCMAKE_CUDA_ARCHITECTURES=75-virtual
	cmake --build build/sm75 --parallel 8 --target lowrank_kernel_test
	build/sm75/bin/lowrank_kernel_test

test-installs: build
	$(RUN) -m pytest -m installs

lint: $(ENVIRONMENT)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	clang-format --dry-run --Werror $(SOURCES)

tidy: build
	find csrc benchmarks -name '*.cpp' | xargs -P "$$(nproc)" -n 1 clang-tidy --quiet -p $(LOWRANK_BUILD_DIR)

format: $(ENVIRONMENT)
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	clang-format -i $(SOURCES)
