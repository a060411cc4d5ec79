from typing import Any

import torch
from torch import Tensor

from ..query.query import Dot
from ..query.rows import Rows, constant
from ..query.score_ops import define_score_op
from .interaction import Interaction

#: Among 1, i, j and k, the product of the units a and b is this sign times the unit ``a ^ b``.
_SIGNS = [[1, 1, 1, 1], [1, -1, 1, -1], [1, -1, -1, 1], [1, 1, -1, -1]]
_TABLE = [[[float(_SIGNS[a][b] * (a ^ b == c)) for c in range(4)] for b in range(4)] for a in range(4)]


def is_multiplication_table(table: Tensor) -> bool:
    return table.tolist() == _TABLE


class QuatEInteraction(Interaction):
    """``-<h r, t>`` with Hamilton's product, on ``(d, 4)`` quaternions (Zhang et al., 2019).

    The sign is PyKEEN's. ``table`` states the product for the state_dict; the kernels know it.
    """

    entity_shape = ("dk",)
    relation_shape = ("dk",)
    fixed_sizes = (("k", 4),)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.tensor(_TABLE))

    def reset_parameters(self) -> None:
        self.get_buffer("table").copy_(torch.tensor(_TABLE))

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return Dot(h.then("quaternion_multiply", r) * constant(-1.0, r.width, r))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        minus_conjugate = constant(1.0, r.width, r)
        minus_conjugate.table[:, ::4].neg_()
        return Dot(t.then("quaternion_multiply", r * minus_conjugate))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        table = state_dict.get(f"{prefix}table")
        if table is not None and not is_multiplication_table(table):
            raise ValueError(f"{prefix}table must be the quaternions' multiplication table, got {table}")
        super()._load_from_state_dict(state_dict, prefix, *args)


define_score_op("quate", QuatEInteraction)
