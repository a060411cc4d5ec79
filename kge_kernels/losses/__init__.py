"""Fused training losses."""

from .one_vs_all import binary_cross_entropy, cross_entropy
from .sampled import negative_sampling

__all__ = ["binary_cross_entropy", "cross_entropy", "negative_sampling"]
