"""Optimiser steps and constraints. The ids are sorted, and the first of each run of equal ones acts.

So nothing waits for the host, no two programs touch one element, and gradients add up in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILES, blocks, launch
from .norms import INFINITY, power
from .rows import Operand, join_complex, load, split_complex

(_TILE,) = TILES["updates"]


class _Runs(NamedTuple):
    """Sorted ids and the places that they came from; without them, the table's rows in order."""

    ids: Any
    order: Any
    count: Any
    limit: Any


def _runs(table: Tensor, ids: Tensor | None) -> _Runs:
    if ids is None:
        return _Runs(None, None, len(table), len(table))
    return _Runs(*ids.sort(stable=True), len(ids), len(table))


@triton.jit
def _leaders(runs: _Runs, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's places, their rows, and whether each starts a run."""
    at = tile * ROWS + tl.arange(0, ROWS)[:, None]
    rows, leads = at, at < runs.count
    if runs.ids is not None:
        rows = tl.load(runs.ids + at, leads, 0).to(tl.int64)
        valid = (rows >= 0) & (rows < runs.limit)
        tl.device_assert(valid | ~leads, "kge_kernels: an id is outside its table")
        leads &= valid & (tl.load(runs.ids + at - 1, leads & (at > 0), -1) != rows)
    return at, rows, leads


@triton.jit
def _summed(runs: _Runs, grads: Operand, leaders: tl.tuple, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    at, rows, going = leaders
    if runs.ids is None:
        total = load(grads.table + at * grads.stride + columns, going & mask)
    else:
        dtype: tl.constexpr = tl.float64 if grads.table.dtype.element_ty == tl.float64 else tl.float32
        total = tl.full((at.shape[0], columns.shape[1]), 0, dtype)
        while tl.max(going.to(tl.int32)) > 0:
            total += load(
                grads.table + tl.load(runs.order + at, going, 0) * grads.stride + columns, going & mask
            )
            at += 1
            going &= tl.load(runs.ids + at, going & (at < runs.count), -1) == rows
    return total


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded correctly, as torch's is. A row of the right size then stays as it is."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    """``tl.sqrt`` would take the square of a small gradient for zero."""
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit(do_not_specialize=["parts"])
def update_kernel(
    table: Operand,
    state: tl.tuple,
    grads: Operand,
    runs: _Runs,
    width: tl.tensor,
    parts: tl.tensor,
    rate: tl.float64,
    eps: tl.float64,
    first_share: tl.float64,
    second_share: tl.float64,
    weight_decay: tl.float64,
    SIGN: tl.constexpr,
    DECAYS: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """``parts`` programs share a tile of rows, and take blocks of its columns in turn."""
    dtype: tl.constexpr = tl.float64 if table.table.dtype.element_ty == tl.float64 else tl.float32
    program = tl.program_id(0).to(tl.int64)
    leaders, lane = _leaders(runs, program // parts, ROWS), tl.arange(0, COLUMNS)[None, :]
    rows, leads = leaders[1], leaders[2]
    starts = table.table + rows * table.stride
    floor, decay = tl.full((1, 1), eps, dtype), tl.full((1, 1), weight_decay, dtype)

    if RULE == "rowwise_adagrad":
        squares, start = tl.full((ROWS, 1), 0, dtype), program * 0
        while start < width:
            columns = start + lane
            g = SIGN * _summed(runs, grads, leaders, columns, columns < width)
            if DECAYS:
                g += decay * load(starts + columns, leads & (columns < width))
            squares += tl.sum(g * g, 1, keep_dims=True)
            start += COLUMNS
        sums = state[0].table + rows * state[0].stride
        squares = tl.load(sums, leads, 0.0) + squares / width

    start = program % parts * COLUMNS
    while start < width:
        columns = start + lane
        mask = leads & (columns < width)
        values, g = (
            load(starts + columns, mask),
            SIGN * _summed(runs, grads, leaders, columns, columns < width),
        )
        if DECAYS:
            g += decay * values
        if RULE == "rowwise_adagrad":
            g /= _root(squares) + floor
        elif RULE != "sgd":
            firsts = state[0].table + rows * state[0].stride + columns
            first = tl.load(firsts, mask, 0.0)
            if RULE == "adagrad":
                first += g * g
                g /= _root(first) + floor
            else:
                seconds = state[1].table + rows * state[1].stride + columns
                second = tl.load(seconds, mask, 0.0)
                first += tl.full((1, 1), first_share, dtype) * (g - first)
                second += tl.full((1, 1), second_share, dtype) * (g * g - second)
                tl.store(seconds, second, mask)
                g = first / (_root(second) + floor)
            tl.store(firsts, first, mask)
        tl.store(starts + columns, values - tl.full((1, 1), rate, dtype) * g, mask)
        start += parts * COLUMNS

    if RULE == "rowwise_adagrad":
        # Several threads hold a row's sum, and all must have read it.
        tl.debug_barrier()
        tl.store(sums, squares, leads)


def update_rows(
    table: Tensor, state: list[Tensor], ids: Tensor | None, grads: Tensor, rule: str, *settings: Any
) -> None:
    rate, eps, beta1, beta2, weight_decay, maximize = settings
    own, *others, grad = [Operand(x, x.stride(0)) for x in (table, *state, grads)]
    width = table.shape[1]
    parts = 1 if rule == "rowwise_adagrad" else blocks(width, _TILE.columns)
    launch(
        update_kernel,
        blocks(len(grads), _TILE.rows) * parts,
        _TILE,
        table,
        *(own, tuple(others) or None, grad, _runs(table, ids), width, parts),
        *map(float, (rate, eps, 1 - beta1, 1 - beta2, weight_decay)),
        *(-1 if maximize else 1, bool(weight_decay), rule, _TILE.rows, _TILE.columns),
        asserts=ids is not None,
    )


@triton.jit
def _at_least(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.where(x < least, least, x)


@triton.jit
def constrain_kernel(
    table: Operand,
    runs: _Runs,
    width: tl.tensor,
    first: tl.float64,
    second: tl.float64,
    P: tl.constexpr,
    CONSTRAINT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.float64 if table.table.dtype.element_ty == tl.float64 else tl.float32
    program = tl.program_id(0).to(tl.int64)
    _, rows, leads = _leaders(runs, program, ROWS)
    starts, lane = table.table + rows * table.stride, tl.arange(0, COLUMNS)[None, :]
    smallest, limit = tl.full((1, 1), 1e-12, dtype), tl.full((1, 1), second, dtype)

    if P is not None:
        sizes, start = tl.full((ROWS, 1), 0, dtype), program * 0
        while start < width:
            part = tl.abs(load(starts + start + lane, leads & (start + lane < width)))
            if P == INFINITY:
                # tl.max passes over NaN.
                nans = tl.sum(tl.where(part == part, 0.0, part), 1, keep_dims=True)
                sizes = tl.maximum(sizes, tl.max(part, 1, keep_dims=True) + nans, tl.PropagateNan.ALL)
            else:
                sizes += tl.sum(power(part, P), 1, keep_dims=True)
            start += COLUMNS
        if P == 2:
            sizes = _root(sizes)
        elif P != INFINITY:
            sizes = power(sizes, 1 / P)
        sizes = _at_least(_divide(sizes, limit), smallest if CONSTRAINT == "unit_norm" else 1.0)
        tl.debug_barrier()

    start = program * 0
    while start < width:
        mask = leads & (start + lane < width)
        values = load(starts + start + lane, mask)
        if P is not None:
            values = _divide(values, sizes)
        elif CONSTRAINT == "clamp":
            values = tl.where(values > limit, limit, _at_least(values, tl.full((1, 1), first, dtype)))
        else:
            real, imaginary = split_complex(values)
            moduli = _at_least(_root(real * real + imaginary * imaginary), smallest)
            values = join_complex(_divide(real, moduli), _divide(imaginary, moduli))
        tl.store(starts + start + lane, values, mask)
        start += COLUMNS


def constrain_rows(table: Tensor, ids: Tensor | None, constraint: str, first: float, second: float) -> None:
    runs, p = _runs(table, ids), first if constraint.endswith("norm") else None
    launch(
        constrain_kernel,
        blocks(runs.count, _TILE.rows),
        _TILE,
        table,
        *(Operand(table, table.stride(0)), runs, table.shape[1], float(first), float(second)),
        *(p, constraint, _TILE.rows, _TILE.columns),
        asserts=ids is not None,
    )
