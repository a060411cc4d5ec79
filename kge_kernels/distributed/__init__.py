"""Rank, top-k and cross-entropy over entities that are sharded by rows across a process group.

Every process of the group makes the same call with the same arguments, and gets the same result.
"""

from .losses import cross_entropy
from .model import ShardedModel, shard
from .ranking import evaluate, rank, topk

__all__ = ["ShardedModel", "cross_entropy", "evaluate", "rank", "shard", "topk"]
