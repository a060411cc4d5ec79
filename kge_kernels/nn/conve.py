import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops import Form
from ..ops.library import runs_in_cpp
from . import chunks
from .broadcast import Batch, Shape, select
from .distinct import distinct
from .grouped import Grouped
from .image_shape import ConvEShapeInformation, resolve_image
from .layers import can_fold, check_widths, convolve, fold_norm, letter, run_layers, scale_and_shift
from .network import NetworkInteraction
from .projections import Projection, projection
from .query import Query
from .rows import Expression, Rows, concat, linear, split_rows, vector, widen
from .score_ops import define_score_op
from .tracing import has_values

#: From this many rows, the many small launches of ``_Halves`` cost a GPU less than they save.
_ROWS_TO_FOLD = 16384


class ConvEInteraction(NetworkInteraction):
    """``<relu(W relu(conv([h; r]))), t> + b_t`` on h and r as stacked images (Dettmers et al., 2018).

    A tail is ``(t, b_t)``. Sizes of the image that are not given follow from ``embedding_dim``.
    """

    entity_shape = ("d", "")
    _head_indices = (0,)
    transforms_heads = True

    def __init__(
        self,
        input_channels: int | None = None,
        output_channels: int = 32,
        embedding_height: int | None = None,
        embedding_width: int | None = None,
        kernel_width: int = 3,
        kernel_height: int | None = None,
        input_dropout: float = 0.2,
        feature_map_dropout: float = 0.2,
        output_dropout: float = 0.3,
        embedding_dim: int | None = 200,
        apply_batch_normalization: bool = True,
    ) -> None:
        super().__init__()
        dim, channels, *image = resolve_image(
            embedding_dim, input_channels, embedding_height, embedding_width
        )
        kernel = (kernel_height or kernel_width, kernel_width)
        self.shape_info = ConvEShapeInformation(dim, channels, image[0], image[1], output_channels, *kernel)

        def norm(kind: type[nn.Module], size: int) -> list[nn.Module]:
            return [kind(size)] if apply_batch_normalization else []

        self.hr2d = nn.Sequential(
            *norm(nn.BatchNorm2d, channels),
            nn.Dropout(input_dropout),
            nn.Conv2d(channels, output_channels, kernel),
            *norm(nn.BatchNorm2d, output_channels),
            nn.ReLU(),
            nn.Dropout2d(feature_map_dropout),
        )
        self.hr1d = nn.Sequential(
            nn.Linear(self.shape_info.num_in_features, dim),
            nn.Dropout(output_dropout),
            *norm(nn.BatchNorm1d, dim),
            nn.ReLU(),
        )

    def layers(self) -> Iterable[nn.Module]:
        return [*self.hr2d, *self.hr1d]

    @property
    def has_dynamic_layers(self) -> bool:
        return not can_fold(self.layers(), "ncnrlnr", "crlr")

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        dense: Any = self.hr1d[0]
        images = torch.cat([_images(select(batch, shape), self.shape_info) for batch in (h, r)], 2)
        features = run_layers(self.hr2d, images, dense.weight.dtype)
        return run_layers(self.hr1d, features.flatten(1), dense.weight.dtype)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        # A single row would not repay the packing of the weights.
        if runs_in_cpp(h.table) and h.size != 1:
            return _Fused(self).network(h, r)
        if not has_values(h.table) or h.size < _ROWS_TO_FOLD:
            return self.network_rows(h, r)
        halves, (used, ids) = _Halves(self), distinct(h)
        (edges, own), (seam, offsets) = halves.heads(used), halves.relations(r)
        return (halves.join([Rows(edges, ids), Rows(own, ids)], seam) + offsets).then("relu")

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        form = Form("hidden", "relu", query_bias=True)
        if runs_in_cpp(r.table):
            fused = _Fused(self)
            output = Projection("conve_seam", self.shape_info.embedding_dim, " ".join(map(str, fused.seam)))
            return Grouped(form, concat(fused.relations(r), *t), output, r, fused.seam_weights())
        halves = _Halves(self)
        seam, offsets = halves.relations(r)
        output = Projection("conve_output", seam.width)
        return Grouped(form, concat(offsets, *t), output, seam, halves.seam_weights())

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        if self.has_dynamic_layers:
            return [entities.gather()]
        return (_Fused if runs_in_cpp(entities.table) else _Halves)(self).heads(entities)


