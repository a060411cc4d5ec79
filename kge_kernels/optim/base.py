"""What the optimisers share: checks before any change, state in the compute dtype, and tensors as rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..models.ids import check_ranges
from ..ops.checks import COMPUTE_DTYPES
from ..ops.library import backend
from ..ops.tracing import is_readable
from ..ops.updates import empty_table, update_rows

Group = dict[str, Any]


class RowOptimizer(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, like: Any, options: Group, **own: Any) -> None:
        """Torch's optimiser ``like`` checks the options, and adds the rest of its ``state_dict``'s."""
        super().__init__(params, like([torch.empty(0)], **options).defaults | own)

    def state_shapes(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        """The tensors of state that our kernel reads."""
        return {}

    def takes_kernel(self, parameter: Tensor, grad: Tensor, group: Group) -> bool:
        """Torch's steps would keep the state of 16-bit weights in 16 bits, where sums soon stop growing."""
        return grad.is_sparse or parameter.itemsize < 4

    def update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [
            (p, p.grad, group) for group in self.param_groups for p in group["params"] if p.grad is not None
        ]
        for parameter, grad, group in work:
            self._check(parameter, grad, group)
        # So that no weight has moved if memory runs out.
        for parameter, _, group in work:
            for name, shape in self.state_shapes(parameter, group).items():
                if name not in self.state[parameter]:
                    value = group.get("initial_accumulator_value", 0)
                    value = complex(value, value) if parameter.is_complex() else value
                    self.state[parameter][name] = _empty_state(shape, parameter).fill_(value)
        for parameter, grad, group in work:
            self.update(parameter, grad, group)
        # Torch's fused steps do not tell autograd of their change.
        torch.autograd.graph.increment_version([parameter for parameter, _, _ in work])
        return loss

    def _check(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        name = f"a parameter of shape {tuple(parameter.shape)}"
        if group.get("differentiable"):
            raise ValueError("differentiable must be False, got True: use torch's optimiser for that")
        for key in {"weight_decay", "amsgrad"} - self.defaults.keys():
            if group.get(key):
                raise ValueError(f"{type(self).__name__} has no {key}, got {group[key]} for {name}")
        if parameter.layout != torch.strided or grad.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(
                f"{name} must be dense, with a dense or COO gradient, "
                f"got {parameter.layout} and {grad.layout}"
            )
        if (grad.shape, grad.dtype, grad.device) != (parameter.shape, parameter.dtype, parameter.device):
            raise ValueError(
                f"{name} is {parameter.dtype} on {parameter.device}, "
                f"but its gradient is {grad.dtype} of shape {tuple(grad.shape)} on {grad.device}"
            )
        if grad.is_sparse and group.get("weight_decay"):
            raise ValueError(
                f"weight_decay must be 0 for sparse gradients, got {group['weight_decay']} for {name}: "
                "use the model's penalty"
            )
        if grad.is_sparse and group.get("rowwise") and grad.sparse_dim() != 1:
            raise ValueError(
                f"rowwise takes whole rows, got {grad.sparse_dim()} sparse dimensions for {name}"
            )
        if self.takes_kernel(parameter, grad, group):
            backend(parameter)
            if parameter.dtype not in COMPUTE_DTYPES:
                raise TypeError(f"{name} must be real for a sparse or row-wise step, got {parameter.dtype}")
        # Torch makes sparse tensors without looking at their indices.
        if grad.is_sparse and is_readable(parameter):
            for ids, size in zip(grad._indices(), grad.shape, strict=False):
                check_ranges(f"the gradient of {name}", ids, "i", [size])
        for key, shape in self.state_shapes(parameter, group).items():
            state, wanted = self.state.get(parameter, {}).get(key), _state_dtype(parameter)
            if state is not None and (state.shape, state.dtype, state.device) != (shape, wanted, grad.device):
                raise ValueError(
                    f"the state {key!r} of {name} must be {wanted} of shape {shape} on {grad.device}, "
                    f"got {state.dtype} of shape {tuple(state.shape)} on {state.device}"
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loaded: list[dict[str, Any]] = []
        # The last hook sees what the user's hooks have made of it.
        with self.register_load_state_dict_pre_hook(lambda _, final: loaded.append(final)):
            super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, loaded[0]["param_groups"], strict=True):
            if "rowwise" in self.defaults:
                group.setdefault("rowwise", False)
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                # Torch has rounded these to the parameter's dtype, or shares them with the given ones.
                for name, value in loaded[0]["state"].get(key, {}).items():
                    if name in self.state_shapes(parameter, group):
                        self.state[parameter][name] = _empty_state(value.shape, parameter).copy_(value)
                    elif name == "step" and isinstance(value, Tensor):
                        self.state[parameter][name] = value.to("cpu", copy=True)


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return COMPUTE_DTYPES.get(parameter.dtype, parameter.dtype)


def _empty_state(shape: Sequence[int], parameter: Tensor) -> Tensor:
    return empty_table(*shape, dtype=_state_dtype(parameter), device=parameter.device)


def way(group: Group, *tensors: Tensor) -> dict[str, Any]:
    """How torch is to take a dense step: fused, unless the user or the tensors say otherwise."""
    # On the CPU, torch's fused SGD leaves most 16-bit weights as they are.
    fits = all(
        [x.dtype in (torch.float32, torch.float64) and not x.is_sparse and x.is_contiguous() for x in tensors]
    )
    fused = fits and group.get("fused") is not False and not group.get("foreach")
    return {"fused": fused, "foreach": bool(group.get("foreach"))}


def kernel_step(parameter: Tensor, grad: Tensor, state: Sequence[Tensor], rule: str, *settings: Any) -> None:
    """``update_rows`` for a tensor of any shape, whose rows are what a sparse gradient's indices name."""
    ids, values, leading = None, grad, 1
    if grad.is_sparse:
        indices, values, leading = grad._indices(), grad._values(), grad.sparse_dim()
        ids = indices[0] if leading else indices.new_zeros(len(values))
        for more, size in zip(indices[1:], grad.shape[1:], strict=False):
            ids = ids * size + more
    if not values.numel():
        return
    count, tensors = math.prod(parameter.shape[:leading]), [parameter.detach(), *state]
    table, *states = rows = [x.reshape(count, -1) for x in tensors]
    update_rows(table, states, ids, values.reshape(-1, table.shape[1]), rule, *settings)
    for x, changed in zip(tensors, rows, strict=True):
        if x.data_ptr() != changed.data_ptr():
            x.copy_(changed.view(x.shape))
