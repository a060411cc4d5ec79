"""Fixtures that run a test on each back end, and the seed of every test."""

import collections
import contextlib
import ctypes
import gc
import importlib.util
import os
import random
import types

import hypothesis
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from kge_kernels import cpu
from kge_kernels.definitions import backends
from kge_kernels.definitions.forms import PROJECTING
from kge_kernels.ops import chunks, library

pytest.register_assert_rewrite("tests.support.accuracy", "tests.support.screening_cases")

if torch.cuda.is_available():
    TRITON = ["cuda"]
elif importlib.util.find_spec("triton"):
    # Triton reads this when it is imported and when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"
    TRITON = ["triton"]
else:
    TRITON = []

INSTRUCTION_SETS = cpu.instruction_sets()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # The back end is chosen once for all of a test's examples, and a busy machine is no failure.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of the tests, in about a minute")


def _sample(items):
    """Every fourth case of each test, on the best instruction set; none that compiles or starts a process."""
    slow = ("compile", "export", "bench", "distributed", "examples", "programs", "lightning", "/gpu/")
    seen = collections.Counter()
    for item in items:
        if _backend_of(item) in (None, INSTRUCTION_SETS[0]) and not any(word in item.nodeid for word in slow):
            seen[test := item.nodeid.partition("[")[0]] += 1
            if seen[test] % 4 == 1:
                yield item


def pytest_configure():
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def _backend_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("device") or parameters.get("fast_device") or parameters.get("cpp_device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark tests by back end, for ``-m``, and leave out those that Triton is too slow for."""
    items[:] = [i for i in items if not (_backend_of(i) == "triton" and i.get_closest_marker("large"))]
    if config.getoption("--quick"):
        items[:] = _sample(items)
    for item in items:
        if backend := _backend_of(item):
            item.add_marker({"triton": "interpreted", "cuda": "gpu"}.get(backend, "cpp"))
        if backend in TRITON and item.get_closest_marker("exhaustive_on_triton"):
            item.add_marker("exhaustive")


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def use_deterministic():
    """``torch.use_deterministic_algorithms``, until the test ends."""
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def _at_addresses(template, given):
    """The given arguments, with a tensor at each address for which the template has a dtype."""
    if isinstance(template, torch.dtype):
        first = (ctypes.c_char * template.itemsize).from_address(given)
        return torch.frombuffer(first, dtype=template) if given else torch.empty(0, dtype=template)
    if isinstance(template, tuple):
        return getattr(template, "_make", tuple)(map(_at_addresses, template, given))
    return given


def _mend_interpreter(patch):
    """Make Triton's interpreter more like a GPU where the tests can tell, and quicker."""
    import triton
    from triton.language import core
    from triton.runtime import interpreter

    def dot(builder, a, b, sums, *precision):
        # BLAS rounds by an element's place in the tile; tensor cores do not.
        products = np.multiply(a.data.T[:, :, None], b.data[:, None, :], dtype=sums.data.dtype).sum(0)
        return interpreter.TensorHandle(products + sums.data, sums.dtype.scalar)

    def call(function, *args, **kwargs):
        # Each call would scan and patch the language again, though the launch has done so for our kernels.
        if function.fn.__module__.startswith("triton.") and core.is_builtin(core.full):
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    def run(function, *args, run=interpreter.InterpretedFunction.run, **options):
        """Returns a stand-in for the compiled kernel, so that plans replay here too."""
        # The interpreter's own ops on the arguments are no part of the call.
        with torch._C._DisableTorchDispatch():
            run(function, *args, **options)
        template = tree_map_only(torch.Tensor, lambda x: x.dtype, args)

        def again(*given):
            with torch._C._DisableTorchDispatch():
                run(function, *_at_addresses(template, given[9:]), **options)

        return types.SimpleNamespace(run=again, function=None, packed_metadata=None)

    driver = types.SimpleNamespace(get_current_device=int, get_current_stream=int)
    patch.setattr(triton.runtime.driver, "_active", driver)
    patch.setattr(interpreter.InterpretedFunction, "run", run)
    patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)


@contextlib.contextmanager
def use_backend(name):
    instruction_set = cpu.instruction_set()
    # The interpreter computes with numpy, which warns of divisions in lanes that are masked anyway.
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        if name == "triton":
            patch.setitem(library.BACKENDS, "cpu", library.BACKENDS["cuda"])
            _mend_interpreter(patch)
        elif name != "cuda":
            cpu.use_instruction_set(name)
        try:
            yield torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        finally:
            cpu.use_instruction_set(instruction_set)


@pytest.fixture(params=INSTRUCTION_SETS + TRITON)
def device(request):
    """Each instruction set, then Triton: on the GPU, or else interpreted unless the test is ``large``."""
    with use_backend(request.param) as device:
        yield device


@pytest.fixture(params=INSTRUCTION_SETS[:1] + ["cuda"] * torch.cuda.is_available())
def fast_device(request):
    """The best instruction set, and the GPU."""
    with use_backend(request.param) as device:
        yield device


@pytest.fixture(params=INSTRUCTION_SETS)
def cpp_device(request):
    """Each instruction set."""
    with use_backend(request.param) as device:
        yield device


@pytest.fixture
def interpreted(device):
    """Whether ``device`` stands for Triton's interpreter, so that a test can shrink its sizes."""
    return device.type == "cpu" and library.BACKENDS["cpu"] == library.BACKENDS["cuda"]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A function after which the C++ kernels serve a GPU's routes, far sooner than the interpreter would."""

    lacks = backends.TRITON.lacks | backends.CPP.lacks | set(PROJECTING)

    def switch(**changes):
        traits = backends.TRITON._replace(**{"chunk_scale": 1, "lacks": lacks, **changes})
        monkeypatch.setitem(backends.TRAITS, "kge_kernels.cpu", traits)

    return switch


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def three_pieces(monkeypatch):
    """Cut the smallest work: by its size when eager, and in three in a graph for all batch sizes."""
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 150)
    monkeypatch.setattr(chunks, "PLANNED_BATCH", 36)
    monkeypatch.setattr(chunks, "MOST_PLANNED", 3)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def quick_epochs(monkeypatch):
    """PyKEEN collects garbage after every epoch, which takes longer than the epoch."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
