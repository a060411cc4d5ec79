"""Each formula in plain PyTorch, written to be read and not to be fast: the tests' oracle."""
