"""``conve_layers``: ConvE's convolution, ReLU and dense layer. Its kernel holds no array of features.

A row of ``heads`` or of ``relations`` is an image, and a query stacks its head above its relation. A row of
``filters`` is a flat ``(channels, kernel_height, kernel_width)`` kernel and then its bias. ``dense`` takes
the flat ``(filters, rows, columns)`` output of the convolution, and has no bias. Only the rows from
``first_row`` up to ``end_row`` of that output count. Those that see only one of the two images are computed
once for each distinct id. In the kernel, a query's result does not depend on its batch.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import chunks
from .calls import Result, define_call, nested
from .checks import batch_size, broadcast_ids, check_tables, dense_rows, widen
from .fold import gather
from .layers import no_autocast
from .library import traits
from .tracing import is_undecided


class Sizes(NamedTuple):
    channels: int
    height: int
    width: int
    kernel_height: int
    kernel_width: int
    first_row: int
    end_row: int

    @property
    def output(self) -> tuple[int, int]:
        """The rows and columns that the convolution makes."""
        return 2 * self.height - self.kernel_height + 1, self.width - self.kernel_width + 1

    @property
    def side(self) -> int:
        """How many of those rows see only the head. As many see only the relation."""
        return max(0, self.height - self.kernel_height + 1)


class _Layers(NamedTuple):
    heads: Tensor
    relations: Tensor
    filters: Tensor
    dense: Tensor
    head_ids: Tensor | None
    relation_ids: Tensor | None
    sizes: Sizes

    def check(self) -> Result:
        heads, relations, filters, dense, head_ids, relation_ids, sizes = self
        dtype, device = check_tables(heads=[heads], relations=[relations], filters=[filters], dense=[dense])
        *lengths, first_row, end_row = sizes
        rows, columns = sizes.output
        if any([n < 1 for n in (*lengths, rows, columns)]) or not 0 <= first_row <= end_row <= rows:
            raise ValueError(f"the kernel and the rows must fit the stacked images, got {sizes}")
        pixels = sizes.channels * sizes.height * sizes.width
        for name, table, width in (
            ("heads", heads, pixels),
            ("relations", relations, pixels),
            ("filters", filters, sizes.channels * sizes.kernel_height * sizes.kernel_width + 1),
            ("dense", dense, filters.shape[0] * rows * columns),
        ):
            if table.shape[1] != width:
                raise ValueError(f"{name} must have the width {width} for {sizes}, got {table.shape[1]}")
        if not dense.shape[0]:
            raise ValueError(f"dense must have a row, got shape {tuple(dense.shape)}")
        size = batch_size("head_ids and relation_ids", [heads, relations], [head_ids, relation_ids], device)
        return (size, dense.shape[0]), dtype

    def for_kernel(self, result: Tensor) -> tuple[Any, ...]:
        images = [self.heads, self.relations]
        ids = broadcast_ids(images, [self.head_ids, self.relation_ids], result.shape[0])
        tables = [*images, widen(self.filters), widen(self.dense)]
        return *map(dense_rows, tables), *ids, tuple(self.sizes)

    def in_bands(self) -> Tensor:
        """By torch's products: the rows that see only the head, both images, and only the relation."""
        (shape, dtype), sizes = self.check(), self.sizes
        head, relation = (self.heads, self.head_ids, 0), (self.relations, self.relation_ids, sizes.height)
        edges, parts = [0, sizes.side, sizes.output[0] - sizes.side, sizes.output[0]], []
        for (start, stop), images in zip(
            pairwise(edges), [[head], [head, relation], [relation]], strict=True
        ):
            first, end, (table, ids, top) = max(start, sizes.first_row), min(stop, sizes.end_row), images[0]
            repeats = len(images) == 1 and ids is not None and ids.shape[0] > table.shape[0]
            if first < end and not is_undecided(repeats) and repeats:
                parts.append(gather(self._band([(table, None, top)], first, end), ids))
            elif first < end:
                parts.append(self._band(images, first, end))
        total = sum(parts[1:], parts[0]) if parts else self.dense.new_zeros((), dtype=dtype)
        return total.expand(shape).contiguous()

    def _band(self, images: list[tuple[Tensor, Tensor | None, int]], first: int, end: int) -> Tensor:
        """The share of some rows of the output. An image is a table, ids, and its top row in the stack."""
        sizes, filters, seen, parts = self.sizes, widen(self.filters), [], []
        stacked = torch.broadcast_tensors(*[widen(gather(table, ids)) for table, ids, _ in images])
        for rows, (_, _, top) in zip(stacked, images, strict=True):
            image = rows.unflatten(1, (sizes.channels, sizes.height, sizes.width))
            seen.append(image[:, :, max(0, first - top) : max(0, end + sizes.kernel_height - 1 - top)])
        pixels = chunks.join(seen, 2)
        dense = widen(self.dense).unflatten(1, (-1, *sizes.output))[:, :, first:end].movedim(1, 3).flatten(1)
        for some in chunks.split(pixels, chunks.cut(pixels.shape[0], dense.shape[1], pixels)):
            windows = some.unfold(2, sizes.kernel_height, 1).unfold(3, sizes.kernel_width, 1).movedim(1, 3)
            with no_autocast(some):
                features = torch.addmm(filters[:, -1], windows.flatten(3).flatten(0, 2), filters[:, :-1].T)
                parts.append(features.relu_().view(some.shape[0], dense.shape[1]) @ dense.T)
        return chunks.rejoin(parts, pixels.shape[0])


def row_elements(dense: Tensor, sizes: Sizes) -> int:
    """How many elements the op holds for each query, at its widest."""
    features = dense.shape[1] // sizes.output[0] * (sizes.end_row - sizes.first_row)
    return max(dense.shape[0], features if "conve_layers" in traits(dense).lacks else 0)


_SCHEMA = (
    "Tensor heads, Tensor relations, Tensor filters, Tensor dense, Tensor? head_ids, Tensor? relation_ids, "
    + ", ".join(f"SymInt {name}" for name in Sizes._fields)
)
#: Returns the dense layer's output for each query.
conve_layers = define_call(
    "conve_layers",
    _SCHEMA,
    nested(_Layers, Sizes),
    tables=4,
    portable=lambda x: _Layers.in_bands if "conve_layers" in traits(x.dense).lacks else None,
)
