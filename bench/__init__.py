"""Benchmarks of kge_kernels against PyKEEN, expert PyTorch and the machine's limits."""
