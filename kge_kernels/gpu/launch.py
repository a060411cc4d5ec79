"""The launch tables, and how work is split to fill a card."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..definitions import recording
from . import internals


class Tile(NamedTuple):
    """What a program holds at once: ``rows`` of its own against ``others``, over ``columns`` of both."""

    rows: int
    others: int
    columns: int
    warps: int = 4
    stages: int = 1
    unroll: int = 1
    #: The most that a thread may take. Left to itself, ptxas spills a few to fit one more block.
    registers: int = 255
    #: For how many programs on each multiprocessor a loop is cut up.
    programs: int = 4


#: The most candidates in a tile of the sweep: a query's set members among them are the bits of one word.
SWEEP_CANDIDATES = 64
#: A sweep's tile of at most so many columns is *thin*: each thread holds whole pairs.
THIN = 4

_LIGHT = (
    Tile(256, 8, 4, unroll=2, registers=128, programs=16),
    Tile(128, 16, 4, programs=16),
    Tile(16, 64, 8, 8, programs=16),
    Tile(2, 64, 32, programs=16),
)
_ROOMY_LIGHT = (Tile(256, 8, 4, programs=16), *_LIGHT[1:])
_HEAVY = (Tile(128, 8, 4, programs=16), Tile(8, 32, 8, 8, programs=16), Tile(2, 64, 16, 8, programs=16))
#: For each kind of work, its tiles from large to small; docs/gpu.md says which were timed. ``halves`` and
#: ``product`` work runs on tensor cores. Work is ``light``, ``medium``, ``heavy`` or ``crowded`` by the
#: registers that it takes.
TILES = {
    "sweep halves rank": (Tile(128, 64, 32, 4, 3, programs=16),),
    "sweep halves scores": (Tile(64, 64, 32, 4, 2, programs=16),),
    "sweep halves": (Tile(64, 64, 32, 4, 3, programs=16),),
    "sweep distance halves": (Tile(128, 64, 32, 8, 3, programs=16),),
    "sweep heavy halves": (Tile(64, 32, 32, 4, 3, programs=16),),
    "sweep crowded halves": (Tile(32, 32, 32, 8, 2, programs=16),),
    "sweep product": (Tile(64, 64, 32, 4, 3), Tile(16, 64, 32, 4, 3, programs=16)),
    "sweep medium product": (Tile(64, 32, 32, 4, 3, programs=8), Tile(16, 64, 32, 4, 3, programs=16)),
    "sweep heavy product": (Tile(64, 32, 32, 4, 3, programs=8), Tile(16, 32, 32, 4, 3, programs=16)),
    "sweep crowded product": (Tile(64, 32, 32, 8, 3, programs=8), Tile(16, 32, 32, 4, 3, programs=16)),
    "sweep ragged product": (Tile(16, 32, 16, 4, 3, programs=16),),
    "sweep light rank": (Tile(512, 16, 4, programs=16), *_LIGHT),
    "sweep light": _LIGHT,
    "sweep light gradient": _ROOMY_LIGHT,
    "sweep medium": (Tile(256, 16, 4, programs=16), *_LIGHT[1:]),
    "sweep heavy": _HEAVY,
    "sweep crowded": (Tile(64, 8, 4, programs=16), *_HEAVY[1:]),
    "sweep given": (Tile(16, 64, 8, programs=16), Tile(2, 64, 8, programs=16)),
    "contraction product": (Tile(32, 32, 128, 4, 3, programs=8),),
    "contraction light": (Tile(64, 4, 32, programs=16),),
    "contraction heavy": (Tile(16, 8, 32, 8),),
    "contraction sparse": (Tile(16, 2, 256, 8),),
    "contraction heavy sparse": (Tile(8, 2, 64, 8),),
    # Their rows are the widths of projections that they serve.
    "projecting": (Tile(512, 16, 16, 8, 2), Tile(256, 32, 16, 4, 2), Tile(128, 64, 32, 4, 2)),
    "projecting gradient": (Tile(512, 16, 16, 8), Tile(256, 32, 16, 8, 2), Tile(128, 32, 32, 4, 2)),
    "triples": (Tile(4, 1, 64, 1),),
    "candidates": (Tile(1, 8, 64, 1),),
    "crowded candidates": (Tile(1, 8, 32, 1),),
    "filter weights": (Tile(4, 16, 32, 8),),
    "relation matmul": (Tile(128, 128, 16, 8, 3), Tile(32, 128, 32, 4, 3), Tile(16, 64, 32, 4, 2)),
    "ragged relation matmul": (Tile(64, 32, 16, 4, 3), Tile(16, 64, 32, 4, 2)),
    "relation outer": (Tile(64, 32, 64),),
    "bundles": (Tile(16, 1, 64),),
    "halves": (Tile(16, 1, 128),),
    "loss": (Tile(32, 64, 1, 8),),
    "sampled loss": (Tile(2, 1, 128),),
    "updates": (Tile(4, 1, 128),),
    "merge": (Tile(256, 1, 1, 8),),
    "groups": (Tile(2048, 1, 1, 8),),
    "checks": (Tile(128, 1, 1, 1, programs=32),),
}
_PRODUCTS = ("sweep product", "sweep medium product")
_HEAVY_PRODUCTS = ("sweep heavy product", "sweep crowded product")
#: For all cards but Hopper. Most take both operands of a product from registers. These fit, but are untimed.
AMPERE_TILES = TILES | {
    "sweep halves rank": (Tile(128, 32, 32, 8, 3, programs=16),),
    **dict.fromkeys(["sweep halves scores", "sweep halves"], (Tile(128, 32, 32, 8, 2, programs=16),)),
    "sweep distance halves": (Tile(32, 32, 32, 4, 2, programs=16),),
    "sweep heavy halves": (Tile(32, 32, 32, 4, 2, programs=16),),
    **dict.fromkeys(_PRODUCTS, (Tile(128, 32, 16, 8, 3), Tile(16, 64, 32, 8, 2, programs=16))),
    **dict.fromkeys(_HEAVY_PRODUCTS, (Tile(64, 32, 16, 8, 3), Tile(16, 64, 32, 8, 2, programs=16))),
    "sweep light rank": _LIGHT,
    "sweep medium": _ROOMY_LIGHT,
    "contraction product": (Tile(64, 16, 64, 4, 3),),
    "projecting": TILES["projecting gradient"],
    "triples": (Tile(16, 1, 64, 8),),
    **dict.fromkeys(["candidates", "crowded candidates"], (Tile(1, 16, 32, 2),)),
    "relation matmul": (Tile(64, 64, 16, 4, 3), Tile(16, 64, 32, 4, 2)),
}
#: Without tensor cores, a product's operands take more registers.
TURING_TILES = AMPERE_TILES | {
    "projecting gradient": (Tile(512, 16, 16, 8), Tile(256, 16, 16, 8), Tile(128, 32, 16, 8, 2))
}
#: A float64 takes two registers.
FLOAT64_TILES = TILES | {
    **dict.fromkeys([*_PRODUCTS, *_HEAVY_PRODUCTS, "sweep ragged product"], (Tile(16, 64, 16, 8),)),
    **{
        f"sweep {kind}": (Tile(8, 16, 8, 8),)
        for kind in ("light rank", "light", "light gradient", "medium", "given")
    },
    **dict.fromkeys(["sweep heavy", "sweep crowded"], (Tile(4, 8, 16, 8),)),
    "contraction product": (Tile(16, 16, 64, 4, 2),),
    "contraction light": (Tile(16, 8, 32, 8),),
    "contraction sparse": (Tile(16, 8, 32, 8),),
    "contraction heavy": (Tile(8, 4, 32, 8),),
    **dict.fromkeys(["projecting", "projecting gradient"], (Tile(128, 16, 16, 8),)),
    "triples": (Tile(8, 1, 32, 8),),
    **dict.fromkeys(["candidates", "crowded candidates"], (Tile(1, 8, 32, 8),)),
    **dict.fromkeys(["relation matmul", "ragged relation matmul"], (Tile(16, 32, 16),)),
    "relation outer": (Tile(32, 16, 32),),
}

#: The most elements that a temporary array may hold where its full size would grow with B times N.
CHUNK_ELEMENTS = 1 << 24
#: Programs count within their span in 32 bits.
_LONGEST_SPAN = 1 << 30
_STAY = contextlib.nullcontext()


class Card(NamedTuple):
    #: 90 for sm_90.
    capability: int
    multiprocessors: int


@functools.cache
def card(device: torch.device) -> Card:
    """The interpreter stands for one multiprocessor of Hopper."""
    if device.type != "cuda":
        return Card(90, 1)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


@functools.cache
def why_unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on this CUDA device, or None if they can."""
    if torch.version.hip is not None:
        return "kge_kernels' GPU kernels need an NVIDIA card, but this torch is built for ROCm"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"kge_kernels' GPU kernels need Triton 3.6 or newer, got {triton.__version__}"
    if (capability := card(device).capability) < 75:
        name = torch.cuda.get_device_name(device)
        return (
            "kge_kernels' GPU kernels need compute capability 7.5 or newer, "
            f"but {device} ({name}) has {capability / 10}"
        )
    return None


