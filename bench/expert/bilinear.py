"""Experts for the models that are dot products on both sides, and NTN."""

import functools
from typing import Any

import torch
from torch import Tensor

from bench.expert import sweeps
from bench.expert.base import Expert, Folded, Tables, on_distinct
from bench.expert.paired import Rows, paired
from bench.expert.products import Relations, product, sampled_dots
from bench.expert.sweeps import Block, Sweep


def _trilinear(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (h * r * t).sum(2)


class DistMult(Folded):
    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return h[0] * r[0]

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return r[0] * t[0]

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_trilinear, *self.rows(h, r, t))


def complex_product(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """``a b`` or ``a conj(b)`` for interleaved vectors."""
    x, y = (v.unflatten(-1, (-1, 2)) for v in (a, b))
    if a.itemsize >= 4 and not torch.compiler.is_compiling():
        x, y = torch.view_as_complex(x), torch.view_as_complex(y)
        return torch.view_as_real(x * (y.conj() if conjugate else y)).flatten(-2)
    (p, q), (u, v) = x.unbind(-1), y.unbind(-1)
    v = -v if conjugate else v
    return torch.stack([p * u - q * v, p * v + q * u], -1).flatten(-2)


def _complex_formula(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    return (complex_product(h, r) * t).sum(2)


class ComplEx(Folded):
    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return complex_product(h[0], r[0])

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return complex_product(t[0], r[0], conjugate=True)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_complex_formula, *self.rows(h, r, t))


@functools.cache
def _fourier(dim: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The real DFT as a matrix, real parts first, and each row's weight in the inverse."""
    spectrum = torch.fft.rfft(torch.eye(dim, dtype=torch.float64)).T
    weight = (2 - (2 * torch.arange(len(spectrum)) % dim == 0).double()) / dim
    return torch.cat([spectrum.real, spectrum.imag]).to(device, dtype), weight.repeat(2).to(device, dtype)


def _planar_formula(h: Tensor, r: Tensor, t: Tensor) -> Tensor:
    (a, b), (c, d), (e, f) = (x.chunk(2, -1) for x in (h, r, t))
    return ((a * c - b * d) * e + (a * d + b * c) * f).sum(2)


class HolE(Folded):
    """ComplEx on spectra. At these sizes a matrix product transforms faster than an FFT."""

    def _convolve(self, entity: Tensor, relation: Tensor, sign: int) -> Tensor:
        fourier, weight = _fourier(entity.shape[1], entity.dtype, entity.device)
        (a, b), (c, d) = (product(x, fourier).chunk(2, -1) for x in (entity, relation))
        return product(torch.cat([a * c - sign * b * d, b * c + sign * a * d], -1) * weight, fourier.T)

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return self._convolve(h[0], r[0], 1)

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return self._convolve(t[0], r[0], -1)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        (entities,), (relations,) = self.entities, self.relations
        fourier, weight = _fourier(entities.shape[1], entities.dtype, entities.device)
        head, tail = on_distinct(lambda rows: product(rows, fourier), entities, h, t)
        return paired(_planar_formula, head, Rows(product(relations, fourier) * weight, r), tail)


def _simple_formula(h0: Tensor, h1: Tensor, r0: Tensor, r1: Tensor, t0: Tensor, t1: Tensor) -> Tensor:
    return (h0 * r0 * t0 + h1 * r1 * t1).sum(2) / 2


class SimplE(Expert):
    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        def block(q0: Tensor, q1: Tensor, e0: Tensor, e1: Tensor) -> Block:
            return Block(product(q0, e0).add_(product(q1, e1)))

        return sweeps.in_blocks(block, [h[0] * r[0] / 2, h[1] * r[1] / 2], table)

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return self.tails(t, r, table)

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return paired(_simple_formula, *self.rows(h, r, t))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        return (sampled_dots(h[0] * r[0], table[0], ids) + sampled_dots(h[1] * r[1], table[1], ids)) / 2


class RESCAL(Folded):
    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        return r.matmul(h[0], r.tables[0])

    def head_query(self, r: Relations, t: Tables) -> Tensor:
        return r.matmul(t[0], r.tables[0].mT)


def norm_as_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and shift of a BatchNorm in eval mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


class TuckER(Folded):
    """RESCAL, once the core is contracted with each relation in use."""

    def _matrices(self, r: Relations) -> tuple[Relations, Tensor]:
        r, core = r.distinct(), self.layers.core_tensor
        if torch.is_grad_enabled():
            # Three products repay a copy of the core in the layout of a single matrix.
            matrices = product(r.tables[0], core.transpose(0, 1).flatten(1).T)
            return r, matrices.unflatten(1, (len(core), -1))
        return r, torch.bmm(r.tables[0].expand(len(core), -1, -1), core).transpose(0, 1)

    def tail_query(self, h: Tables, r: Relations) -> Tensor:
        r, matrices = self._matrices(r)
        return self.layers.head_relation_batch_norm(r.matmul(self.layers.head_batch_norm(h[0]), matrices))

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        r, matrices = self._matrices(r)
        scale, shift = norm_as_affine(self.layers.head_batch_norm)
        outer_scale, outer_shift = norm_as_affine(self.layers.head_relation_batch_norm)
        query = r.matmul(t[0] * outer_scale, matrices.mT)
        return sweeps.dot(query * scale, table[0]).shifted(query @ shift + t[0] @ outer_shift)


class NTN(Expert):
    def _tail_slices(self, h: Tensor, r: Relations) -> tuple[Tensor, Tensor, Tensor]:
        return r.matmul(h, r.tables[0]) + r[2], (r[1] * h[:, None]).sum(2) + r[3], r[4]

    def _head_slices(self, r: Relations, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tensors = r.tables[0]
        query = r.matmul(t, tensors.flatten(1, 2).mT).unflatten(1, tensors.shape[1:3])
        return query + r[1], (r[2] * t[:, None]).sum(2) + r[3], r[4]

    def tails(self, h: Tables, r: Relations, table: Tables) -> Sweep:
        return sweeps.slices(*self._tail_slices(h[0], r), table[0])

    def heads(self, r: Relations, t: Tables, table: Tables) -> Sweep:
        return sweeps.slices(*self._head_slices(r, t[0]), table[0])

    def triples(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        tensors, *others = self.relations
        head, tail = self.heads_and_tails(h, t).chunk(2)
        projected = (
            Relations([], r[:, 0]).matmul(tail, tensors.flatten(1, 2).mT).unflatten(1, tensors.shape[1:3])
        )
        return paired(_ntn_triple_formula, head, tail, projected, *(Rows(table, r) for table in others))

    def candidates(self, h: Tables, r: Relations, table: Tables, ids: Tensor) -> Tensor:
        query, bias, weight = self._tail_slices(h[0], r)
        dots = sampled_dots(query.flatten(0, 1), table[0], ids.repeat_interleave(query.shape[1], 0))
        return sweeps.tanh_layer(dots.unflatten(0, bias.shape), bias, weight)


def _ntn_triple_formula(
    h: Tensor, t: Tensor, wt: Tensor, vh: Tensor, vt: Tensor, b: Tensor, u: Tensor
) -> Tensor:
    return (u * torch.tanh(((wt + vh) * h[:, :, None] + vt * t[:, :, None]).sum(3) + b)).sum(2)
