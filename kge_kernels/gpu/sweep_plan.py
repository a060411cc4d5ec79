"""Which formula and tile a sweep takes, from its shapes alone."""

import dataclasses
import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.forms import Form
from . import forms
from .forms import dot, expanded, slices
from .formula import Formula, Pairs, Scoring, Side
from .launch import THIN, Tile, choose_tile, dot_precision
from .rows import Node, load

#: From so many queries and multiply-adds, splitting the rows into halves repays its launch and its traffic.
HALVES_QUERIES = 96
HALVES_WORK = 1 << 29


@triton.jit
def _given(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return load(pairs.q.starts[0] + pairs.origin + tl.arange(0, F.tile.others)[None, :], pairs.live)


_GIVEN = Formula(_given)


@functools.cache
def _given_scoring(dtype: torch.dtype, tile: Tile) -> Scoring:
    return Scoring(_GIVEN, Side(), Side(), dtype, tile, sweep=True)


@functools.lru_cache(maxsize=1024)
def _scoring(
    form: Form,
    widths: tuple[int, ...],
    filters: int,
    dtype: torch.dtype,
    tile: Tile,
    formula: Formula | None,
    precision: str,
    products: int,
) -> Scoring:
    query, candidate = forms.table_row(widths[:1]), forms.table_row(widths[1:])
    scoring = forms.scoring(form, query, candidate, filters, dtype, tile, sweep=True)
    if scoring.thin:
        # A thread's columns must load as one vector.
        columns = math.gcd(THIN, scoring.q_width, scoring.e_width)
        tile = tile._replace(columns=columns, unroll=tile.unroll * THIN // columns)
        return dataclasses.replace(scoring, tile=tile)
    if formula is None:
        return scoring

    def with_vectors(side: Side, row: Node, parts: int) -> Side:
        return dataclasses.replace(side, vectors=row.window(0, parts * side.parts[0].width))

    direct = dataclasses.replace(scoring, tile=tile._replace(others=1, columns=16), sweep=False)
    return dataclasses.replace(
        scoring,
        formula=formula,
        query=with_vectors(scoring.query, query, formula.parts[0]),
        candidate=with_vectors(scoring.candidate, candidate, formula.parts[1]),
        precision=precision,
        products=products,
        direct=direct if form.name.endswith("distance") else None,
    )


def plan_sweep(
    form: Form,
    queries: Tensor,
    candidates: list[Tensor],
    weights: Tensor | None,
    trains: bool,
    registers: bool,
) -> tuple[Scoring, str]:
    """The scoring, and its kind of work in the launch table of contractions."""
    (count, width), dtype = queries.shape, queries.dtype
    if not candidates:
        return _given_scoring(dtype, choose_tile("sweep given", dtype, count)), "light"
    widths, precision = (width, *[table.shape[1] for table in candidates]), dot_precision(dtype)
    large = count >= HALVES_QUERIES and count * width * candidates[0].shape[0] >= HALVES_WORK
    split = large and dtype == torch.float32
    same_spaces = (
        form.name != "dynamic_distance" or width - form.query_bias == sum(widths[1:]) - form.candidate_bias
    )
    formula, products = forms.product_formula(form, split and same_spaces and not trains), 0
    work = forms.work_of(form) if formula is None else "product"
    if formula is None:
        kind = "heavy" if registers else work
    elif split:
        # 16 bits fit the high half.
        products = 1 if precision == "tf32" else 3 if any(t.itemsize > 2 for t in candidates) else 2
        kind = "halves" if formula in (dot.PRODUCT, expanded.PLAIN) and not registers else "heavy halves"
    else:
        vectors = all(table.stride(0) % 4 == table.shape[1] % 4 == 0 for table in (queries, *candidates))
        kind = "ragged slices" if formula is slices.PRODUCTS and not vectors else "product"
    tile, filters = choose_tile(f"sweep {kind}", dtype, count), 0 if weights is None else weights.shape[0]
    return _scoring(form, widths, filters, dtype, tile, formula, precision, products), work
