from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Form
from ..ops.library import runs_in_cpp
from ..ops.tracing import has_values
from ..query.broadcast import Batch, Shape, select
from ..query.conve_training import folds_training, training_features
from ..query.distinct import distinct
from ..query.grouped import Grouped
from ..query.layers import can_fold, layers_of, run_layers
from ..query.projections import Projection
from ..query.query import Query
from ..query.rows import Expression, Rows, concat
from ..query.score_ops import define_score_op
from .conve_folds import FusedLayers, Halves, as_images
from .image_shape import ConvEShapeInformation, resolve_image
from .network import NetworkInteraction

#: From this many rows, the many small launches of ``Halves`` cost a GPU less than they save.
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
        return layers_of(self.hr2d) + layers_of(self.hr1d)

    @property
    def has_dynamic_layers(self) -> bool:
        return not can_fold(self.layers(), "ncnrlnr", "crlr")

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        dense: Any = self.hr1d[0]
        images = torch.cat([as_images(select(batch, shape), self.shape_info) for batch in (h, r)], 2)
        layers, dtype = layers_of(self.hr2d), dense.weight.dtype
        images = run_layers(layers[:-4], images, dtype)
        if folds_training(layers[-4:], images):
            features = training_features(layers[-4:], images)
        else:
            features = run_layers(layers[-4:], images, dtype).flatten(1)
        return run_layers(layers_of(self.hr1d), features, dtype)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        # A single row would not repay the packing of the weights.
        if runs_in_cpp(h.table) and h.size != 1:
            return FusedLayers(self).network(h, r)
        if not has_values(h.table) or h.size < _ROWS_TO_FOLD:
            return self.network_rows(h, r)
        halves, (used, ids) = Halves(self), distinct(h)
        (edges, own), (seam, offsets) = halves.heads(used), halves.relations(r)
        return (halves.join([Rows(edges, ids), Rows(own, ids)], seam) + offsets).then("relu")

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        form = Form("hidden", "relu", query_bias=True)
        if runs_in_cpp(r.table):
            fused = FusedLayers(self)
            output = Projection("conve_seam", self.shape_info.embedding_dim, " ".join(map(str, fused.seam)))
            return Grouped(form, concat(fused.relations(r), *t), output, r, fused.seam_weights())
        halves = Halves(self)
        seam, offsets = halves.relations(r)
        output = Projection("conve_output", seam.width)
        return Grouped(form, concat(offsets, *t), output, seam, halves.seam_weights())

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        if self.has_dynamic_layers:
            return [entities.gather()]
        return (FusedLayers if runs_in_cpp(entities.table) else Halves)(self).heads(entities)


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
