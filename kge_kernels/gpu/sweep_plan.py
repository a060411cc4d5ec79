"""Which formula and tile a sweep takes, from its shapes alone."""

import dataclasses
import functools
import math
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.forms import Form
from . import forms
from .forms import distance, dot, expanded, slices
from .formula import Formula, Pairs, Scoring, Side
from .launch import THIN, Tile, choose_tile, dot_precision, has_tensor_cores, load_as_vectors
from .rows import Node, load

#: What else the kernel must have registers for.
Use = Literal["scores", "rank", "top-k", "long top-k", "gradient"]

#: From so many queries and multiply-adds, splitting the rows into halves repays its launch and its traffic.
HALVES_QUERIES = 96
HALVES_WORK = 1 << 31
#: Without halves a projected distance has no tensor cores, and takes about so many times as long.
_PROJECTION_COST = 8
#: So few queries are bound by memory, which plain loads read faster than those for tensor cores.
_FEW_QUERIES = 2
#: Each span of a top-k first has to fill its slots.
_TOPK_PROGRAMS = 2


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
        banded = dataclasses.replace(query, band=(columns, tile.rows))
        banded_query = forms.scoring(form, banded, candidate, filters, dtype, tile).query
        return dataclasses.replace(scoring, tile=tile, banded=banded_query)
    if formula is None:
        return scoring

    def with_vectors(side: Side, row: Node, parts: int) -> Side:
        return dataclasses.replace(side, vectors=row.window(0, parts * side.parts[0].width))

    # Without halves, the pointers to both sides' rows leave fewer registers for the near pairs.
    near = tile._replace(others=1, columns=16 if products else 8)
    return dataclasses.replace(
        scoring,
        formula=formula,
        query=with_vectors(scoring.query, query, formula.parts[0]),
        candidate=with_vectors(scoring.candidate, candidate, formula.parts[1]),
        precision=precision,
        products=products,
        direct=dataclasses.replace(scoring, tile=near, sweep=False)
        if form.name.endswith("distance")
        else None,
    )


def _kind(form: Form, formula: Formula | None, split: bool, vectors: bool, tf32: bool, use: Use) -> str:
    """The row of the launch table."""
    selects = use.endswith("top-k")
    crowded = selects or use == "gradient"
    if formula is None:
        if use == "long top-k" or (use == "gradient" and forms.work_of(form) == "heavy" and not vectors):
            return "crowded"
        if selects or forms.work_of(form) == "heavy" or (crowded and form.variant == "leaky_relu"):
            return "heavy"
        if use != "gradient" and forms.formula_of(form) is not distance.PLAIN:
            return "medium"
        return "light" if use == "scores" else f"light {use}"
    if not split:
        if not vectors and formula is not dot.PRODUCT:
            return "ragged product"
        if use == "gradient" and formula is not dot.PRODUCT:
            return "crowded product"
        if crowded or (use == "rank" and (tf32 or not vectors)):
            return "heavy product"
        return "product" if formula is dot.PRODUCT else "medium product"
    if use == "gradient" and formula in (expanded.HYPERPLANE, expanded.DYNAMIC):
        return "crowded halves"
    if selects or formula is expanded.DYNAMIC or (crowded and formula is not dot.PRODUCT):
        return "heavy halves"
    if formula is dot.PRODUCT and use == "rank" and not form.candidate_bias:
        return "halves rank"
    if formula is dot.PRODUCT and use == "scores":
        return "halves scores"
    return "distance halves" if form.name.endswith("distance") else "halves"


def plan_sweep(
    form: Form, queries: Tensor, candidates: list[Tensor], weights: Tensor | None, use: Use
) -> tuple[Scoring, str]:
    """The scoring, and its kind of work in the launch table of contractions."""
    (count, width), dtype = queries.shape, queries.dtype
    if not candidates:
        return _given_scoring(dtype, choose_tile("sweep given", queries, count)), "light"
    widths, precision = (width, *[table.shape[1] for table in candidates]), dot_precision(queries)
    formula, work = forms.product_formula(form), count * width * candidates[0].shape[0]
    projects = formula is expanded.HYPERPLANE or formula is expanded.DYNAMIC
    split = dtype == torch.float32 and count >= HALVES_QUERIES and has_tensor_cores(queries)
    split = split and work * (_PROJECTION_COST if projects else 1) >= HALVES_WORK
    if projects:
        parts = 2 if formula is expanded.HYPERPLANE else 1
        same_width = width - form.query_bias == parts * (sum(widths[1:]) - form.candidate_bias)
        formula = formula if split and same_width else None
    elif count <= _FEW_QUERIES and not split and formula is not slices.PRODUCTS:
        formula = None

    if use == "gradient" and (formula or forms.formula_of(form)).passes_gradient:
        # Such a form's backward has no sweep.
        use = "scores"

    products = 0
    if split and formula is not None:
        # 16 bits fit the high half.
        products = 1 if precision == "tf32" else 3 if any(t.itemsize > 2 for t in candidates) else 2
    kind = _kind(form, formula, split, load_as_vectors(queries, *candidates), precision == "tf32", use)
    tile = choose_tile(f"sweep {kind}", queries, count)
    if use.endswith("top-k") and formula is not None and count > _FEW_QUERIES:
        tile = tile._replace(programs=_TOPK_PROGRAMS)
    filters = 0 if weights is None else weights.shape[0]
    scoring = _scoring(form, widths, filters, dtype, tile, formula, precision, products)
    return scoring, forms.work_of(form) if formula is None else formula.work
