"""How ConvE lays a vector out as an image."""

import math
from dataclasses import dataclass

from ..query.layers import check_sizes


@dataclass(frozen=True)
class ConvEShapeInformation:
    embedding_dim: int
    input_channels: int
    image_height: int
    image_width: int
    output_channels: int
    kernel_height: int
    kernel_width: int

    def __post_init__(self) -> None:
        check_sizes(**vars(self))
        if self.kernel_height > 2 * self.image_height or self.kernel_width > self.image_width:
            raise ValueError(
                f"the kernel of {self.kernel_height} x {self.kernel_width} does not fit in the stacked "
                f"images of {2 * self.image_height} x {self.image_width}"
            )

    @property
    def output_height(self) -> int:
        return 2 * self.image_height - self.kernel_height + 1

    @property
    def num_in_features(self) -> int:
        return self.output_channels * self.output_height * (self.image_width - self.kernel_width + 1)


def resolve_image(
    dim: int | None, channels: int | None, height: int | None, width: int | None
) -> tuple[int, int, int, int]:
    """Fill in ``dim = channels height width``: one channel where that is open, and nearly square."""
    check_sizes(embedding_dim=dim, input_channels=channels, embedding_height=height, embedding_width=width)
    given = f"input_channels={channels}, embedding_height={height} and embedding_width={width}"
    if dim is None:
        if channels is None or height is None or width is None:
            raise ValueError(f"without embedding_dim the image's sizes must all be given, got {given}")
        dim = channels * height * width
    if channels is None:
        channels = max(1, dim // (height * width)) if height and width else 1
    area = max(1, dim // channels)
    if height is None:
        height = (
            max(1, area // width)
            if width
            else max(n for n in range(1, math.isqrt(area) + 1) if area % n == 0)
        )
    width = width or area // height
    if channels * height * width != dim:
        raise ValueError(f"{given} do not make an image of embedding_dim={dim}")
    return dim, channels, height, width
