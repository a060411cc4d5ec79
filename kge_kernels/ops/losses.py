"""``sweep_loss``: a 1-vs-all loss as a reduction of the sweep.

With labels y of ``on`` for the members of a query's set and ``off`` for all others, the loss of a query is
``logsumexp(s) - <y, s>`` for the link ``softmax``, and ``sum(softplus(s)) - <y, s>`` for ``sigmoid``.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import check_like
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, optional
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
