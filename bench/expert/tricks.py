"""The expert's optional techniques, and how it uses ``torch.compile``."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

TRICKS = {
    "compile": "torch.compile for everything that is not a matrix product",
    "onednn": "oneDNN in place of torch.mm, whose MKL runs at half speed on AMD processors",
    "sharing": "test triples that ask the same query share one row of scores",
}

INDUCTOR_OPTIONS: dict[str, Any] = {
    "assert_indirect_indexing": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Recompute a broadcast term rather than store it.
    "realize_reads_threshold": 64,
    "realize_acc_reads_threshold": 64,
    "realize_opcount_threshold": 256,
    # Else a small first call would leave a single-threaded kernel for every later size.
    "cpp.min_chunk_size": 1,
}

Function = TypeVar("Function", bound=Callable[..., Any])

enabled: set[str] = set()


@contextlib.contextmanager
def using(tricks: Iterable[str]) -> Iterator[None]:
    enabled.update(tricks)
    try:
        yield
    finally:
        enabled.clear()


def fused(function: Function) -> Function:
    """Compile ``function`` when that trick is on. Shapes are static, except those marked `varying`."""

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # A few functions serve every model, so they need far more than the default eight graphs.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
        return torch.compile(function, dynamic=False, fullgraph=True, options=INDUCTOR_OPTIONS)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (compiled() if "compile" in enabled else function)(*args)

    return cast(Function, call)


def varying(tensor: Tensor, dims: int = 1) -> Tensor:
    """Let one compiled graph serve every size of the leading dimensions of ``tensor``."""
    if "compile" in enabled:
        tensor = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        for dim in range(dims):
            if tensor.shape[dim] > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def strided(tensor: Tensor) -> Tensor:
    """A copy with gaps. Inductor would vectorise a sum along contiguous weights, and so across table rows."""
    if "compile" not in enabled or not tensor.is_cpu or tensor.shape[1] == 1:
        return tensor.contiguous()
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


def chunk_elements(like: Tensor) -> int:
    """Elements in a temporary: it should stay in a CPU's last cache, or keep a whole GPU busy."""
    return 2**22 if like.is_cpu else 2**28