def table_for(capability: int) -> dict[str, tuple[Tile, ...]]:
    return TILES if capability == 90 else AMPERE_TILES if capability >= 80 else TURING_TILES


def choose_tile(kind: str, like: Tensor, rows: int = 0) -> Tile:
    """The largest tile for this dtype and card that ``rows`` fill by more than half, or else the last."""
    tiles = (FLOAT64_TILES if like.dtype == torch.float64 else table_for(card(like.device).capability))[kind]
    return next((tile for tile in tiles if 2 * rows > tile.rows), tiles[-1])


def load_as_vectors(*tables: Tensor) -> bool:
    """Other rows are *ragged*, and take a pointer for each element."""
    return all([table.stride(0) % 4 == table.shape[1] % 4 == 0 for table in tables])


def has_tensor_cores(like: Tensor) -> bool:
    """Triton uses none before Ampere."""
    return card(like.device).capability >= 80


def dot_precision(like: Tensor) -> str:
    """Three TF32 products keep float32's accuracy; one is used only where the user allows TF32."""
    if like.dtype == torch.float64 or not has_tensor_cores(like):
        return "ieee"
    # This follows set_float32_matmul_precision. Its getter raises once the newer settings have been used.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def split(count: int, step: int, programs: int, tile: Tile, device: torch.device) -> tuple[int, int]:
    """Cut a loop that each of ``programs`` would run, until the card is full.

    Returns the number of pieces, at least one, and their length, a multiple of ``step``.
    """
    steps, wanted = max(1, blocks(count, step)), tile.programs * card(device).multiprocessors
    length = min(blocks(steps, blocks(wanted, max(1, programs))), _LONGEST_SPAN // step)
    return blocks(steps, length), length * step


def pieces(whole: int | slice, size: int) -> Iterator[slice]:
    first, last = (0, whole) if isinstance(whole, int) else (whole.start, whole.stop)
    return (slice(start, min(start + size, last)) for start in range(first, last, size))


def within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def whole_tiles(candidates: int) -> int:
    return SWEEP_CANDIDATES * max(1, blocks(candidates, SWEEP_CANDIDATES))


def chunks(rows: slice, ids: slice, pairs: int) -> Iterator[tuple[slice, slice]]:
    """Cover these queries and candidates with rectangles of about ``pairs``, as square as they can be."""
    height = max(math.isqrt(pairs), pairs // whole_tiles(ids.stop - ids.start))
    height = max(1, min(rows.stop - rows.start, height))
    return itertools.product(pieces(rows, height), pieces(ids, whole_tiles(pairs // height)))


def padded(like: Tensor, rows: slice, ids: slice, *planes: int) -> Tensor:
    """Room for a value for each pair of a rectangle. Its rows are padded to whole tiles."""
    width = ids.stop - ids.start
    return like.new_empty(*planes, rows.stop - rows.start, whole_tiles(width))[..., :width]


def launch(
    kernel: Any, programs: int, tile: Tile, like: Tensor, *arguments: Any, asserts: bool = False
) -> None:
    """Run a kernel on the device of ``like``. Its assertions are compiled only with ``asserts``."""
    if not programs:
        return
    elsewhere = like.is_cuda and like.get_device() != torch.cuda.current_device()
    with torch.cuda.device_of(like) if elsewhere else _STAY:
        compiled = kernel[(programs,)](
            *arguments,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            debug=asserts,
            sanitize_overflow=False,
            # Ties and ranks need every copy of a formula to round alike, so only tl.fma fuses.
            enable_fp_fusion=False,
        )
    if (recorder := recording.current()) is not None:
        if elsewhere or not internals.can_replay(compiled):
            recorder.refuse()
        else:
            recorder.add(internals.replay_of(compiled, programs, arguments, recorder.locate))
