"""Interactions: drop-in modules for PyKEEN's, and the parts that new ones are made of."""

from ..query.query import Dot, Fused, Mapped, Query, Unfused, row_sums
from ..query.rows import Rows, concat, linear, relation_matmul, vector
from ..query.score_ops import op_weights
from ..query.summed import Summed
from .autosf import AutoSFInteraction
from .boxe import BoxEInteraction
from .clamped import ClampedInteraction
from .complex import ComplExInteraction
from .conve import ConvEInteraction
from .convkb import ConvKBInteraction
from .cp import CPInteraction
from .crosse import CrossEInteraction
from .direction_average import DirectionAverageInteraction
from .distma import DistMAInteraction
from .distmult import DistMultInteraction
from .ermlp import ERMLPInteraction
from .ermlpe import ERMLPEInteraction
from .hole import HolEInteraction
from .interaction import Interaction, NormBasedInteraction
from .kg2e import KG2EInteraction
from .lineare import LineaREInteraction
from .monotonic_affine import MonotonicAffineTransformationInteraction
from .multilinear_tucker import MultiLinearTuckerInteraction
from .mure import MuREInteraction
from .ntn import NTNInteraction
from .pairre import PairREInteraction
from .proje import ProjEInteraction
from .projections import Grouped, Projection, projection
from .quate import QuatEInteraction
from .rescal import RESCALInteraction
from .rotate import RotatEInteraction
from .se import SEInteraction
from .simple import SimplEInteraction
from .toruse import TorusEInteraction
from .transd import TransDInteraction
from .transe import TransEInteraction
from .transf import TransFInteraction
from .transformer import TransformerInteraction
from .transh import TransHInteraction
from .transr import TransRInteraction
from .triplere import TripleREInteraction
from .tucker import TuckERInteraction
from .um import UMInteraction

__all__ = [
    "AutoSFInteraction",
    "BoxEInteraction",
    "CPInteraction",
    "ClampedInteraction",
    "ComplExInteraction",
    "ConvEInteraction",
    "ConvKBInteraction",
    "CrossEInteraction",
    "DirectionAverageInteraction",
    "DistMAInteraction",
    "DistMultInteraction",
    "Dot",
    "ERMLPEInteraction",
    "ERMLPInteraction",
    "Fused",
    "Grouped",
    "HolEInteraction",
    "Interaction",
    "KG2EInteraction",
    "LineaREInteraction",
    "Mapped",
    "MonotonicAffineTransformationInteraction",
    "MuREInteraction",
    "MultiLinearTuckerInteraction",
    "NTNInteraction",
    "NormBasedInteraction",
    "PairREInteraction",
    "ProjEInteraction",
    "Projection",
    "QuatEInteraction",
    "Query",
    "RESCALInteraction",
    "RotatEInteraction",
    "Rows",
    "SEInteraction",
    "SimplEInteraction",
    "Summed",
    "TorusEInteraction",
    "TransDInteraction",
    "TransEInteraction",
    "TransFInteraction",
    "TransHInteraction",
    "TransRInteraction",
    "TransformerInteraction",
    "TripleREInteraction",
    "TuckERInteraction",
    "UMInteraction",
    "Unfused",
    "concat",
    "linear",
    "op_weights",
    "projection",
    "relation_matmul",
    "row_sums",
    "vector",
]
