"""Interactions: drop-in modules for PyKEEN's, and the parts that new ones are made of."""

from .complex import ComplExInteraction
from .distmult import DistMultInteraction
from .interaction import Interaction, NormBasedInteraction
from .ntn import NTNInteraction
from .query import Dot, Fused, Query, Unfused
from .rotate import RotatEInteraction
from .rows import Rows, concat, relation_matmul
from .transe import TransEInteraction

__all__ = [
    "ComplExInteraction",
    "DistMultInteraction",
    "Dot",
    "Fused",
    "Interaction",
    "NTNInteraction",
    "NormBasedInteraction",
    "Query",
    "RotatEInteraction",
    "Rows",
    "TransEInteraction",
    "Unfused",
    "concat",
    "relation_matmul",
]
