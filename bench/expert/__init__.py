"""The baseline: the fastest plain PyTorch that we could write for each job."""
