"""Experts for the distance models and KG2E."""

import math

import torch
from torch import Tensor

from bench.expert import sweeps
from bench.expert.base import Expert, Folded, Tables
from bench.expert.bilinear import complex_product
from bench.expert.paired import DERIVATIVES, Rows, paired, projected
from bench.expert.products import Relations, product, sampled_dots, sampled_squares
from bench.expert.sweeps import Block, Sweep, l1_formula, l2_formula, squared_norms
from bench.expert.tiles import tile
from bench.expert.tricks import fused, varying


def _transe_formula(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return l1_formula(h + r, t)


class TransE(Folded):
    metric = "l1"

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return h[0] + r[0]

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return t[0] - r[0]

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_transe_formula, *self.rows(h, r, t))


class UM(Folded):
    metric = "l1"

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return h[0]

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return t[0]

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(l1_formula, *self.rows(h, r, t))


def _rotate_formula(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return l2_formula(complex_product(h, r), t)


class RotatE(Folded):
    metric = "l2"

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return complex_product(h[0], r[0])

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return complex_product(t[0], r[0], conjugate=True)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_rotate_formula, *self.rows(h, r, t))


def _scaled_l1(query: Tensor, scale: Tensor, entity: Tensor) -> Tensor:
    return l1_formula(query, scale * entity)


def _pairre_formula(h: Tensor, head_scale: Tensor, tail_scale: Tensor, t: Tensor) -> Tensor:
    return l1_formula(_unit(h) * head_scale, _unit(t) * tail_scale)


def _unit(x: Tensor) -> Tensor:
    return x * x.square().sum(-1, keepdim=True).rsqrt()


_unit_table = fused(_unit)


