"""Fused training losses."""

from .one_vs_all import binary_cross_entropy, cross_entropy

__all__ = ["binary_cross_entropy", "cross_entropy"]
