"""The options of pytest that ``make gpu-check`` needs: to resume a run, and to compile its kernels ahead."""

import contextlib
import os
from pathlib import Path

import pytest

# Before tests/conftest.py asks for the interpreter.
if os.environ.get("KGE_KERNELS_COMPILE_FOR"):
    import kge_kernels.gpu  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, help="skip the tests in this file, and add those that pass")


class Resuming:
    def __init__(self, path):
        self.path, self.passed = path, set(path.read_text().splitlines() if path.exists() else ())

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)


def pytest_configure(config):
    if config.option.passed:
        config.pluginmanager.register(Resuming(config.option.passed))
    if os.environ.get("KGE_KERNELS_COMPILE_FOR"):
        os.environ.pop("TRITON_INTERPRET", None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with contextlib.ExitStack() as stack:
        if architecture := os.environ.get("KGE_KERNELS_COMPILE_FOR"):
            from tests.support.absent_card import compiling

            stack.enter_context(compiling(int(architecture)))
        return (yield)
