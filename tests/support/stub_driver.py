"""An H100 whose driver runs nothing, so that the host's side of the Triton back end can be counted and timed.

Triton's real binder and launcher run on CPU tensors, whose results are then garbage. No kernel is compiled.
``install`` lasts for the process, which must be one without Triton's interpreter.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from kge_kernels.gpu import launch
from kge_kernels.ops import library

H100 = launch.Card(90, 132)
_Logger = ctypes.CFUNCTYPE(
    None, ctypes.c_int, ctypes.c_uint, ctypes.c_uint, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)
#: For each kernel's number: its name, and the types of its parameters.
_kernels = []


class Pointer(int):
    pass


class Launch(NamedTuple):
    name: str
    #: Differs for each specialisation of the kernel.
    number: int
    programs: int
    threads: int
    stream: int
    arguments: tuple[int, ...]


class Driver(nvidia.CudaDriver):
    def __init__(self):
        super().__init__()
        self.streams = [0]
        # Like torch's own, these two run no Python.
        self.get_current_device, self.get_current_stream = int, self.streams.__getitem__

    def get_current_target(self):
        return GPUTarget("cuda", H100.capability, 32)


def _build():
    """The library stays in Triton's cache, since the launchers there are linked against it."""
    source = Path(__file__).with_suffix(".c").read_text()
    called = set(re.findall(r"\bcu[A-Z]\w+(?=\()", Path(nvidia.__file__).with_suffix(".c").read_text()))
    for name in sorted(called - set(re.findall(r"\bcu[A-Z]\w+", source))):
        # cuda.h renames some to their second version.
        source += f"int {name}() {{ return 0; }}\nint {name}_v2() {{ return 0; }}\n"
    path = Path(triton.knobs.cache.dir, "stub-" + hashlib.sha256(source.encode()).hexdigest(), "libcuda.so.1")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_name(str(os.getpid()))
        command = ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", own]
        subprocess.run(command, input=source, text=True, check=True)
        own.replace(path)
    return path


def _flat(types):
    return [leaf for kind in types for leaf in (_flat(kind) if isinstance(kind, tuple) else [kind])]


def _compile_nothing(source, target, options):
    types = [kind for kind in _flat(source.signature.values()) if kind != "constexpr"]
    words = [len(_kernels), *(i for i, kind in enumerate(types) if kind in ("*i1", "*u1")), -1]
    _kernels.append((source.name, types))
    metadata = options | {"name": source.name, "target": vars(target), "shared": 0}
    for scratch in ("global_scratch", "profile_scratch"):
        metadata |= {f"{scratch}_size": 0, f"{scratch}_align": 1}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, name) for name in ("kernel.json", "kernel.cubin")}
        files["kernel.json"].write_text(json.dumps(metadata))
        files["kernel.cubin"].write_bytes(struct.pack(f"{len(words)}i", *words))
        return triton.compiler.CompiledKernel(source, files, str(words[0]))


@functools.cache
def install():
    """From now on the ops take CPU tensors to the Triton back end, and that to the stub."""
    path = _build()
    stub = ctypes.CDLL(str(path))
    triton.knobs.nvidia.libcuda_path = str(path.parent)
    triton.runtime.driver.set_active(Driver())
    triton.compiler.compile = _compile_nothing
    launch.card = lambda device: H100
    library.BACKENDS["cpu"] = library.BACKENDS["cuda"]
    return stub


def _value(kind, address):
    if kind.startswith("*"):
        return Pointer(ctypes.c_uint64.from_address(address).value)
    return int.from_bytes(ctypes.string_at(address, max(1, int(re.sub(r"\D", "", kind)) // 8)), "little")


@contextlib.contextmanager
def logging():
    """Yields the list of launches, as the driver gets them."""
    launches = []

    @_Logger
    def log(number, programs, threads, stream, parameters):
        name, types = _kernels[number]
        values = tuple(_value(kind, parameters[i]) for i, kind in enumerate(types))
        launches.append(Launch(name, number, programs, threads, stream, values))

    install().set_logger(log)
    try:
        yield launches
    finally:
        install().set_logger(None)