def _fixed_layers(conve: ConvEInteraction) -> tuple[Tensor, Tensor, Any, nn.Module | None]:
    """The convolution's kernel and bias with the BatchNorms around it, then the dense layer and its own."""
    layers: list[Any] = list(conve.layers())
    convolution, dense = [x for x in layers if isinstance(x, nn.Conv2d | nn.Linear)]
    assert convolution.bias is not None and dense.bias is not None
    norms: list[Any] = [x for x in layers if letter(x) == "n"]
    norms = norms or [None] * 3
    scale, shift = [
        x.view(-1, 1, 1) for x in scale_and_shift(norms[0], dense.weight, conve.shape_info.input_channels)
    ]
    bias = convolution.bias + (convolution.weight * shift).sum((1, 2, 3))
    return *fold_norm(convolution.weight * scale, bias, norms[1]), dense, norms[2]


class _Fused:
    """ConvE in eval mode on the CPU. For heads as candidates, it is cut as in ``_Halves``."""

    def __init__(self, conve: ConvEInteraction) -> None:
        self.info = info = conve.shape_info
        kernel, bias, dense, norm = _fixed_layers(conve)
        self.filters, self.dense = torch.cat([kernel.flatten(1), bias.unsqueeze(1)], 1), dense.weight
        self.scale, shift = scale_and_shift(norm, dense.weight, info.embedding_dim)
        self.shift = torch.addcmul(shift, dense.bias, self.scale)
        self.sizes = (
            info.input_channels,
            info.image_height,
            info.image_width,
            info.kernel_height,
            info.kernel_width,
        )
        self.side = max(0, info.image_height - info.kernel_height + 1)
        self.seam = (*self.sizes, self.side, info.output_height - self.side)

    def network(self, h: Rows, r: Rows) -> Expression:
        return (self._product(h, r, 0, self.info.output_height) + vector(self.shift)).then("relu")

    def heads(self, h: Rows) -> list[Tensor]:
        """Their images, and their own share of the dense layer."""
        return [h.gather(), self._product(h, h, 0, self.side).evaluate()]

    def relations(self, r: Rows) -> Expression:
        """Their own share of the dense layer."""
        return self._product(r, r, self.seam[-1], self.info.output_height) + vector(self.shift)

    def seam_weights(self) -> list[Tensor]:
        return [self.filters, self.dense * self.scale.unsqueeze(1)]

    def _product(self, h: Rows, r: Rows, *rows: int) -> Expression:
        check_widths(self.info.embedding_dim, h, r)
        x = ops.conve_layers(h.table, r.table, self.filters, self.dense, h.ids, r.ids, *self.sizes, *rows)
        return Rows(x) * vector(self.scale)


@projection
def conve_seam(heads: Sequence[Rows], r: Rows, weights: Sequence[Tensor], setting: str) -> Rows:
    """The dense layer's product, less the relation's own share."""
    h, own = heads
    seam = ops.conve_layers(h.table, r.table, *weights, h.ids, r.ids, *[int(n) for n in setting.split()])
    return Rows(seam.add_(own.gather()))


def _images(rows: Rows, info: ConvEShapeInformation) -> Tensor:
    check_widths(info.embedding_dim, rows)
    return widen(rows.gather()).unflatten(1, (info.input_channels, info.image_height, info.image_width))


@projection
def conve_output(heads: Sequence[Rows], seam: Rows, weights: Sequence[Tensor], setting: str) -> Rows:
    """The same from what ``_Halves`` makes."""
    (edges, own), (convolution, dense) = heads, weights
    features = linear(edges, convolution).table.add_(seam.gather()).relu_()
    return Rows(linear(Rows(features), dense).table.add_(own.gather()))


