"""Interactions: drop-in modules for PyKEEN's, and the parts that new ones are made of."""

from .clamped import ClampedInteraction
from .complex import ComplExInteraction
from .conve import ConvEInteraction
from .convkb import ConvKBInteraction
from .distmult import DistMultInteraction
from .ermlp import ERMLPInteraction
from .ermlpe import ERMLPEInteraction
from .grouped import Grouped
from .hole import HolEInteraction
from .interaction import Interaction, NormBasedInteraction
from .kg2e import KG2EInteraction
from .ntn import NTNInteraction
from .pairre import PairREInteraction
from .proje import ProjEInteraction
from .projections import Projection, projection
from .query import Dot, Fused, Mapped, Query, Unfused
from .rescal import RESCALInteraction
from .rotate import RotatEInteraction
from .rows import Rows, concat, linear, relation_matmul, vector
from .score_ops import op_weights
from .se import SEInteraction
from .simple import SimplEInteraction
from .transd import TransDInteraction
from .transe import TransEInteraction
from .transh import TransHInteraction
from .transr import TransRInteraction
from .tucker import TuckERInteraction
from .um import UMInteraction

__all__ = [
    "ClampedInteraction",
    "ComplExInteraction",
    "ConvEInteraction",
    "ConvKBInteraction",
    "DistMultInteraction",
    "Dot",
    "ERMLPEInteraction",
    "ERMLPInteraction",
    "Fused",
    "Grouped",
    "HolEInteraction",
    "Interaction",
    "KG2EInteraction",
    "Mapped",
    "NTNInteraction",
    "NormBasedInteraction",
    "PairREInteraction",
    "ProjEInteraction",
    "Projection",
    "Query",
    "RESCALInteraction",
    "RotatEInteraction",
    "Rows",
    "SEInteraction",
    "SimplEInteraction",
    "TransDInteraction",
    "TransEInteraction",
    "TransHInteraction",
    "TransRInteraction",
    "TuckERInteraction",
    "UMInteraction",
    "Unfused",
    "concat",
    "linear",
    "op_weights",
    "projection",
    "relation_matmul",
    "vector",
]
