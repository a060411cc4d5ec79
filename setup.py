"""Builds the C++ extension. Everything else is in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Oldest first. Templates of the standard library are compiled into every object, and the linker keeps the
# first copy, so in this order no instruction set ever calls code of a newer one.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        "-mavx512f",
        "-mavx512dq",
        "-mavx512bw",
        "-mavx512vl",
    ]

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * (
    os.getenv("KGE_KERNELS_SANITIZE") == "1"
)
FLAGS = [
    "-std=c++20",
    *(["-O1", "-g1", *SANITIZE] if SANITIZE else ["-O2", "-g0"]),
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    # GCC 12 reports its own AVX-512 intrinsics.
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
    "-Wno-unknown-warning-option",
    # clang warns of how vectors are passed, but no unit calls another.
    "-Wno-psabi",
]
KERNELS = ["csrc/kernels.cpp", "csrc/training/kernels.cpp"]
BINDING, BINDING_FLAGS = "csrc/binding/module.cpp", ["-DPy_LIMITED_API=0x030B0000"]


class BuildKernels(build_ext):
    """Compiles the kernels once for each instruction set and compute type, in parallel."""

    def build_extension(self, extension: Extension) -> None:
        def compile_unit(name: str, source: str, flags: list[str]) -> str:
            folder = str(Path(self.build_temp, name))
            return self.compiler.compile([source], folder, extra_postargs=FLAGS + flags)[0]

        units = [("bindings", BINDING, BINDING_FLAGS)]
        for instruction_set, flags in INSTRUCTION_SETS.items():
            for real in ("float", "double"):
                target = f"{instruction_set}_{real}"
                options = [f"-DKGE_TARGET={target}", f"-DKGE_DOUBLE={int(real == 'double')}"]
                # float64 is there to check gradients, and not worth the build time of -O2.
                options += ["-O1"] * (real == "double")
                units += [(target, source, flags + options) for source in KERNELS]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda unit: compile_unit(*unit), units))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            extra_postargs=SANITIZE + extension.extra_link_args,
            target_lang="c++",
        )


setup(
    ext_modules=[
        Extension(
            "kge_kernels._C",
            sources=[BINDING, *KERNELS],
            depends=[str(header) for header in Path("csrc").rglob("*.h")],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
