# `make TARGET` sets up .venv as needed. `make TARGET PYTHON=python3` uses that Python and installs nothing.
PYTHON := .venv/bin/python
# Further options for pytest or the benchmark, as in `make test ARGS="-m exhaustive"`.
ARGS :=
# The other torch that `make check-torch` installs, under build/.
TORCH := 2.14.1

CROSS_CXX := aarch64-linux-gnu-g++ -std=c++20 -O2 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno
EXTENSION := kge_kernels/_C.abi3.so
CPP := $(shell find csrc -name '*.cpp' -o -name '*.h')
# The op tests on the package in another folder. By default pytest would put the checkout before it.
TEST_BUILD = $(PYTHON) -m pytest --import-mode=append -o pythonpath="$(1) ." \
	-m "not (interpreted or gpu or exhaustive)" tests/ops

ifeq ($(PYTHON),.venv/bin/python)
ENVIRONMENT := .venv/requirements.stamp
BUILD := $(PYTHON) -m pip install --no-build-isolation -e .
else
BUILD := $(PYTHON) setup.py build_ext --inplace
endif

.PHONY: setup test test-quick demo lint bench gpu-budgets gpu-check gpu-sanitize sanitize check-install check-torch check-clang check-aarch64

setup: $(EXTENSION)

# torch goes first, so that no other package chooses its version.
.venv/requirements.stamp: requirements-dev.txt
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --constraint $< torch
	$(PYTHON) -m pip install --requirement $<
	touch $@

$(EXTENSION): $(ENVIRONMENT) setup.py $(CPP)
	$(BUILD)
	touch -c $@

test: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

test-quick: setup
	$(PYTHON) -m pytest -n 2 --dist worksteal --quick $(ARGS)

demo: setup
	$(PYTHON) -m examples.demo

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(if $(ENVIRONMENT),.venv/bin/)clang-format --dry-run --Werror $(CPP)

bench: setup
	$(PYTHON) -m bench $(ARGS)

# Needs no GPU. ARGS may name models.
gpu-budgets: setup
	$(PYTHON) -m tests.support.gpu_budgets $(ARGS)

# Stops after nine minutes, and goes on from there when run again. ARGS=--help lists its options.
gpu-check: setup
	$(PYTHON) -m tests.support.gpu_check $(ARGS)

gpu-sanitize: setup
	$(PYTHON) -m tests.support.gpu_check --stages sanitize $(ARGS)

# Python itself is not instrumented, so the sanitizer's run time and the library that throws are preloaded.
# pytest must not capture file descriptors, or a report would die with its process.
sanitize: $(ENVIRONMENT)
	KGE_KERNELS_SANITIZE=1 $(PYTHON) setup.py build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
	$(call TEST_BUILD,build/sanitize/lib) --capture=sys $(ARGS)

check-install:
	bash .ci/check-install

# One build serves every torch, so this tests the extension as it is.
check-torch: setup
	bash .ci/check-torch $(TORCH) -n 2 --dist worksteal $(ARGS)

check-clang: $(ENVIRONMENT)
	CC=clang CXX=clang++ $(PYTHON) setup.py build --build-base build/clang --build-lib build/clang/lib
	$(call TEST_BUILD,build/clang/lib) $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu. It compiles and links, and runs nothing.
check-aarch64: $(ENVIRONMENT)
	mkdir -p build/aarch64
	for real in float double; do \
		$(CROSS_CXX) -DKGE_TARGET=baseline_$$real -DKGE_DOUBLE=$$(test $$real = double && echo 1 || echo 0) \
			-r csrc/kernels.cpp csrc/training/kernels.cpp -o build/aarch64/$$real.o || exit 1; \
	done
	$(CROSS_CXX) -DPy_LIMITED_API=0x030B0000 -I $$($(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))") \
		-shared csrc/binding/module.cpp build/aarch64/float.o build/aarch64/double.o -o build/aarch64/_C.abi3.so
