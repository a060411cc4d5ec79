"""One model on one graph: its sides, each job's triples, and the float64 results to check against."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench import accuracy, cases, limits
from bench.cases import Case
from bench.graphs import Graph
from bench.jobs import Job
from bench.settings import Settings
from bench.sides import SIDES, Expert, Side


class Workload:
    """Everything is built on first use, so a side that is not selected costs nothing."""

    def __init__(self, case: Case, graph: Graph, settings: Settings) -> None:
        self.case, self.graph, self.settings = case, graph, settings
        self.dim = settings.dim or case.dim
        self.device = torch.device(settings.device)
        self.source: Any = cases.build(case, graph, self.dim).to(self.device, getattr(torch, settings.dtype))
        self.known = graph.triples.to(self.device)
        self._sides: dict[str, Side] = {}
        self._expected: dict[tuple[str, int], list[Tensor]] = {}

    def side(self, name: str) -> Side:
        if name not in self._sides:
            self._sides[name] = SIDES[name](self.source, self.known)
        return self._sides[name]

    def triples(self, job: Job) -> Tensor:
        """The job's whole input, in random order: a prefix of it is a fair sample."""
        pool = self.graph.train if job.trains else self.graph.test
        size = job.size or len(pool)
        if self.settings.batch and size > 1 and not job.small_graph:
            size = self.settings.batch
        order = torch.randperm(max(size, len(pool)), generator=torch.Generator().manual_seed(0))
        return pool[order[:size] % len(pool)].to(self.device)

    def multiply_adds(self, job: Job, triples: Tensor) -> float:
        sharing = "sharing" in self.settings.tricks
        return limits.multiply_adds(self.case, job, self.dim, self.graph.num_entities, triples, sharing)

    @cached_property
    def reference(self) -> Side:
        """The eager expert in float64. PyKEEN is too slow for this, and is checked against it instead."""
        return Expert(copy.deepcopy(self.source).double(), self.known)

    def error(self, job: Job, side: Side, at_most: int) -> float:
        """The error on the job's first triples: as many as the reference can score in a moment."""
        triples = self.triples(job)
        cost = self.multiply_adds(job, triples[:1]) * (256 if self.case.form == "filters" else 1)
        size = min(at_most, 1024, max(1, int((2e8 if triples.is_cpu else 1e10) // cost)))
        if (job.name, size) not in self._expected:
            self._expected[job.name, size] = accuracy.outcome(job, self.reference, triples[:size])
        return accuracy.relative_error(
            accuracy.outcome(job, side, triples[:size]), self._expected[job.name, size]
        )
