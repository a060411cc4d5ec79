# `make TARGET` sets up .venv as needed. `make TARGET PYTHON=python3` uses that Python and installs nothing.
PYTHON := .venv/bin/python
# Further options for pytest or the benchmark, as in `make test ARGS="-m exhaustive"`.
ARGS :=

EXTENSION := kge_kernels/_C.abi3.so
CPP := $(shell find csrc -name '*.cpp' -o -name '*.h')

ifeq ($(PYTHON),.venv/bin/python)
ENVIRONMENT := .venv/requirements.stamp
BUILD := $(PYTHON) -m pip install --no-build-isolation -e .
else
BUILD := $(PYTHON) setup.py build_ext --inplace
endif

.PHONY: setup test demo lint bench gpu-check sanitize check-install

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

demo: setup
	$(PYTHON) -m examples.demo

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(if $(ENVIRONMENT),.venv/bin/)clang-format --dry-run --Werror $(CPP)

bench: setup
	$(PYTHON) -m bench $(ARGS)

# Most of the tests' time goes to compiling kernels, which the workers share out.
gpu-check: setup
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a CUDA GPU')"
	$(PYTHON) -m pytest -n auto --maxprocesses 12 --dist worksteal -m "gpu and not exhaustive"
	$(PYTHON) -m bench --device cuda $(ARGS)

# Python itself is not instrumented, so the sanitizer's run time and the library that throws are preloaded.
# pytest must not capture file descriptors, or a report would die with its process.
sanitize: $(ENVIRONMENT)
	KGE_KERNELS_SANITIZE=1 $(PYTHON) setup.py build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
	$(PYTHON) -m pytest -o pythonpath="build/sanitize/lib ." --capture=sys \
		-m "not (interpreted or gpu or exhaustive)" tests/test_ops*.py $(ARGS)

check-install:
	bash .ci/check-install
