"""The private parts of torch that this package relies on."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules import module as modules
from torch.utils import _python_dispatch, _pytree

Module = TypeVar("Module", bound=nn.Module)
AnyBatchNorm, AnyDropout = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
leaves, map_tensors = _pytree.tree_leaves, partial(_pytree.tree_map_only, Tensor)
without_modes = _python_dispatch._disable_current_modes


def has_global_hooks() -> bool:
    forward = modules._global_forward_pre_hooks or modules._global_forward_hooks
    return bool(forward or modules._global_backward_pre_hooks or modules._global_backward_hooks)


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call would run more than its class's ``forward``."""
    forward = layer._forward_pre_hooks or layer._forward_hooks or "forward" in layer.__dict__
    return bool(forward or layer._backward_pre_hooks or layer._backward_hooks or has_global_hooks())


def with_weights(module: Module, replace: Callable[[Tensor], Tensor]) -> Module:
    """A shallow copy, since swapping the tensors of a shared module would not be safe across threads."""
    clone = copy.copy(module)
    for kind in ("_parameters", "_buffers"):
        clone.__dict__[kind] = {
            key: replace(x) if x is not None and x.is_floating_point() else x
            for key, x in getattr(module, kind).items()
        }
    clone._modules = {key: child and with_weights(child, replace) for key, child in module._modules.items()}
    return clone


def has_tangents(tensors: Any) -> bool:
    if forward_ad._current_level < 0:
        return False
    return any([x is not None and forward_ad.unpack_dual(x).tangent is not None for x in leaves(tensors)])


def version(x: Tensor) -> int:
    """It grows with each change in place."""
    return x._version


def defaults_of(op: Any) -> tuple[Any, ...]:
    """The dispatcher drops trailing arguments that equal these."""
    return tuple([x.default_value for x in op._schema.arguments])


#: For each set of dispatch keys, whether no mode or subclass comes before the kernel. A second trip through
#: the dispatcher would then only cost time.
_PLAIN_KEYS: dict[int, bool] = {}


def below_autograd(
    op: Any, kernel: Callable[..., Any], keyset: _C.DispatchKeySet, args: Sequence[Any]
) -> Any:
    is_plain = _PLAIN_KEYS.get(bits := keyset.raw_repr())
    if is_plain is None:
        highest = (keyset & _C._after_autograd_keyset).highestPriorityTypeId()
        is_plain = _PLAIN_KEYS[bits] = highest in (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)
    with _C._AutoDispatchBelowAutograd():
        return kernel(*args) if is_plain else op.redispatch(keyset & _C._after_autograd_keyset, *args)


def is_intercepted() -> bool:
    """Whether anything sees or changes the ops that run now: a mode, transform, tracer, autocast or hook."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or _C._autograd._top_saved_tensors_default_hooks(True)
        or forward_ad._current_level >= 0
        or has_global_hooks()
    )


def gpu_settings(x: Tensor) -> tuple[Any, ...]:
    """All that a Triton launch depends on, besides its arguments."""
    settings = _C._get_deterministic_algorithms(), _C._get_fp32_precision_getter("cuda", "matmul")
    if not x.is_cuda:
        return settings
    # A plan's constants belong to its stream, and a CUDA graph could outlive them.
    stream = _C._cuda_getCurrentRawStream(x.get_device())
    return *settings, _C._cuda_getDevice(), stream, torch.cuda.is_current_stream_capturing()


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the types, dtypes, devices, shapes, strides and flags of these."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


@contextmanager
def dispatching(mode: Any) -> Iterator[None]:
    """Send this thread's ops to ``mode.__torch_dispatch__``.

    A ``TorchDispatchMode`` would also import the compiler, and set flags that all threads share.
    """
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that an op changes in place."""
    arguments = enumerate(op._schema.arguments)
    return [(i, x.name) for i, x in arguments if x.alias_info is not None and x.alias_info.is_write]


def composite(op: Any) -> Callable[..., Any] | None:
    """The code of an op that is made of other ops, or is one of ours, which is the same for every device."""
    if op.namespace == "kge_kernels":
        return partial(op._op_dk, _C.DispatchKey.CPU)
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA")):
        return partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)
    return None


def gradients(result: Tensor, grad: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad`` that keeps the graph. That function's checks would import SymPy."""
    return _engine_run_backward((result,), (grad,), True, False, tuple(inputs), True, accumulate_grad=False)


def quick_call(op: Any) -> Callable[..., Any]:
    return op._op


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply``, for when no transform of ``torch.func`` is active."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


#: Each tensor of a list times a tensor without dimensions, in one launch.
multiply_each = torch._foreach_mul
set_grad_enabled = _C._set_grad_enabled
#: In backward, whether it may run again.
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
