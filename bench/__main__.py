"""``python -m bench [options]`` runs the benchmark under pytest; ``--help`` lists the options."""

import sys
from pathlib import Path

import pytest

sys.exit(pytest.main([str(Path(__file__).parent), *sys.argv[1:]]))
