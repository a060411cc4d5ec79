"""The package's layers keep to their jobs."""

import re
from pathlib import Path

import pytest

import kge_kernels as kk

ASKS_FOR_THE_DEVICE = re.compile(r"\bis_(cpu|cuda)\b|\bdevice\.type\b|\bBACKENDS\b")


@pytest.mark.parametrize("folder", ["nn", "query", "models", "evaluation", "losses"])
def test_nothing_above_the_ops_asks_for_the_device(folder):
    files = list((Path(kk.__file__).parent / folder).glob("*.py"))
    lines = [f"{file.name}: {line.strip()}" for file in files for line in file.read_text().splitlines()]
    assert files
    assert not list(filter(ASKS_FOR_THE_DEVICE.search, lines))
