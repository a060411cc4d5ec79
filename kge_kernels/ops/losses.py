"""``sweep_loss``: a 1-vs-all loss as a reduction of the sweep.

With labels y of ``on`` for the members of a query's filter and ``off`` for all others, the loss of a query is
``logsumexp(s) - <y, s>`` for the link ``softmax``, and ``sum(softplus(s)) - <y, s>`` for ``sigmoid``.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..definitions import internals
from ..definitions.arguments import Sweep
from . import chunks
from .calls import Result, flat_tables
from .library import allocate_gradients, define, differentiable, gradient_slots, no_second_derivative
from .sweep import ARGUMENTS, RELATION_IDS, check_sweep, define_sweep, for_kernel, kernels, lacks_kernel
from .tracing import has_values


class _Loss(NamedTuple):
    x: Sweep
    spans: Tensor
    members: Tensor
    link: str
    on: float
    off: float

    def check(self) -> list[Result]:
        (queries, _), dtype = check_sweep(self.x, self.spans, self.members)
        if self.link not in ("softmax", "sigmoid"):
            raise ValueError(f"link must be 'softmax' or 'sigmoid', got {self.link!r}")
        return [((queries,), dtype), ((queries, 2), dtype)]

    def for_kernel(self, result: Tensor) -> "_Loss":
        return self._replace(x=for_kernel(self.x))


def _in_one_chunk(x: Sweep) -> bool:
    """Whether a form without a kernel may keep its scores, which spares backward a pass of projections."""
    if not lacks_kernel(x) or not has_values(x.queries):
        return False
    return math.prod(check_sweep(x)[0]) <= chunks.elements(x.queries)


_LABELS = "Tensor spans, Tensor members, str link, float on, float off"
#: Returns the ``(B,)`` losses and, for the backward pass, ``(B, 2)`` normalizers: each query's largest score
#: m and ``sum(exp(s - m))``, or zeros for ``sigmoid``.
sweep_loss = define_sweep("sweep_loss", _Loss, _LABELS, 3, ["normalizers"], _in_one_chunk)
sweep_loss_backward = torch.ops.kge_kernels.sweep_loss_backward.default


def _named(args: Sequence[Any]) -> tuple[_Loss, list[int], int]:
    *loss, slots, divisor = Sweep.of(args)
    return _Loss(*loss), slots, divisor


def _allocate_sum(*args: Any) -> list[Tensor]:
    loss, slots, divisor = _named(args)
    x, (_, dtype) = loss.x, loss.check()[0]
    if divisor < 1:
        raise ValueError(f"divisor must be positive, got {divisor}")
    grads = allocate_gradients(flat_tables([x.queries, x.candidates, x.weights]), slots, dtype)
    return [x.queries.new_empty((), dtype=dtype), *grads]


def _launch_sum(results: list[Tensor], *args: Any) -> None:
    (total, *grads), (loss, slots, divisor) = results, _named(args)
    own = kernels(loss.x.form, loss.x.queries, "backward")
    own.sweep_loss_gradients(total, grads, slots, *loss.for_kernel(total), divisor)


def _scale_gradients(
    args: Any, ready: Sequence[Tensor], grads: Sequence[Tensor], slots: list[int]
) -> list[Tensor]:
    if torch.is_grad_enabled():
        no_second_derivative()
    if slots != (given := _named(args)[1]):
        raise ValueError(f"slots must be {slots} for the tables that require gradients, got {given}")
    return list(internals.multiply_each(list(ready), grads[0]))


#: Returns the sum of the losses over ``divisor``, and then its gradient for each slot (see
#: ``differentiable``). Made together they share their scores, and backward only scales them.
sweep_loss_gradients = define(
    f"sweep_loss_gradients({ARGUMENTS}, {_LABELS}, int[] slots, SymInt divisor, {RELATION_IDS}) -> Tensor[]",
    _allocate_sum,
    _launch_sum,
)
differentiable(sweep_loss_gradients, 3, _scale_gradients, statistics=True)


def sweep_loss_sum(x: Sweep, *labels: Any, divisor: int = 1) -> Tensor:
    """``sweep_loss(...)[0].sum() / divisor``. With gradients on, it expects that backward will follow."""
    distinct, slots = gradient_slots((x.queries, x.candidates, x.weights))
    if not distinct or not torch.is_grad_enabled() or _in_one_chunk(x):
        return sweep_loss(*x.flat(*labels))[0].sum() / divisor
    return sweep_loss_gradients(*x.flat(*labels, slots, divisor))[0]
