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
# Without a GPU to build for, one architecture will do.
export LOWRANK_DEFAULT_ARCH_LIST := 9.0
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
VLLM ?= 0.26.0
VLLM_FOLDER := build/vllm-$(VLLM)
KERNEL_TEST := $(LOWRANK_BUILD_DIR)/bin/lowrank_kernel_test
SOURCES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: bench test build develop bench-all fuzz sanitize test-cards spills test-installs test-vllm lint tidy format

bench: build
	$(RUN) -m lowrank bench

test: develop
	ctest --test-dir $(LOWRANK_BUILD_DIR) --output-on-failure --parallel "$$(nproc)"
	OMP_NUM_THREADS=1 $(RUN) -m pytest -m "not installs" -n auto --maxprocesses 8 --dist worksteal \
	  $(PYTEST_FLAGS)

build: $(ENVIRONMENT)
	$(RUN) setup.py --quiet egg_info build_ext --inplace

# The C++ tests, the tuner and the benchmarks' floor kernel.
develop: build
	cmake --build $(LOWRANK_BUILD_DIR) --parallel "$$(nproc)" --target develop

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	$(RUN) -m pip install --quiet -r requirements-dev.txt
	echo $(CURDIR)/python > "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/lowrank.pth"
	touch $@

# Measures the figures that docs/performance.md and the README quote.
bench-all: develop $(if $(ENVIRONMENT),$(VLLM_FOLDER)/ready)
	$(RUN) benchmarks/suite.py --json benchmarks/results/suite.json
	$(RUN) benchmarks/sweep.py --json benchmarks/results/sweep.json
	$(RUN) benchmarks/jobs.py --json benchmarks/results/jobs.json
	$(RUN) benchmarks/compression.py --json benchmarks/results/compression.json
	PYTHONPATH=$(PYTHONPATH):$(CURDIR)/$(VLLM_FOLDER) \
	  $(RUN) benchmarks/serving.py --json benchmarks/results/serving.json
	$(RUN) benchmarks/charts.py benchmarks/results docs

# The random tests for longer, with fresh seeds for those in Python. It is meant for a GPU.
fuzz: develop
	LOWRANK_TEST_CASES=2000 $(KERNEL_TEST)
	LOWRANK_TEST_CASES=5000 LOWRANK_TEST_SEED=$$(date +%s) \
	  $(RUN) -m pytest tests/python/test_differential.py $(PYTEST_FLAGS)

# Each case runs by itself under each tool, several at a time.
# synccheck's own count of a kernel's barriers can fall short, which makes the launch fail.
sanitize: develop
	for tool in memcheck synccheck racecheck; do \
	  test $$tool = racecheck && export LOWRANK_TEST_RACECHECK=1; \
	  options=$$(test $$tool != synccheck || echo --num-cuda-barriers 256); \
	  $(KERNEL_TEST) --gtest_list_tests | awk '/^[A-Z].*\.$$/ {suite = $$1} /^ / {print suite $$1}' | \
	    LOWRANK_TEST_CASES=$${LOWRANK_TEST_CASES:-12} xargs -P "$$(nproc)" -I{} timeout 600 \
	    compute-sanitizer --tool $$tool $$options --error-exitcode 1 $(KERNEL_TEST) --gtest_brief=1 \
	    --gtest_filter={} || exit 1; \
	done

# A Hopper plans and runs as each of the other cards, with their architecture's kernels, which its
# driver compiles from PTX. The Blackwell cards get Hopper's, less those that need sm_90a.
CARDS := T4:7.5+PTX A100:8.0+PTX L4:8.9+PTX RTX4090:8.9+PTX B200:9.0 RTX5090:9.0
test-cards:
	for card in $(CARDS); do \
	  LOWRANK_TEST_CARD=$${card%:*} TORCH_CUDA_ARCH_LIST=$${card#*:} $(MAKE) test || exit 1; \
	done

# It fails if a kernel spills registers on any architecture of the default list.
spills: $(ENVIRONMENT)
	CUDAFLAGS=-Xptxas=--warn-on-spills,--warning-as-error cmake -S . -B build/spills -DLOWRANK_CUDA=ON \
	  -DCMAKE_CUDA_ARCHITECTURES="75-real;80-real;90a-real;100-real;120-real"
	cmake --build build/spills --parallel "$$(nproc)" --target lowrank_device

test-installs: build
	$(RUN) -m pytest -m installs

# vLLM's real engine on the CPU, beside PEFT. It gets a folder of its own.
test-vllm: build $(VLLM_FOLDER)/ready
	PYTHONPATH=$(PYTHONPATH):$(CURDIR)/$(VLLM_FOLDER) $(RUN) -m pytest tests/vllm $(PYTEST_FLAGS)

build/vllm-%/ready: tests/vllm/requirements.txt | $(ENVIRONMENT)
	$(RUN) -m pip install --quiet --no-deps --no-compile --only-binary=:all: --upgrade \
	  --target $(@D) vllm==$* -r $<
	touch $@

lint: $(ENVIRONMENT)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	@clang-format --dry-run --Werror $(SOURCES)

# The sources that include torch are checked as they are built: several in one file.
tidy: build
	{ find $(LOWRANK_BUILD_DIR) -name 'unity_*.cxx'; find csrc/lowrank benchmarks -name '*.cpp'; } | \
	  xargs -P "$$(nproc)" -n 1 clang-tidy --quiet --config-file .clang-tidy -p $(LOWRANK_BUILD_DIR)

format: $(ENVIRONMENT)
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	clang-format -i $(SOURCES)
