from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import Form
from ..ops.checks import widen
from ..ops.conve import Sizes, row_elements
from ..query.broadcast import Batch, Shape, select
from ..query.layers import are_plain, check_widths, layers_of, letter, run_layers
from ..query.norms import merge_norm, merges_training, repays_rearranging, scale_and_shift, training_features
from ..query.query import Query
from ..query.rows import Expression, Rows, concat, vector
from ..query.score_ops import define_score_op
from .image_shape import ConvEShapeInformation, resolve_image
from .network import NetworkInteraction
from .projections import Grouped, Projection, projection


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
        return layers_of(self.hr2d) + layers_of(self.hr1d)

    @property
    def has_dynamic_layers(self) -> bool:
        return not are_plain(self.layers(), "ncnrlnr", "crlr")

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        dense: Any = self.hr1d[0]
        info = self.shape_info
        check_widths(info.embedding_dim, h.rows, r.rows)
        image = info.input_channels, info.image_height, info.image_width
        images = torch.cat([widen(select(batch, shape).gather()).unflatten(1, image) for batch in (h, r)], 2)
        layers, dtype = layers_of(self.hr2d), dense.weight.dtype
        images = run_layers(layers[:-4], images, dtype)
        if merges_training(layers[-4:], images):
            features = training_features(layers[-4:], images)
        else:
            features = run_layers(layers[-4:], images, dtype).flatten(1)
        return run_layers(layers_of(self.hr1d), features, dtype)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        if repays_rearranging(h.size, h.table):
            return _FixedLayers(self).network(h, r)
        return self.network_rows(h, r)

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        return _FixedLayers(self).head_query(r, t)

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        if self.has_dynamic_layers:
            return [entities.gather()]
        return [entities.gather(), _FixedLayers(self).heads_share(entities)]


class _FixedLayers:
    """The layers in eval mode, with each BatchNorm merged into its neighbour.

    Only the few rows of the convolution that cover the seam of the two images depend on both. The rows above
    it go through the dense layer once for each head, and those below once for each relation.
    """

    def __init__(self, conve: ConvEInteraction) -> None:
        info = conve.shape_info
        layers: list[Any] = list(conve.layers())
        convolution, dense = [x for x in layers if letter(x) in ("c", "l")]
        first, second, third = [x for x in layers if letter(x) == "n"] or [None] * 3
        scale, shift = [x.view(-1, 1, 1) for x in scale_and_shift(first, dense.weight, info.input_channels)]
        bias = convolution.bias + (convolution.weight * shift).sum((1, 2, 3))
        kernel, bias = merge_norm(convolution.weight * scale, bias, second)
        self.filters, self.dense = torch.cat([kernel.flatten(1), bias.unsqueeze(1)], 1), dense.weight
        self.scale, shift = scale_and_shift(third, dense.weight, info.embedding_dim)
        self.shift = vector(torch.addcmul(shift, dense.bias, self.scale))
        self.image = (
            info.input_channels,
            info.image_height,
            info.image_width,
            info.kernel_height,
            info.kernel_width,
        )
        self.side, self.rows = Sizes(*self.image, 0, 0).side, info.output_height

    def network(self, h: Rows, r: Rows) -> Expression:
        return (self._product(h, r, 0, self.rows) + self.shift).then("relu")

    def heads_share(self, h: Rows) -> Tensor:
        return self._product(h, h, 0, self.side).evaluate()

    def head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        seam = Sizes(*self.image, self.side, self.rows - self.side)
        output = Projection("conve_seam", row_elements(self.dense, seam), " ".join([f"{n}" for n in seam]))
        rows = concat(self._product(r, r, seam.end_row, self.rows) + self.shift, *t)
        weights = [self.filters, self.dense, self.scale]
        return Grouped(Form("hidden", "relu", query_bias=True), rows, output, r, weights)

    def _product(self, h: Rows, r: Rows, first_row: int, end_row: int) -> Expression:
        check_widths(self.dense.shape[0], h, r)
        tables = h.table, r.table, self.filters, self.dense
        product = ops.conve_layers(*tables, h.ids, r.ids, *self.image, first_row, end_row)
        return Rows(product) * vector(self.scale)


@projection
def conve_seam(heads: Sequence[Rows], r: Rows, weights: Sequence[Tensor], sizes: str) -> Rows:
    """The dense layer's product, less the relation's own share."""
    (h, own), (filters, dense, scale) = heads, weights
    seam = ops.conve_layers(h.table, r.table, filters, dense, h.ids, r.ids, *[int(n) for n in sizes.split()])
    return Rows(torch.addcmul(own.gather(), seam, scale))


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