class PairRE(Expert):
    def entity_tables(self) -> Tables:
        return [_unit_table(self.entities[0])]

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return sweeps.elementwise(_scaled_l1, [h[0] * r[0], r[1]], table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return sweeps.elementwise(_scaled_l1, [t[0] * r[1], r[0]], table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_pairre_formula, *self.rows(h, r, t))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        return paired(_scaled_l1, h[0] * r[0], r[1], Rows(table[0], ids))


def _onto_plane(x: Tensor, normal: Tensor) -> Tensor:
    return x - (x * normal).sum(-1, keepdim=True) * normal


def _transh_formula(h: Tensor, normal: Tensor, shift: Tensor, t: Tensor) -> Tensor:
    return l2_formula(_onto_plane(h - t, normal), -shift)


@fused
def _transh_scores(dots: Tensor, along: Tensor, row: Tensor, weight: Tensor) -> Tensor:
    return dots + weight[:, None] * along[row].square()


def _relation_ids(r: Relations) -> Tensor:
    return torch.arange(len(r.tables[0]), device=r.tables[0].device) if r.ids is None else r.ids


class TransH(Expert):
    """The expanded square: one dot per query, and one per relation."""

    def _sweep(self, entity: Tensor, r: Relations, sign: int, table: Tensor) -> Sweep:
        def block(query: Tensor, normal: Tensor, ids: Tensor, table: Tensor, bias: Tensor) -> Block:
            along, row = sweeps.relation_dots(normal, ids, table)
            dots = product(2 * _onto_plane(query, normal), table, bias)
            raw = _transh_scores(*map(varying, (dots, along, row, 2 - normal.square().sum(1))))
            return Block(raw, lambda raw: sweeps.negative_root(raw, query))

        normal = r[0]
        query = _onto_plane(entity, normal) + sign * r[1]
        return sweeps.in_blocks(block, [query, normal, _relation_ids(r)], [table, -squared_norms(table)])

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(h[0], r, 1, table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(t[0], r, -1, table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_transh_formula, *self.rows(h, r, t))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        normal = r[0]
        query, along = _onto_plane(h[0], normal) + r[1], sampled_dots(normal, table[0], ids)
        correction = along * (2 * _amount(query, normal) + along * (_amount(normal, normal) - 2))
        return -(sampled_squares(query, table[0], ids) + correction).sqrt()


def _transd_project(x: Tensor, amount: Tensor, direction: Tensor) -> Tensor:
    x = x + amount * direction
    return x * x.square().sum(-1, keepdim=True).clamp_min(1).rsqrt()


def _amount(x: Tensor, projector: Tensor) -> Tensor:
    return (x * projector).sum(-1, keepdim=True)


@fused
def _entity_terms(table: Tensor, projectors: Tensor) -> tuple[Tensor, Tensor]:
    return (table * projectors).sum(1), table.square().sum(1)


def _transd_formula(h: Tensor, hp: Tensor, shift: Tensor, direction: Tensor, t: Tensor, tp: Tensor) -> Tensor:
    query = _transd_project(h, _amount(h, hp), direction) + shift
    return -(query - _transd_project(t, _amount(t, tp), direction)).square().sum(2)


@fused
def _transd_scores(
    dots: Tensor,
    along: Tensor,
    row: Tensor | slice,
    query: Tensor,
    direction: Tensor,
    amount: Tensor,
    norms: Tensor,
) -> Tensor:
    squared = norms + amount * (2 * along[row] + amount * _amount(direction, direction))
    dots = dots + amount * _amount(query, direction)
    return 2 * dots * squared.clamp_min(1).rsqrt() - squared.clamp_max(1) - _amount(query, query)


class TransD(Expert):
    """The expanded square: one dot per query, and one per relation."""

    def _query(self, entity: Tables, r: Relations, sign: int) -> list[Tensor]:
        direction = r[1]
        return [_transd_project(entity[0], _amount(*entity), direction) + sign * r[0], direction]

    def _sweep(self, entity: Tables, r: Relations, sign: int, table: Tables) -> Sweep:
        def block(query: Tensor, direction: Tensor, ids: Tensor, table: Tensor, *per_entity: Tensor) -> Block:
            along, row = sweeps.relation_dots(direction, ids, table)
            per_query = map(varying, (product(query, table), along, row, query, direction))
            return Block(_transd_scores(*per_query, *per_entity))

        shared = [table[0], *_entity_terms(*table)]
        return sweeps.in_blocks(block, [*self._query(entity, r, sign), _relation_ids(r)], shared)

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(h, r, 1, table)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(t, r, -1, table)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_transd_formula, *self.rows(h, r, t))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query, direction = self._query(h, r, 1)
        dots, along = (sampled_dots(x, table[0], ids) for x in (query, direction))
        per_entity = (x.index_select(0, ids.flatten()).view_as(ids) for x in _entity_terms(*table))
        return _transd_scores(dots, along, slice(None), query, direction, *per_entity)


class SE(Expert):
    def _sweep(self, entity: Tensor, r: Relations, given: int, table: Tensor) -> Sweep:
        def group(query: Tensor, matrix: Tensor, table: Tensor) -> Sweep:
            return sweeps.elementwise(l1_formula, [query], product(table, matrix))

        query = r.matmul(entity, r.tables[given].mT)
        return sweeps.per_relation(group, query, Relations([r.tables[1 - given]], r.ids), [table])

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(h[0], r, 0, table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(t[0], r, 1, table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        sides = zip(self.heads_and_tails(h, t).chunk(2), self.relations, strict=True)
        return paired(l1_formula, *(Relations([], r[:, 0]).matmul(x, matrices.mT) for x, matrices in sides))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query = r.matmul(h[0], r.tables[0].mT)
        return projected(l1_formula, query, r.tables[1], _relation_ids(r), Rows(table[0], ids))


def _clamp_l1(x: Tensor) -> Tensor:
    return x * x.abs().sum(-1, keepdim=True).clamp_min(1).reciprocal()


_clamp_table = fused(_clamp_l1)


def _transr_candidates(query: Tensor, t: Tensor) -> Tensor:
    return l1_formula(query, _clamp_l1(t))


def _transr_formula(h: Tensor, shift: Tensor, t: Tensor) -> Tensor:
    return _transr_candidates(_clamp_l1(h) + shift, t)


class TransR(Expert):
    def _query(self, entity: Tensor, r: Relations, sign: int) -> Tensor:
        return _clamp_l1(r.matmul(entity, r.tables[1])) + sign * r[0]

    def _sweep(self, query: Tensor, r: Relations, table: Tensor) -> Sweep:
        def group(query: Tensor, matrix: Tensor, table: Tensor) -> Sweep:
            return sweeps.elementwise(l1_formula, [query], _clamp_table(product(table, matrix.T)))

        return sweeps.per_relation(group, query, Relations(r.tables[1:], r.ids), [table])

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(self._query(h[0], r, 1), r, table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(self._query(t[0], r, -1), r, table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        shifts, matrices = self.relations
        head, tail = Relations([], r[:, 0].repeat(2)).matmul(self.heads_and_tails(h, t), matrices).chunk(2)
        return paired(_transr_formula, head, Rows(shifts, r), tail)

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query = self._query(h[0], r, 1)
        return projected(_transr_candidates, query, r.tables[1].mT, _relation_ids(r), Rows(table[0], ids))


def _half_log_volume(a: Tensor, b: Tensor) -> Tensor:
    """``sum(log(a + b)) / 2``, with a logarithm per several factors: variances lie in [0.05, 5]."""
    factors = max(n for n in range(1, 11 if a.dtype != torch.float16 else 5) if a.shape[2] % n == 0)
    parts = [x + y for x, y in zip(a.chunk(factors, 2), b.chunk(factors, 2), strict=True)]
    return math.prod(parts[1:], start=parts[0]).log().sum(2) / 2


def _log_volume_derivative(grad: Tensor, a: Tensor, b: Tensor) -> Tables:
    terms = grad[..., None] / 2 / (a + b)
    return [terms.sum_to_size(a.shape), terms.sum_to_size(b.shape)]


DERIVATIVES[_half_log_volume] = _log_volume_derivative


def _kg2e_formula(h: Tensor, h_var: Tensor, r: Tensor, precision: Tensor, t: Tensor, t_var: Tensor) -> Tensor:
    """The negative KL divergence, less its terms in the relation alone."""
    return _half_log_volume(h_var, t_var) - (precision * ((h - r - t).square() + h_var + t_var)).sum(2) / 2


def _moments(table: Tables) -> Tensor:
    return table[1].addcmul(table[0], table[0])


def _relation_term(variance: Tensor) -> Tensor:
    return (1 - variance.log()).sum(1, keepdim=True) / 2


class KG2E(Expert):
    """KL divergence. All but the log-determinant is one dot product."""

    def _fold(self, centre: Tensor, variance: Tensor, r: Relations) -> Tables:
        precision = r.gather(r.tables[1].reciprocal())
        offset = r.gather(_relation_term(r.tables[1])) - _amount(precision, centre.square() + variance) / 2
        return [centre, variance, precision, offset]

    def _sweep(self, centre: Tensor, variance: Tensor, r: Relations, table: Tables) -> Sweep:
        *queries, offset = self._fold(centre, variance, r)
        lanes = sweeps.lanes_if_worthwhile(variance, table[1])

        def block(*operands: Tensor) -> Block:
            centre, variance, precision, means, variances, moments = operands
            raw = product(centre * precision, means).add_(product(precision / -2, moments))
            return Block(raw.add_(tile(_half_log_volume, [variance], [], variances, lanes)))

        return sweeps.in_blocks(block, queries, [*table, _moments(table)]).shifted(offset)

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(h[0] - r[0], h[1], r, table)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(t[0] + r[0], t[1], r, table)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        operands, variances = self.rows(h, r, t), self.relations[1]
        operands[3] = Rows(variances.reciprocal(), r)
        return paired(_kg2e_formula, *operands) + _relation_term(variances).index_select(0, r[:, 0])

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        centre, variance, precision, offset = self._fold(h[0] - r[0], h[1], r)
        spread = sampled_dots(centre * precision, table[0], ids) - sampled_dots(
            precision / 2, _moments(table), ids
        )
        return paired(_half_log_volume, variance, Rows(table[1], ids)) + spread + offset
