"""The C++ back end. Each kernel fills results that its op has allocated, from checked arguments."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..definitions import recording

try:
    import kge_kernels._C as _C
except ImportError as error:
    raise ImportError(
        "kge_kernels' C++ extension is missing or does not load. Build it with `pip install .` "
        "or `make setup` in a clone of the repository."
    ) from error


def _located(value: Any, recorder: recording.Recorder) -> Any:
    """With each tensor as csrc/binding/python.h takes it in a plan."""
    if isinstance(value, Tensor):
        return (*recorder.locate(value), value.dtype, value.shape, value.stride())
    return tuple([_located(x, recorder) for x in value]) if isinstance(value, list | tuple) else value


def _kernel(function: Callable[[list[int] | None, tuple[Any, ...]], Any]) -> Callable[..., Any]:
    def launch(*arguments: Any) -> Any:
        result, recorder = function(None, arguments), recording.current()
        if recorder is not None:
            located = _located(arguments, recorder)
            recorder.add(lambda addresses: function(addresses, located))
        return result

    return launch


check_ids = _kernel(_C.check_ids)
constrain_rows = _kernel(_C.constrain_rows)
conve_layers = _kernel(_C.conve_layers)
conve_layers_backward = _kernel(_C.conve_layers_backward)
fold = _kernel(_C.fold)
fold_backward = _kernel(_C.fold_backward)
paired = _kernel(_C.paired)
paired_backward = _kernel(_C.paired_backward)
propagate = _kernel(_C.propagate)
propagate_backward = _kernel(_C.propagate_backward)
relation_matmul = _kernel(_C.relation_matmul)
relation_outer = _kernel(_C.relation_outer)
sampled_loss = _kernel(_C.sampled_loss)
core_gradients = _kernel(_C.core_gradients)
spectrum = _kernel(_C.spectrum)
sweep = _kernel(_C.sweep)
sweep_backward = _kernel(_C.sweep_backward)
sweep_rank = _kernel(_C.sweep_rank)
sweep_topk = _kernel(_C.sweep_topk)
sweep_loss = _kernel(_C.sweep_loss)
sweep_loss_backward = _kernel(_C.sweep_loss_backward)
sweep_loss_gradients = _kernel(_C.sweep_loss_gradients)
update_rows = _kernel(_C.update_rows)


def use_huge_pages(address: int, size: int) -> None:
    """For memory that nothing has written to yet."""
    _C.use_huge_pages(None, (address, size))


def instruction_set() -> str:
    """The kernels in use: the best that the processor runs, unless ``KGE_KERNELS_ISA`` names others."""
    return _C.instruction_set(None, ())


def instruction_sets() -> list[str]:
    """All that the processor runs, best first."""
    return _C.instruction_set_names(None, ()).split()


def use_instruction_set(name: str) -> None:
    _C.use_instruction_set(None, (name,))


def fma_peak() -> float:
    """Measure the float32 FLOP/s of bare multiply-adds, on torch's threads: the limit for benchmarks."""
    return _C.fma_peak(None, ())


_torch = ctypes.CDLL(torch._C.__file__)
_threads = _torch.torch_parallel_for, _torch.torch_get_num_threads
_C.use_threads(None, [ctypes.cast(function, ctypes.c_void_p).value for function in _threads])
# A bad KGE_KERNELS_ISA fails here, not in the first kernel.
instruction_set()
