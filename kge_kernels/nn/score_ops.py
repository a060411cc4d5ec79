"""A named op for each interaction's score, such as ``torch.ops.kge_kernels.ntn``, made of shared ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.library import LIBRARY
from .broadcast import Batch, score_broadcast
from .interaction import Interaction
from .rows import Rows


def define_score_op(
    name: str, make: Callable[..., Interaction], h: str = "h", r: str = "r", t: str = "t", scalars: str = ""
) -> None:
    """Define ``name(*tables, h_ids=None, r_ids=None, t_ids=None, *scalars)``.

    ``h``, ``r`` and ``t`` list the names of the flat, real tables. Ids have any shapes that broadcast, and
    None stands for every row in order. ``make(*scalars)`` returns the interaction.
    """
    names = [side.split() for side in (h, r, t)]
    tables = ", ".join(f"Tensor {table}" for side in names for table in side)
    arguments = f"{tables}, Tensor? h_ids=None, Tensor? r_ids=None, Tensor? t_ids=None"
    LIBRARY.define(f"{name}({arguments}{', ' if scalars else ''}{scalars}) -> Tensor")
    defaults = [argument.default_value for argument in _schema(name).arguments]
    count, make = sum(map(len, names)), functools.lru_cache(maxsize=32)(make)

    def score(*given: Any) -> Tensor:
        # The dispatcher drops trailing arguments that equal their defaults.
        args = [*given, *defaults[len(given) :]]
        remaining = iter(args)
        sides = [
            [_batch(next(remaining), ids) for _ in side]
            for side, ids in zip(names, args[count:], strict=False)
        ]
        return score_broadcast(make(*args[count + 3 :]), *sides)

    LIBRARY.impl(name, score, "CompositeImplicitAutograd")


def _schema(name: str) -> Any:
    return getattr(torch.ops.kge_kernels, name).default._schema


def _batch(table: Tensor, ids: Tensor | None) -> Batch:
    if table.ndim != 2:
        raise ValueError(f"tables must have shape (rows, width), got {tuple(table.shape)}")
    return Batch(Rows(table, ids), (table.shape[0],) if ids is None else tuple(ids.shape))
