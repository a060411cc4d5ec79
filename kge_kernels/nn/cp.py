from ..query.score_ops import define_score_op
from .distmult import DistMultInteraction


class CPInteraction(DistMultInteraction):
    """Canonical tensor decomposition ``sum(h * r * t)`` on matrices (Lacroix et al., 2018).

    An entity has one matrix as a head and another as a tail.
    """

    entity_shape = ("kd", "kd")
    relation_shape = ("kd",)
    commutes = True
    _head_indices, _tail_indices = (0,), (1,)


define_score_op("cp", CPInteraction)
