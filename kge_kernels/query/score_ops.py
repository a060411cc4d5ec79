"""A named op for each interaction's score, such as ``torch.ops.kge_kernels.ntn``, made of shared ops."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..definitions.internals import defaults_of, with_weights, without_modes
from ..ops.library import LIBRARY
from .broadcast import Batch, broadcast_shapes
from .rows import Rows

if TYPE_CHECKING:
    from ..nn.interaction import Interaction


def define_score_op(
    name: str,
    make: Callable[..., "Interaction"],
    h: str = "h",
    r: str = "r",
    t: str = "t",
    scalars: str = "",
    weights: bool = False,
) -> None:
    """Define ``name(*tables, h_ids=None, r_ids=None, t_ids=None, *scalars)``, the score in eval mode.

    ``h``, ``r`` and ``t`` list the names of the flat, real tables. Ids have any shapes that broadcast, and
    None stands for every row in order. ``make(*scalars)`` returns the interaction.

    With ``weights``, the tables are followed by the list ``op_weights(interaction)``, and ``make`` gets
    its shapes before the scalars.
    """
    names = [side.split() for side in (h, r, t)]
    tables = [f"Tensor {table}" for side in names for table in side] + ["Tensor[] weights"] * weights
    arguments = [*tables, *(f"Tensor? {side}_ids=None" for side in "hrt"), *[scalars] * bool(scalars)]
    LIBRARY.define(f"{name}({', '.join(arguments)}) -> Tensor")
    defaults = defaults_of(getattr(torch.ops.kge_kernels, name).default)

    @functools.lru_cache(maxsize=32)
    def prototype(*settings: Any) -> "Interaction":
        # Its own weights are never used: they take no memory, no random numbers and no part in a trace.
        with without_modes(), torch.device("meta"):
            return make(*settings).eval()

    def score(*given: Any) -> Tensor:
        args = [*given, *defaults[len(given) :]]
        remaining, ids = iter(args), args[len(tables) : len(tables) + 3]
        settings = [tuple(x) if isinstance(x, list) else x for x in args[len(tables) + 3 :]]
        sides = [[_batch(next(remaining), x) for _ in side] for side, x in zip(names, ids, strict=True)]
        if weights:
            tensors = next(remaining)
            shapes = tuple(tuple(map(int, x.shape)) for x in tensors)
            try:
                interaction = prototype(shapes, *settings)
            except (IndexError, StopIteration, ValueError) as error:
                raise ValueError(f"{name} cannot take weights of the shapes {shapes}: {error}") from None
            if (expected := tuple(tuple(x.shape) for x in op_weights(interaction))) != shapes:
                raise ValueError(f"weights of {name} must have the shapes {expected}, got {shapes}")
            given_weights = iter(tensors)
            interaction = with_weights(interaction, lambda _: next(given_weights))
        else:
            interaction = prototype(*settings)
        scores = interaction.broadcast_scores(*sides)
        if not r and ids[1] is not None:
            return scores.expand(broadcast_shapes([tuple(scores.shape), tuple(ids[1].shape)])).contiguous()
        return scores

    LIBRARY.impl(name, score, "CompositeImplicitAutograd")


def op_weights(interaction: nn.Module) -> list[Tensor]:
    """The ``weights`` of an interaction's op: the floating-point entries of its state_dict, in order."""
    return [x for x in interaction.state_dict(keep_vars=True).values() if x.is_floating_point()]


def _batch(table: Tensor, ids: Tensor | None) -> Batch:
    if table.ndim != 2:
        raise ValueError(f"tables must have shape (rows, width), got {tuple(table.shape)}")
    return Batch(Rows(table, ids), (table.shape[0],) if ids is None else tuple(ids.shape))
