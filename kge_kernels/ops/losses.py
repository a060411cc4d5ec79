"""``sweep_loss``: a 1-vs-all loss as a reduction of the sweep.

With labels y of ``on`` for the members of a query's set and ``off`` for all others, the loss of a query is
``logsumexp(s) - <y, s>`` for the link ``softmax``, and ``sum(softplus(s)) - <y, s>`` for ``sigmoid``.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import check_like
from .library import (
    allocate_gradients,
    backend,
    define,
    differentiable,
    gradient_slots,
    no_second_derivative,
    optional,
)
from .sweep import ARGUMENTS, COMMON, check_sets, check_sweep, kernel_arguments


def _check(*args: Any) -> tuple[int, torch.dtype]:
    queries, _, dtype = check_sweep(*args[:COMMON])
    spans, members, link = args[COMMON : COMMON + 3]
    check_sets(spans, members, args[0])
    if link not in ("softmax", "sigmoid"):
        raise ValueError(f"link must be 'softmax' or 'sigmoid', got {link!r}")
    return queries, dtype


def _allocate(*args: Any) -> tuple[Tensor, Tensor]:
    queries, dtype = _check(*args)
    return args[0].new_empty(queries, dtype=dtype), args[0].new_empty((queries, 2), dtype=dtype)


def _launch(results: tuple[Tensor, Tensor], *args: Any) -> None:
    backend(args[0]).sweep_loss(*results, *kernel_arguments(*args))


def _allocate_backward(grad: Tensor, normalizers: Tensor, *args: Any) -> list[Tensor]:
    queries, dtype = _check(*args[:-1])
    check_like("grad", grad, (queries,), dtype, args[0].device)
    check_like("normalizers", normalizers, (queries, 2), dtype, args[0].device)
    return allocate_gradients([args[0], *args[1], *optional(args[2])], args[-1], dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, normalizers: Tensor, *args: Any) -> None:
    backend(grad).sweep_loss_backward(
        grads, args[-1], grad.contiguous(), normalizers.contiguous(), *kernel_arguments(*args[:-1])
    )


_ARGUMENTS = f"{ARGUMENTS}, Tensor spans, Tensor members, str link, float on, float off"
#: Returns the ``(B,)`` losses and, for the backward pass, ``(B, 2)`` normalizers: each query's largest score
#: m and ``sum(exp(s - m))``, or zeros for ``sigmoid``.
sweep_loss = define(f"sweep_loss({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate, _launch)
sweep_loss_backward = define(
    f"sweep_loss_backward(Tensor grad, Tensor normalizers, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(
    sweep_loss,
    3,
    lambda args, statistics, grads, slots: sweep_loss_backward(grads[0], *statistics, *args, slots),
    statistics=True,
)
differentiable(sweep_loss_backward, 5, no_second_derivative)


def _allocate_sum(*args: Any) -> list[Tensor]:
    *arguments, slots, divisor = args
    _, dtype = _check(*arguments)
    if divisor < 1:
        raise ValueError(f"divisor must be positive, got {divisor}")
    grads = allocate_gradients([args[0], *args[1], *optional(args[2])], slots, dtype)
    return [args[0].new_empty((), dtype=dtype), *grads]


def _launch_sum(results: list[Tensor], *args: Any) -> None:
    (total, *grads), (*arguments, slots, divisor) = results, args
    # The kernel takes the losses' gradients, and leaves the losses in their place.
    losses = total.new_full((args[0].shape[0],), 1 / divisor)
    backend(total).sweep_loss_gradients(grads, slots, losses, *kernel_arguments(*arguments))
    torch.div(losses.sum(), divisor, out=total)


def _is_one(x: Tensor) -> bool:
    """False where it cannot be read at once: on a GPU, traced or batched."""
    plain = type(x) is Tensor and torch._C._has_storage(x) and not torch._C._len_torch_dispatch_stack()
    return plain and x.is_cpu and x.item() == 1


def _scale_gradients(
    args: tuple[Any, ...], ready: tuple[Tensor, ...], grads: tuple[Tensor, ...], slots: list[int]
) -> list[Tensor]:
    if torch.is_grad_enabled():
        no_second_derivative()
    if slots != args[-2]:
        raise ValueError(f"slots must be {slots} for the tables that require gradients, got {args[-2]}")
    # After a plain backward(), autograd takes the saved gradients over, and no table is copied.
    if _is_one(grads[0]) and not torch._C._autograd._get_current_graph_task_keep_graph():
        return list(ready)
    return [grads[0] * grad for grad in ready]


#: Returns the sum of the losses over ``divisor``, and then its gradient for each slot (see
#: ``differentiable``). Made together they share their scores, and backward only scales them.
sweep_loss_gradients = define(
    f"sweep_loss_gradients({_ARGUMENTS}, int[] slots, SymInt divisor) -> Tensor[]", _allocate_sum, _launch_sum
)
differentiable(sweep_loss_gradients, 3, _scale_gradients, statistics=True)


def sweep_loss_sum(
    queries: Tensor, candidates: list[Tensor], weights: Tensor | None, *rest: Any, divisor: int = 1
) -> Tensor:
    """``sweep_loss(...)[0].sum() / divisor``. With gradients on, it expects that backward will follow."""
    distinct, slots = gradient_slots((queries, candidates, weights))
    if not distinct or not torch.is_grad_enabled():
        return sweep_loss(queries, candidates, weights, *rest)[0].sum() / divisor
    return sweep_loss_gradients(queries, candidates, weights, *rest, slots, divisor)[0]
