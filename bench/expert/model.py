"""The expert behind the same methods as a model."""

from typing import Any

import torch
from torch import Tensor

from bench.expert import bilinear, distances, jobs, neural
from bench.expert.base import Expert, Folded, Tables, dot_formula
from bench.expert.products import Relations
from bench.expert.sweeps import Sweep, l1_formula, l2_formula
from bench.expert.tricks import fused


class ExpertModel:
    def __init__(self, pykeen_model: Any) -> None:
        name = type(pykeen_model).__name__
        (formulas,) = (getattr(file, name) for file in (bilinear, distances, neural) if hasattr(file, name))
        self.formulas: Expert = formulas(pykeen_model)

    def operands(self, entities: Tensor, relations: Tensor) -> tuple[Tables, Relations, Tables]:
        tables = self.formulas.entity_tables()
        rows = [table.index_select(0, entities) for table in tables]
        return rows, Relations(self.formulas.relations, relations), tables

    def tails(self, heads: Tensor, relations: Tensor) -> Sweep:
        return self.formulas.tails(*self.operands(heads, relations))

    def heads(self, tails: Tensor, relations: Tensor) -> Sweep:
        t, r, tables = self.operands(tails, relations)
        return self.formulas.heads(r, t, tables)

    def score_hrt(self, hrt: Tensor) -> Tensor:
        return self.formulas.triples(*hrt.T.contiguous()[..., None])

    def score_t(self, hr: Tensor, tails: Tensor | None = None) -> Tensor:
        h, r = hr.T.contiguous()
        if tails is None:
            return jobs.scores(self.tails(h, r))
        return self.formulas.candidates(*self.operands(h, r), tails)

    def score_h(self, rt: Tensor) -> Tensor:
        r, t = rt.T.contiguous()
        return jobs.scores(self.heads(t, r))

    def gathered_sweep(self, h: Any, r: Any, t: Any, target: str) -> Sweep:
        """For tensors that the caller has gathered, shaped as PyKEEN passes them."""
        relations = Relations(_real(r, 1), None)
        if target == "tail":
            return self.formulas.tails(_real(h, 1), relations, _real(t, 0))
        return self.formulas.heads(relations, _real(t, 1), _real(h, 0))

    def gathered_pairs(self, h: Any, r: Any, t: Any) -> Tensor:
        """The same for each query's own tails, of a model whose fold is elementwise."""
        assert isinstance(self.formulas, Folded)
        return _pair_scores(self.formulas, _real(h, 1), _real(r, 1), *_real(t, ()))


@fused
def _pair_scores(formulas: Folded, h: Tables, r: Tables, t: Tensor) -> Tensor:
    formula = {"dot": dot_formula, "l1": l1_formula, "l2": l2_formula}[formulas.metric]
    return formula(formulas.tail_query(h, Relations(r, None))[:, None], t)


def _real(tensors: Any, unit_dim: int | tuple[()]) -> Tables:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    return [(torch.view_as_real(x).flatten(-2) if x.is_complex() else x).squeeze(unit_dim) for x in tensors]
