"""The C++ back end. Each kernel fills results that its op has allocated, from checked arguments."""

import torch

try:
    import kge_kernels._C  # noqa: F401
except ImportError as error:
    raise ImportError(
        "kge_kernels' C++ extension is missing or does not load. Build it with `pip install .` "
        "or `make setup` in a clone of the repository."
    ) from error

_kernels = torch.ops._kge_kernels_cpu

conve_layers = _kernels.conve_layers.default
conve_layers_backward = _kernels.conve_layers_backward.default
core_gradients = _kernels.core_gradients.default
distinct = _kernels.distinct.default
fold = _kernels.fold.default
fold_backward = _kernels.fold_backward.default
paired = _kernels.paired.default
paired_backward = _kernels.paired_backward.default
propagate = _kernels.propagate.default
propagate_backward = _kernels.propagate_backward.default
relation_matmul = _kernels.relation_matmul.default
relation_outer = _kernels.relation_outer.default
spectrum = _kernels.spectrum.default
sweep = _kernels.sweep.default
sweep_backward = _kernels.sweep_backward.default
sweep_rank = _kernels.sweep_rank.default
sweep_topk = _kernels.sweep_topk.default
sweep_loss = _kernels.sweep_loss.default
sweep_loss_backward = _kernels.sweep_loss_backward.default
sweep_loss_gradients = _kernels.sweep_loss_gradients.default


def instruction_set() -> str:
    """The kernels in use: the best that the processor runs, unless ``KGE_KERNELS_ISA`` names others."""
    return _kernels.instruction_set()


def instruction_sets() -> list[str]:
    """All that the processor runs, best first."""
    return _kernels.instruction_set_names().split()


def use_instruction_set(name: str) -> None:
    _kernels.use_instruction_set(name)


def fma_peak() -> float:
    """Measure the float32 FLOP/s of bare multiply-adds, on torch's threads: the limit for benchmarks."""
    return _kernels.fma_peak()


# A bad KGE_KERNELS_ISA fails here, not in the first kernel.
instruction_set()