class _Halves:
    """ConvE in eval mode on a GPU, cut where its two images meet.

    Only the few rows of the convolution that cover this seam depend on both head and relation. The rows
    above it go through the dense layer once for each head, and those below once for each relation.
    """

    def __init__(self, conve: ConvEInteraction) -> None:
        self.info = info = conve.shape_info
        self.kernel, self.kernel_bias, dense, norm = _fixed_layers(conve)
        weight, self.bias = fold_norm(dense.weight, dense.bias, norm)
        #: How many rows of the output lie on each side. The seam is never empty.
        self.side = max(0, min(info.image_height - info.kernel_height + 1, info.image_height - 1))
        rows = [self.side, info.output_height - 2 * self.side, self.side]
        weight = weight.view(info.embedding_dim, info.output_channels, info.output_height, -1)
        self.above, self.seam, self.below = weight.split(rows, 2)

    def heads(self, h: Rows) -> list[Tensor]:
        """Their pixels at the seam, and their own share of the dense layer."""
        images = _images(h, self.info)
        own = self._own(images[:, :, : self.side + self.info.kernel_height - 1], self.above)
        return [images[:, :, self.side :].flatten(1), own]

    def relations(self, r: Rows) -> tuple[Rows, Rows]:
        """What they add to the convolution at the seam, and their own share of the dense layer."""
        used, ids = distinct(r)
        images, edge = _images(used, self.info), self.info.image_height - self.side
        at_seam = functional.pad(images[:, :, :edge], (0, 0, edge, 0))
        seam = convolve(at_seam, self.kernel, self.kernel_bias).flatten(1)
        own = self._own(images[:, :, max(0, edge - self.info.kernel_height + 1) :], self.below)
        return Rows(seam, ids), Rows(own + self.bias, ids)

    def seam_weights(self) -> list[Tensor]:
        """The convolution of a head's pixels at the seam, and the dense layer's part for it."""
        edge = self.info.image_height - self.side
        return [self._as_matrix(edge, below=edge), self.seam.flatten(1).contiguous()]

    def _as_matrix(self, height: int, below: int = 0) -> Tensor:
        """The convolution of ``height`` rows of pixels above rows of zeros, as a linear layer's weight."""
        shape = (self.info.input_channels, height, self.info.image_width)
        pixels = torch.eye(math.prod(shape), dtype=self.kernel.dtype, device=self.kernel.device)
        images = functional.pad(pixels.unflatten(1, shape), (0, 0, 0, below))
        return convolve(images, self.kernel).flatten(1).T.contiguous()

    def join(self, heads: Sequence[Rows], seam: Rows) -> Rows:
        weights, pieces = self.seam_weights(), chunks.slices(seam.size, seam.width, seam.table)
        sides = [split_rows(rows, pieces) for rows in (*heads, seam)]
        parts = [
            conve_output([edges, own], r, weights, "").table for edges, own, r in zip(*sides, strict=True)
        ]
        return Rows(chunks.join(parts))

    def _own(self, images: Tensor, weight: Tensor) -> Tensor:
        if not self.side:
            return images.new_zeros((images.shape[0], self.info.embedding_dim))
        # A product for each row of the output does more multiplications than a convolution, in less time.
        height, parts = self.info.kernel_height, []
        bias = self.kernel_bias.repeat_interleave(weight.shape[3]).unsqueeze(1)
        convolution, weight = torch.cat([self._as_matrix(height), bias], 1), weight.transpose(1, 2).flatten(1)
        for some in chunks.split(images, chunks.cut(images.shape[0], weight.shape[1], images)):
            windows = torch.stack([some[:, :, i : i + height] for i in range(self.side)], 1)
            windows = functional.pad(windows.flatten(2).flatten(0, 1), (0, 1), value=1)
            features = linear(Rows(windows), convolution).table.relu_()
            parts.append(linear(Rows(features.view(some.shape[0], weight.shape[1])), weight).table)
        return chunks.rejoin(parts, images.shape[0])


def _from_shapes(shapes: Sequence[Shape], embedding_height: int | None) -> ConvEInteraction:
    output_channels, channels, *kernel = next(shape for shape in shapes if len(shape) == 4)
    return ConvEInteraction(
        channels,
        output_channels,
        embedding_height,
        kernel_height=kernel[0],
        kernel_width=kernel[1],
        embedding_dim=shapes[-1][0],
        apply_batch_normalization=len(shapes) > 4,
    )


define_score_op("conve", _from_shapes, t="t t_bias", scalars="int? embedding_height=None", weights=True)
