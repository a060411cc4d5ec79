"""ConvE's layers in eval mode, rearranged for each back end."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops import chunks
from ..query.distinct import distinct
from ..query.layers import check_widths, convolve, fold_norm, letter, scale_and_shift
from ..query.projections import projection
from ..query.rows import Expression, Rows, linear, split_rows, vector, widen
from .image_shape import ConvEShapeInformation

if TYPE_CHECKING:
    from .conve import ConvEInteraction


def _fixed_layers(conve: "ConvEInteraction") -> tuple[Tensor, Tensor, Any, nn.Module | None]:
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


class FusedLayers:
    """ConvE in eval mode on the CPU. For heads as candidates, it is cut as in ``Halves``."""

    def __init__(self, conve: "ConvEInteraction") -> None:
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


def as_images(rows: Rows, info: ConvEShapeInformation) -> Tensor:
    check_widths(info.embedding_dim, rows)
    return widen(rows.gather()).unflatten(1, (info.input_channels, info.image_height, info.image_width))


@projection
def conve_output(heads: Sequence[Rows], seam: Rows, weights: Sequence[Tensor], setting: str) -> Rows:
    """The same from what ``Halves`` makes."""
    (edges, own), (convolution, dense) = heads, weights
    features = linear(edges, convolution).table.add_(seam.gather()).relu_()
    return Rows(linear(Rows(features), dense).table.add_(own.gather()))


class Halves:
    """ConvE in eval mode on a GPU, cut where its two images meet.

    Only the few rows of the convolution that cover this seam depend on both head and relation. The rows
    above it go through the dense layer once for each head, and those below once for each relation.
    """

    def __init__(self, conve: "ConvEInteraction") -> None:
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
        images = as_images(h, self.info)
        own = self._own(images[:, :, : self.side + self.info.kernel_height - 1], self.above)
        return [images[:, :, self.side :].flatten(1), own]

    def relations(self, r: Rows) -> tuple[Rows, Rows]:
        """What they add to the convolution at the seam, and their own share of the dense layer."""
        used, ids = distinct(r)
        images, edge = as_images(used, self.info), self.info.image_height - self.side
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
