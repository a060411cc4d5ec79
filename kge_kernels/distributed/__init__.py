"""Rank, top-k and losses over entities that are sharded by rows across a process group.

Every process of the group makes the same call with the same arguments, and gets the same result.
"""

from .losses import cross_entropy
from .model import ShardedModel, shard
from .ranking import evaluate, rank, topk
from .sampled import negative_sampling

__all__ = ["ShardedModel", "cross_entropy", "evaluate", "negative_sampling", "rank", "shard", "topk"]
