"""Several processes under ``torchrun``, with gloo on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.several_processes import CHECKS

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def torchrun(processes, module, *arguments):
    # Port 0 takes a free one. With addresses and an interface given, nothing looks up a host name.
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *meeting]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.run(
        [*launcher, "-m", module, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("processes", [2, 3])
def test_uneven_shards_and_data_parallel_training_equal_one_process(processes):
    assert re.findall(r"check_\w+", torchrun(processes, "tests.support.several_processes")) == list(CHECKS)


def test_the_example_learns():
    # Guessing gives about 0.05.
    assert float(re.search(r"mrr=([\d.]+)", torchrun(2, "examples.sharded", "6"))[1]) > 0.3
