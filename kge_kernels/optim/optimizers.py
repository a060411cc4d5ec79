"""Sparse gradients take our kernel, and dense ones torch's fused step. Step counts stay on the host."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from .base import Group, RowOptimizer, kernel_step, way


def _count(steps: float, parameter: Tensor, how: dict[str, Any]) -> list[Tensor]:
    """A count for torch's step to raise by one. A fused step reads it on the device."""
    return [torch.full((), steps, dtype=torch.float32, device=parameter.device if how["fused"] else "cpu")]


class Adagrad(RowOptimizer):
    """``torch.optim.Adagrad``.

    With ``rowwise``, each row has one number of state, which sums the mean of its gradient's squares.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        rowwise: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        options |= {"initial_accumulator_value": initial_accumulator_value, "foreach": foreach}
        super().__init__(params, torch.optim.Adagrad, options, rowwise=rowwise)

    def state_shapes(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        return {"sum": tuple(parameter.shape[:1] if group["rowwise"] else parameter.shape)}

    def takes_kernel(self, parameter: Tensor, grad: Tensor, group: Group) -> bool:
        return group["rowwise"] or super().takes_kernel(parameter, grad, group)

    def update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state = self.state[parameter]
        steps, sums = float(state.get("step", 0)), state["sum"]
        rate = float(group["lr"]) / (1 + steps * group["lr_decay"])
        eps, weight_decay, maximize = group["eps"], group["weight_decay"], group["maximize"]
        if self.takes_kernel(parameter, grad, group):
            rule = "rowwise_adagrad" if group["rowwise"] else "adagrad"
            kernel_step(parameter, grad, [sums], rule, rate, eps, 0, 0, weight_decay, maximize)
        else:
            how = way(group, parameter, grad, sums)
            tensors = [parameter], [grad], [sums], _count(steps, parameter, how)
            how |= {"lr": rate, "lr_decay": 0, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
            adagrad(*tensors, has_complex=parameter.is_complex(), **how)
        state["step"] = torch.tensor(steps + 1, device="cpu")


class SparseAdam(RowOptimizer):
    """``torch.optim.SparseAdam`` for sparse gradients, and ``torch.optim.Adam`` for dense ones."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, torch.optim.SparseAdam, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}
        )

    def state_shapes(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq"], tuple(parameter.shape))

    def update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state = self.state[parameter]
        steps, first, second = int(state.get("step", 0)) + 1, state["exp_avg"], state["exp_avg_sq"]
        rate, eps, (beta1, beta2) = float(group["lr"]), group["eps"], map(float, group["betas"])
        if self.takes_kernel(parameter, grad, group):
            root = math.sqrt(1 - beta2**steps)
            # Adam adds eps after it has corrected the root for its bias, and SparseAdam before.
            rate, eps = rate * root / (1 - beta1**steps), eps if grad.is_sparse else eps * root
            kernel_step(
                parameter, grad, [first, second], "adam", rate, eps, beta1, beta2, 0, group["maximize"]
            )
        else:
            how = way(group, parameter, grad, first, second)
            count = _count(steps - 1, parameter, how)
            how |= {"lr": rate, "eps": eps, "beta1": beta1, "beta2": beta2, "maximize": group["maximize"]}
            how |= {"amsgrad": False, "weight_decay": 0, "has_complex": parameter.is_complex()}
            adam([parameter], [grad], [first], [second], [], count, **how)
        state["step"] = steps


class SGD(RowOptimizer):
    """``torch.optim.SGD``. Momentum moves rows that a gradient does not name, and so takes torch's step."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, torch.optim.SGD, options | {"nesterov": nesterov})

    def takes_kernel(self, parameter: Tensor, grad: Tensor, group: Group) -> bool:
        return grad.is_sparse and not group["momentum"]

    def update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        rate = float(group["lr"])
        if self.takes_kernel(parameter, grad, group):
            return kernel_step(parameter, grad, [], "sgd", rate, 0, 0, 0, 0, group["maximize"])
        buffers = [self.state[parameter].get("momentum_buffer") if group["momentum"] else None]
        if buffers[0] is not None and not grad.is_sparse:
            buffers[0] = buffers[0].to_dense()
        how = way(group, parameter, grad, *[x for x in buffers if x is not None])
        how |= {key: group[key] for key in ("momentum", "dampening", "nesterov", "maximize")}
        how |= {"lr": rate, "weight_decay": float(group["weight_decay"])}
        sgd([parameter], [grad], buffers, has_sparse_grad=grad.is_sparse, **how)
        if group["momentum"]:
            self.state[parameter]["momentum_buffer"] = buffers[0]
