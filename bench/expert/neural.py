"""Experts for the models with hidden layers, in eval mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench.expert import sweeps
from bench.expert.base import Expert, Folded, Tables, dot_formula, on_distinct
from bench.expert.bilinear import norm_as_affine
from bench.expert.paired import DERIVATIVES, Rows, paired
from bench.expert.products import Relations, product, sampled_dots
from bench.expert.sweeps import Block, Sweep
from bench.expert.tricks import chunk_elements, fused, varying


def _proje_formula(h: Tensor, scale: Tensor, shift: Tensor, t: Tensor) -> Tensor:
    return ((2 * torch.sigmoid(2 * (h * scale + shift)) - 1) * t).sum(2)


def _proje_heads(t: Tensor, relation: Tensor, entity: Tensor) -> Tensor:
    return (t * _tanh_of_sum(relation, entity)).sum(2)


def _tanh_of_sum(a: Tensor, b: Tensor) -> Tensor:
    """``tanh(x + y)`` from ``tanh(x)`` and ``tanh(y)``."""
    return (a + b) / (1 + a * b)


_tanh_table = fused(_tanh_of_sum)


class ProjE(Folded):
    def _shift(self, relation: Tensor) -> Tensor:
        return relation * self.layers.d_r + self.layers.b_c

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return torch.tanh(h[0] * self.layers.d_e + self._shift(r[0]))

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return sweeps.dot(self.tail_query(h, r), table[0]).shifted(self.layers.b_p)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        def group(query: Tensor, relation: Tensor, table: Tensor) -> Sweep:
            if len(query) == 1:
                return sweeps.elementwise(_proje_heads, [query, relation[None]], table)
            return sweeps.dot(query, _tanh_table(relation, table))

        relations = Relations([self._shift(r.tables[0]).tanh()], r.ids)
        entities = (table[0] * self.layers.d_e).tanh_()
        return sweeps.per_relation(group, t[0], relations, [entities]).shifted(self.layers.b_p)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        head, _, tail = self.rows(h, r, t)
        shift = Rows(self._shift(self.relations[0]), r)
        return paired(_proje_formula, head, self.layers.d_e[None], shift, tail) + self.layers.b_p

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        return super().candidates(h, r, table, ids) + self.layers.b_p


def _hidden_formula(query: Tensor, weight: Tensor, entity: Tensor) -> Tensor:
    return (weight * (query + entity).relu()).sum(2)


def _ermlp_formula(h: Tensor, r: Tensor, weight: Tensor, t: Tensor) -> Tensor:
    return _hidden_formula(h + r, weight, t)


class ERMLP(Expert):
    def _layers(self) -> tuple[Tables, Tensor, Tensor]:
        """Head, relation and tail matrices, bias, and the output weights' signs, which need no gradient."""
        hidden, output = self.layers.hidden, self.layers.hidden_to_score.weight
        size = output[0].abs()
        return list((hidden.weight * size[:, None]).chunk(3, 1)), hidden.bias * size, output.detach().sign()

    def _fold(self, entity: Tensor, r: Relations, given: int, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrices, bias, sign = self._layers()
        query = product(entity, matrices[given]) + r.gather(product(r.tables[0], matrices[1], bias))
        return query, sign, product(table, matrices[2 - given])

    def _sweep(self, query: Tensor, sign: Tensor, table: Tensor) -> Sweep:
        return sweeps.elementwise(_hidden_formula, [query], table, [sign]).shifted(
            self.layers.hidden_to_score.bias
        )

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(*self._fold(h[0], r, 0, table[0]))

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(*self._fold(t[0], r, 2, table[0]))

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        matrices, bias, sign = self._layers()
        (head,) = on_distinct(lambda rows: product(rows, matrices[0]), self.entities[0], h)
        (tail,) = on_distinct(lambda rows: product(rows, matrices[2]), self.entities[0], t)
        relation = Rows(product(self.relations[0], matrices[1], bias), r)
        return paired(_ermlp_formula, head, relation, sign, tail) + self.layers.hidden_to_score.bias

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query, sign, hidden = self._fold(h[0], r, 0, table[0])
        return paired(_hidden_formula, query, sign, Rows(hidden, ids)) + self.layers.hidden_to_score.bias


def _filters_formula(query: Tensor, slope: Tensor, weight: Tensor, entity: Tensor) -> Tensor:
    terms = weight * (query + slope * entity[:, :, None]).relu()
    # Inductor switches to a slow cascade for a sum of more than 4,096 terms.
    parts = [part.sum((2, 3)) for part in terms.split(max(1, 4096 // entity.shape[2]), 2)]
    return sum(parts[1:], parts[0])


def _filters_derivative(grad: Tensor, query: Tensor, slope: Tensor, weight: Tensor, entity: Tensor) -> Tables:
    """Two sums over the candidates give the gradients of the query and of both weights."""
    rows = entity[:, :, None]
    active = torch.where(query + slope * rows > 0, grad[..., None, None], 0)
    count, moment = active.sum(1, keepdim=True), (active * rows).sum(1, keepdim=True)
    return [
        weight * count,
        (weight * moment).sum_to_size(slope.shape),
        (query * count + slope * moment).sum_to_size(weight.shape),
        (active * (weight * slope)).sum(2).sum_to_size(entity.shape),
    ]


DERIVATIVES[_filters_formula] = _filters_derivative


def _convkb_formula(h: Tensor, r: Tensor, kernel: Tensor, bias: Tensor, weight: Tensor, t: Tensor) -> Tensor:
    a, b, c = kernel[..., None].unbind(3)
    features = a * h[:, :, None] + b * r[:, :, None] + c * t[:, :, None] + bias[..., None]
    return (weight * features.relu()).sum(2).sum(2)


class ConvKB(Expert):
    def _layers(self) -> tuple[Tensor, Tensor, Tensor]:
        kernel = self.layers.conv.weight.view(1, -1, 3)
        return kernel, self.layers.conv.bias[None], self.layers.linear.weight.view(1, kernel.shape[1], -1)

    def _fold(self, entity: Tensor, r: Relations, given: int) -> tuple[Tensor, Tensor, Tensor]:
        kernel, bias, weight = self._layers()
        taps = kernel[..., None].unbind(2)
        query = torch.addcmul(bias[..., None], taps[given], entity[:, None]).addcmul_(taps[1], r[0][:, None])
        return query, taps[2 - given].contiguous(), weight

    def _sweep(self, entity: Tensor, r: Relations, given: int, table: Tensor) -> Sweep:
        query, *constants = self._fold(entity, r, given)
        return sweeps.elementwise(_filters_formula, [query], table, constants).shifted(
            self.layers.linear.bias
        )

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return self._sweep(h[0], r, 0, table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self._sweep(t[0], r, 2, table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        head, relation, tail = self.rows(h, r, t)
        return paired(_convkb_formula, head, relation, *self._layers(), tail) + self.layers.linear.bias

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        return (
            paired(_filters_formula, *self._fold(h[0], r, 0), Rows(table[0], ids)) + self.layers.linear.bias
        )


@fused
def _relu_of_sum(a: Tensor, b: Tensor) -> Tensor:
    return (a + b).relu()


class Halves(NamedTuple):
    """The query is ``relu(mixing @ relu(a(h) + a(r)) + b(h) + b(r))``. Each function returns its a and b."""

    head: Callable[[Tensor], tuple[Tensor, Tensor]]
    relation: Callable[[Tensor], tuple[Tensor, Tensor]]
    mixing: Tensor

    def queries(self, a: Tensor, b: Tensor, r: Relations) -> Tensor:
        r = r.distinct()
        inner, outer = map(r.gather, self.relation(r.tables[0]))
        return (product(inner.add(a).relu_(), self.mixing) + outer).add_(b).relu_()

    def head_chunks(self, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [self.head(rows) for rows in h.split(chunk_elements(h) // 8 // self.mixing.shape[1])]


class TwoLayers(Folded):
    """Two layers with BatchNorm folded in. Heads then cost one product with the table per relation."""

    def halves(self) -> Halves:
        raise NotImplementedError

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        halves = self.halves()
        return halves.queries(*halves.head(h[0]), r)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        halves, r = self.halves(), r.distinct()
        parts = halves.head_chunks(table[0])

        def group(query: Tensor, inner: Tensor, outer: Tensor) -> Sweep:
            hidden = (
                product(_relu_of_sum(varying(a), inner), halves.mixing, outer).add_(b).relu_()
                for a, b in parts
            )
            return Sweep(Block, [(torch.cat([product(query, rows) for rows in hidden], 1),)])

        relations = Relations([x.contiguous() for x in halves.relation(r.tables[0])], r.ids)
        sweep = sweeps.per_relation(group, t[0], relations, [])
        return sweep if len(t) == 1 else sweep.shifted(t[1])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        halves, (used, inverse) = self.halves(), h.unique(return_inverse=True)
        head, tail = self.heads_and_tails(used[:, None], t).split([len(used), len(t)])
        a, b = (
            torch.cat(x).index_select(0, inverse[:, 0]) for x in zip(*halves.head_chunks(head), strict=True)
        )
        scores = paired(dot_formula, halves.queries(a, b, Relations(self.relations, r[:, 0])), tail)
        return scores if len(self.entities) == 1 else scores + self.entities[1][t]

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        scores = sampled_dots(self.tail_query(h, r), table[0], ids)
        return scores if len(table) == 1 else scores + table[1].index_select(0, ids.flatten()).view_as(ids)


def _with_norm(layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
    scale, shift = norm_as_affine(norm)
    return layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1)), layer.bias * scale + shift


class ERMLPE(TwoLayers):
    def halves(self) -> Halves:
        mlp = self.layers.mlp
        (first, first_bias), (second, bias) = _with_norm(mlp[1], mlp[3]), _with_norm(mlp[5], mlp[7])
        for_head, for_relation = first.chunk(2, 1)
        return Halves(
            lambda h: (product(h, for_head), h.new_zeros(len(h), 1)),
            lambda r: (product(r, for_relation, first_bias), bias.expand(len(r), -1)),
            second,
        )


class ConvE(TwoLayers):
    """Only the feature rows whose filter straddles the head's and the relation's images depend on both."""

    def halves(self) -> Halves:
        shape, images, vectors = self.layers.shape_info, self.layers.hr2d, self.layers.hr1d
        kernel, kernel_bias = _with_norm(images[2], images[3])
        linear, bias = _with_norm(vectors[0], vectors[2])
        overlap = shape.kernel_height - 1
        own = shape.image_height - overlap
        linear = linear.view(len(linear), shape.output_channels, 2 * own + overlap, -1)
        for_head, mixing, for_relation = (part.flatten(1) for part in linear.split([own, overlap, own], 2))

        def half(x: Tensor, padding: tuple[int, ...], weight: Tensor) -> tuple[Tensor, Tensor]:
            image = images[0](x.view(len(x), -1, shape.image_height, shape.image_width))
            edge = functional.pad(image[:, :, -overlap:] if padding[-1] else image[:, :, :overlap], padding)
            features = functional.conv2d(image, kernel, kernel_bias).relu_().flatten(1)
            return functional.conv2d(edge, kernel, kernel_bias / 2).flatten(1), product(
                features, weight, bias / 2
            )

        return Halves(
            lambda h: half(h, (0, 0, 0, overlap), for_head),
            lambda r: half(r, (0, 0, overlap, 0), for_relation),
            mixing,
        )

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        """For one batch of queries, splitting the layers costs more than it saves."""
        if len(h[0]) > 512:
            return super().tail_query(h, r)
        shape, (linear, _, norm, _) = self.layers.shape_info, self.layers.hr1d
        image = torch.cat(
            [x.view(len(x), -1, shape.image_height, shape.image_width) for x in (h[0], r[0])], 2
        )
        features = functional.conv2d(self.layers.hr2d[0](image), *_with_norm(*self.layers.hr2d[2:4])).relu_()
        return norm(product(features.flatten(1), linear.weight, linear.bias)).relu_()
