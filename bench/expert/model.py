"""The expert behind the same methods as a model."""

from typing import Any

import torch
from torch import Tensor

from bench.expert import bilinear, distances, jobs, neural
from bench.expert.base import Expert, Tables
from bench.expert.products import Relations
from bench.expert.sweeps import Sweep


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

    def interaction(self, h: Any, r: Any, t: Any, *, target: str) -> Tensor:
        """Scores of tensors that the caller has gathered, shaped as PyKEEN passes them."""
        relations = Relations(_real(r, 1), None)
        if target == "tail":
            return jobs.scores(self.formulas.tails(_real(h, 1), relations, _real(t, 0)))
        return jobs.scores(self.formulas.heads(relations, _real(t, 1), _real(h, 0)))


def _real(tensors: Any, unit_dim: int) -> Tables:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    return [(torch.view_as_real(x).flatten(-2) if x.is_complex() else x).squeeze(unit_dim) for x in tensors]
