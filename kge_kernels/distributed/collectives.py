"""Exchanges between processes, and their gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..ops.library import no_second_derivative

#: A process group, or None for the default one.
Group = Any


def stacked(x: Tensor, group: Group) -> Tensor:
    """Every process's ``x``, along a new first dimension."""
    parts = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(parts), x.contiguous(), group)
    return parts


def summed(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Shared(torch.autograd.Function):
    """Tensors that each process uses for its own part of a result, so that their gradients add up.

    One node serves many tensors, so that processes cannot disagree about the order of their exchanges.
    """

    @staticmethod
    def forward(
        ctx: Any, group: Group, rows: Sequence[Tensor | None], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.rows = group, rows
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            no_second_derivative()
        return None, None, *[_total(*pair, ctx.group) for pair in zip(grads, ctx.rows, strict=True)]


def _total(grad: Tensor, rows: Tensor | None, group: Group) -> Tensor:
    if rows is None:
        return summed(grad.to_dense(), group)
    values = summed(grad.to_dense()[rows], group)
    return torch.sparse_coo_tensor(rows.unsqueeze(0), values, grad.shape, check_invariants=False)


def with_value(share: Tensor, value: Tensor) -> Tensor:
    """``value``, with the gradient of ``share``."""
    return _WithValue.apply(share, value.detach())


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, value: Tensor) -> Tensor:
        return value.to(share.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def shared_sum(x: Tensor, group: Group) -> Tensor:
    """The sum of every process's ``x``, which each then uses for its own part of a result."""
    return _Shared.apply(group, [None], with_value(x, summed(x.detach(), group)))[0]


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def sharing(
    module: nn.Module, rows: Mapping[str, Tensor | None], group: Group, function: Callable[[], Any]
) -> Any:
    """Call ``function``. Backward adds up all processes' gradients of the module's named parameters.

    A name with distinct ``rows`` gets a sparse gradient of those.
    """
    weights = {name: x for name in rows if (x := module.get_parameter(name)).requires_grad}
    if not weights or not torch.is_grad_enabled():
        return function()
    shared = _Shared.apply(group, [rows[name] for name in weights], *weights.values())
    replaced = {f"module.{name}": x for name, x in zip(weights, shared, strict=True)}
    return torch.func.functional_call(_Caller(module), replaced, (function,))
