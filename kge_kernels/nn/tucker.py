from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import Form
from ..query.broadcast import Batch, Shape, select
from ..query.core_tensor import core_product, matrices_of
from ..query.layers import are_plain, check_sizes, is_hooked, run_layers
from ..query.norms import scale_and_shift
from ..query.query import Fused, Query
from ..query.rows import Expression, Rows, concat, linear, relation_matmul, vector
from ..query.score_ops import define_score_op
from .dropout import Dropout
from .initializers import Initializer, make_initializer
from .network import NetworkInteraction


class TuckERInteraction(NetworkInteraction):
    """``sum_ijk Z_ijk h_i r_j t_k`` with one core tensor Z (Balazevic et al., 2019).

    BatchNorm and dropout act on ``h`` and on its product with the relation's matrix, dropout on that matrix.
    """

    def __init__(
        self,
        embedding_dim: int = 200,
        relation_dim: int | None = None,
        head_dropout: float = 0.3,
        relation_dropout: float = 0.4,
        head_relation_dropout: float = 0.5,
        apply_batch_normalization: bool = True,
        core_initializer: Initializer = None,
        core_initializer_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_sizes(embedding_dim=embedding_dim, relation_dim=relation_dim)
        if core_initializer is None:
            core_initializer = nn.init.uniform_
            core_initializer_kwargs = core_initializer_kwargs or {"a": -1.0, "b": 1.0}
        if relation_dim not in (None, embedding_dim):
            self.relation_shape = ("e",)
        self.core_initializer, self.core_initializer_kwargs = core_initializer, core_initializer_kwargs
        self.core_tensor = nn.Parameter(
            torch.empty(embedding_dim, relation_dim or embedding_dim, embedding_dim)
        )
        self.head_dropout = nn.Dropout(head_dropout)
        self.relation_dropout = nn.Dropout(relation_dropout)
        self.head_relation_dropout = nn.Dropout(head_relation_dropout)
        self.head_batch_norm = nn.BatchNorm1d(embedding_dim) if apply_batch_normalization else None
        self.head_relation_batch_norm = nn.BatchNorm1d(embedding_dim) if apply_batch_normalization else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        make_initializer("core_initializer", self.core_initializer, self.core_initializer_kwargs)(
            self.core_tensor
        )

    def layers(self) -> Iterable[nn.Module]:
        return [layer for layer in self._modules.values() if layer is not None]

    @property
    def has_dynamic_layers(self) -> bool:
        return not are_plain(self.layers(), "nn", "")

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        self._check(h.rows, r.rows)
        dtype = self.core_tensor.dtype
        heads = run_layers([self.head_batch_norm, self.head_dropout], h.rows.gather(), dtype)
        x = select(Batch(Rows(heads), h.shape), shape)
        product = self._times_matrices(x, r, shape).gather()
        return run_layers([self.head_relation_batch_norm, self.head_relation_dropout], product, dtype)

    def _times_matrices(self, x: Rows, r: Batch, shape: Shape) -> Rows:
        """Each row of ``r`` has one mask, whatever heads it meets."""
        layer, core = self.relation_dropout, self.core_tensor
        if are_plain([layer], ""):
            return core_product(core, x, select(r, shape))
        own = r.rows.flat()
        if type(layer) is Dropout and not is_hooked(layer) and r.shape == shape:
            shared = matrices_of(core, own)
            return Rows(ops.dropped_product(x.table, shared.table, x.ids, shared.ids, layer.p))
        matrices = layer(ops.core_matrices(own.table, own.ids, core))
        return relation_matmul(x, select(Batch(Rows(matrices), r.shape), shape))

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        self._check(h, r)
        if self.head_batch_norm is None:
            return core_product(self.core_tensor, h, r)
        (scale, shift), (outer_scale, outer_shift) = self._norms()
        return (
            core_product(self.core_tensor, Rows((h * scale + shift).evaluate()), r) * outer_scale
            + outer_shift
        )

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        self._check(t[0], r)
        (scale, shift), (outer_scale, outer_shift) = self._norms()
        x = core_product(self.core_tensor, Rows((t[0] * outer_scale).evaluate()), r, transpose=True)
        bias = linear(x, shift.table) + linear(t[0], outer_shift.table)
        return Fused(Form("dot", query_bias=True), concat(x * scale, bias))

    def _check(self, entity: Rows, r: Rows) -> None:
        if (entity.width, r.width) != self.core_tensor.shape[:2]:
            raise ValueError(
                f"entities and relations must have the widths {tuple(self.core_tensor.shape[:2])}, "
                f"got {entity.width} and {r.width}"
            )

    def _norms(self) -> list[list[Rows]]:
        core, norms = self.core_tensor, (self.head_batch_norm, self.head_relation_batch_norm)
        return [[vector(x) for x in scale_and_shift(norm, core, core.shape[0])] for norm in norms]


define_score_op(
    "tucker",
    lambda shapes: TuckERInteraction(shapes[0][0], shapes[0][1], apply_batch_normalization=len(shapes) > 1),
    weights=True,
)
