"""A processor without AVX meets none of its instructions."""

import platform
import re
import shutil
import subprocess

import pytest

from kge_kernels import _C

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or platform.system() != "Linux" or not shutil.which("objdump"),
    reason="reads x86 code with objdump",
)


def test_only_the_avx_kernels_hold_or_call_avx_code():
    """The linker keeps one copy of each shared template, which could be an AVX unit's."""
    listing = subprocess.run(
        ["objdump", "--disassemble", "--no-show-raw-insn", _C.__file__],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    parts = re.split(r"^0*([0-9a-f]+) <(.+)>:$", listing, flags=re.MULTILINE)
    names, codes = (dict(zip(parts[1::3], parts[i::3], strict=True)) for i in (2, 3))
    calls = {
        at: set(re.findall(r"\t(?:call|j\w+) +([0-9a-f]+) <", code)) & names.keys() - {at}
        for at, code in codes.items()
    }
    stubs = {name.removesuffix("@plt"): at for at, name in names.items() if name.endswith("@plt")}
    calls |= {stubs[name]: {at} for at, name in names.items() if name in stubs}

    # What nothing calls directly is called through a pointer, or when the library is loaded.
    called = set().union(*calls.values())
    waiting = [at for at, name in names.items() if "baseline_" in name or at not in called]
    waiting = [at for at in waiting if not re.search("avx(2|512)_", names[at])]
    reached = set(waiting)
    while waiting:
        new = calls[waiting.pop()] - reached
        reached |= new
        waiting += new
    # All VEX and EVEX instructions start with v, or with k for masks.
    with_avx = {at for at, code in codes.items() if re.search(r":\t[vk]", code)}
    assert with_avx and any("baseline_float" in names[at] for at in reached)
    assert [names[at] for at in reached & with_avx] == []
