"""``sweep_loss``: a 1-vs-all loss as a reduction of the sweep.

With labels y of ``on`` for the members of a query's set and ``off`` for all others, the loss of a query is
``logsumexp(s) - <y, s>`` for the link ``softmax``, and ``sum(softplus(s)) - <y, s>`` for ``sigmoid``.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from . import chunks
from .checks import check_like
from .library import differentiable, gradient_slots, no_second_derivative
from .projections import has_kernel
from .sweep import check_sets, checked, define_sweep, kernels, scores_like, sweep, sweep_gradients
from .tracing import has_values

_LABELS = "Tensor spans, Tensor members, str link, float on, float off"


def _check(x: Sweep, spans: Tensor, members: Tensor, link: str, *_: Any) -> tuple[int, torch.dtype]:
    check_sets(spans, members, x.queries)
    if link not in ("softmax", "sigmoid"):
        raise ValueError(f"link must be 'softmax' or 'sigmoid', got {link!r}")
    return x.queries.shape[0], scores_like(x)[1]


def _in_one_chunk(x: Sweep) -> bool:
    """Whether a form without a kernel may keep its scores, which spares backward a pass of projections."""
    if has_kernel(x.form, x.queries) or not has_values(x.queries):
        return False
    return math.prod(scores_like(checked(x))[0]) <= chunks.elements(x.queries)


def _allocate(x: Sweep, *labels: Any) -> tuple[Tensor, Tensor]:
    queries, dtype = _check(x, *labels)
    return x.queries.new_empty(queries, dtype=dtype), x.queries.new_empty((queries, 2), dtype=dtype)


def _allocate_backward(grad: Tensor, normalizers: Tensor, x: Sweep, *own: Any) -> list[Tensor]:
    *labels, slots = own
    queries, dtype = _check(x, *labels)
    check_like("grad", grad, (queries,), dtype, x.queries.device)
    check_like("normalizers", normalizers, (queries, 2), dtype, x.queries.device)
    return sweep_gradients(x, slots)


def _launch_backward(grads: list[Tensor], grad: Tensor, normalizers: Tensor, x: Sweep, *own: Any) -> None:
    *labels, slots = own
    kernels(x.form, grad).sweep_loss_backward(
        grads, slots, grad.contiguous(), normalizers.contiguous(), x, *labels
    )


#: Returns the ``(B,)`` losses and, for the backward pass, ``(B, 2)`` normalizers: each query's largest score
#: m and ``sum(exp(s - m))``, or zeros for ``sigmoid``.
sweep_loss = define_sweep(
    "sweep_loss",
    _LABELS,
    "(Tensor, Tensor)",
    _allocate,
    lambda results, x, *labels: kernels(x.form, x.queries).sweep_loss(*results, x, *labels),
    scores=lambda x: sweep(*x.flat()) if _in_one_chunk(x) else None,
)
sweep_loss_backward = define_sweep(
    "sweep_loss_backward",
    f"{_LABELS}, int[] slots",
    "Tensor[]",
    _allocate_backward,
    _launch_backward,
    leading=["grad", "normalizers"],
)
differentiable(
    sweep_loss,
    3,
    lambda args, saved, grads, slots: sweep_loss_backward(grads[0], *saved, *args[:-1], slots, args[-1]),
    statistics=True,
)
differentiable(sweep_loss_backward, 5, no_second_derivative)


def _allocate_sum(x: Sweep, *own: Any) -> list[Tensor]:
    *labels, slots, divisor = own
    _, dtype = _check(x, *labels)
    if divisor < 1:
        raise ValueError(f"divisor must be positive, got {divisor}")
    return [x.queries.new_empty((), dtype=dtype), *sweep_gradients(x, slots)]


def _launch_sum(results: list[Tensor], x: Sweep, *own: Any) -> None:
    (total, *grads), (*labels, slots, divisor) = results, own
    kernels(x.form, total).sweep_loss_gradients(total, grads, slots, x, *labels, divisor)


def _is_one(x: Tensor) -> bool:
    """False where it cannot be read at once: on a GPU, traced or batched."""
    plain = type(x) is Tensor and torch._C._has_storage(x) and not torch._C._len_torch_dispatch_stack()
    return plain and x.is_cpu and x.item() == 1


def _scale_gradients(
    args: tuple[Any, ...], ready: tuple[Tensor, ...], grads: tuple[Tensor, ...], slots: list[int]
) -> list[Tensor]:
    if torch.is_grad_enabled():
        no_second_derivative()
    if slots != args[-3]:
        raise ValueError(f"slots must be {slots} for the tables that require gradients, got {args[-3]}")
    # After a plain backward(), autograd takes the saved gradients over, and no table is copied.
    if _is_one(grads[0]) and not torch._C._autograd._get_current_graph_task_keep_graph():
        return list(ready)
    return [grads[0] * grad for grad in ready]


#: Returns the sum of the losses over ``divisor``, and then its gradient for each slot (see
#: ``differentiable``). Made together they share their scores, and backward only scales them.
sweep_loss_gradients = define_sweep(
    "sweep_loss_gradients", f"{_LABELS}, int[] slots, SymInt divisor", "Tensor[]", _allocate_sum, _launch_sum
)
differentiable(sweep_loss_gradients, 3, _scale_gradients, statistics=True)


def sweep_loss_sum(x: Sweep, *labels: Any, divisor: int = 1) -> Tensor:
    """``sweep_loss(...)[0].sum() / divisor``. With gradients on, it expects that backward will follow."""
    distinct, slots = gradient_slots((x.queries, x.candidates, x.weights))
    if not distinct or not torch.is_grad_enabled() or _in_one_chunk(x):
        return sweep_loss(*x.flat(*labels))[0].sum() / divisor
    return sweep_loss_gradients(*x.flat(*labels, slots, divisor))[0]
