"""Optimisers with torch's arguments, results and ``state_dict``, whose sparse step is one kernel."""

from .optimizers import SGD, Adagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "SparseAdam"]
