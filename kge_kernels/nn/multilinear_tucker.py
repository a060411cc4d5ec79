import torch
from torch import nn

from ..query.core_tensor import core_product
from ..query.layers import check_sizes
from ..query.query import Dot
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import Interaction


class MultiLinearTuckerInteraction(Interaction):
    """``sum_ijk Z_ijk h_i r_j t_k`` with one core tensor Z (Tucker, 1966).

    An entity has one vector as a head and another as a tail.
    """

    entity_shape = ("d", "f")
    relation_shape = ("e",)
    _head_indices, _tail_indices = (0,), (1,)

    def __init__(
        self, head_dim: int = 64, relation_dim: int | None = None, tail_dim: int | None = None
    ) -> None:
        super().__init__()
        relation_dim, tail_dim = relation_dim or head_dim, tail_dim or head_dim
        check_sizes(head_dim=head_dim, relation_dim=relation_dim, tail_dim=tail_dim)
        self.core_tensor = nn.Parameter(torch.empty(head_dim, relation_dim, tail_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.core_tensor, std=self.core_tensor.numel() ** -0.5)

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return self._query(False, h, r)

    def head_query(self, r: Rows, t: Rows) -> Dot:
        return self._query(True, t, r)

    def _query(self, heads: bool, entity: Rows, r: Rows) -> Dot:
        shape = tuple(self.core_tensor.shape)
        if (entity.width, r.width) != (shape[2 if heads else 0], shape[1]):
            raise ValueError(
                f"{'tails' if heads else 'heads'} and relations must fit the core tensor of shape {shape}, "
                f"got the widths {entity.width} and {r.width}"
            )
        return Dot(core_product(self.core_tensor, entity, r, transpose=heads))


def _for_op(shapes: tuple[tuple[int, ...], ...]) -> Interaction:
    head_dim, relation_dim, tail_dim = shapes[0]
    return MultiLinearTuckerInteraction(head_dim, relation_dim, tail_dim)


define_score_op("multilinear_tucker", _for_op, weights=True)
