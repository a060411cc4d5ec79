"""The machine's limits, and the least time that they allow a job."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.cases import Case
from bench.jobs import Job
from bench.measure import seconds

# A table above this size outgrows the caches, so that sweeping it is bound by memory.
BEYOND_CACHE = 2**28


@dataclass(frozen=True)
class Limits:
    flops: float
    bandwidth: float
    """Bytes read plus bytes written, per second."""


def measure(device: torch.device, dtype: torch.dtype) -> Limits:
    def best(run: Callable[[], Any]) -> float:
        def finished() -> None:
            run()
            if device.type != "cpu":
                torch.accelerator.synchronize()

        finished()
        return seconds(finished, enough=0.1)

    source = torch.ones(BEYOND_CACHE * (1 if device.type == "cpu" else 8), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * len(source) / best(lambda: target.copy_(source))
    if device.type == "cpu":
        from kge_kernels import cpu

        return Limits(max(cpu.fma_peak() for _ in range(3)), bandwidth)
    matrix = torch.randn(8192, 8192, device=device, dtype=dtype)
    return Limits(2 * len(matrix) ** 3 / best(lambda: matrix @ matrix), bandwidth)


def multiply_adds(case: Case, job: Job, dim: int, num_entities: int, triples: Tensor, sharing: bool) -> float:
    """The least arithmetic in a job's pairs and relation matrices. Folds, FFTs and convolutions are free."""
    pair, projection = case.width * dim, case.projection(dim)
    work = len(triples) * job.candidates * (pair + projection * case.projects_tails)
    if case.has_matrices:
        work += len(triples) * pair * dim
    for target in job.sweeps:
        queries, relations = len(triples), len(triples[:, 1].unique())
        if sharing and job.name.endswith("rank"):
            queries = len((triples[:, :2] if target == "tail" else triples[:, 1:]).unique(dim=0))
        work += num_entities * (
            queries * pair + relations * projection * (target == "head" or case.projects_tails)
        )
    return work * (3 if job.trains else 1)


def layer_multiply_adds(case: Case, job: Job, dim: int, num_entities: int, triples: Tensor) -> float:
    """The least arithmetic in shared weights: they act once on each distinct entity, relation or query."""

    def distinct(*columns: int) -> int:
        return len(triples[:, columns].unique(dim=0))

    layers, heads, relations, tails = case.layers(dim), distinct(0), distinct(1), float(distinct(2))
    if job.candidates > 1:
        # So many distinct entities are expected among uniform draws.
        tails = num_entities * -math.expm1(-len(triples) * job.candidates / num_entities)
    work = relations * layers.relation
    work += (num_entities if "head" in job.sweeps else heads) * layers.head
    work += (num_entities if "tail" in job.sweeps else tails) * layers.tail
    if layers.core:
        # One matrix for a relation serves both sides.
        known = [{"tail": 0, "head": 2}[target] for target in job.sweeps or ["tail"]]
        work += min(relations, *map(distinct, known)) * layers.core
        work += sum(distinct(entity, 1) for entity in known) * layers.query
    elif "head" not in job.sweeps:
        # With a sweep of heads, each query is among the projected candidates already.
        work += distinct(0, 1) * layers.query
    return work * (3 if job.trains else 1)


def traffic(job: Job, model: Any) -> int:
    """The least bytes that a job moves: it writes dense gradients, and reads a table that no cache holds."""
    entities, everything = (
        sum(p.nbytes for p in x.parameters()) for x in (model.entity_representations, model)
    )
    return everything * job.trains + entities * (bool(job.sweeps) and entities > BEYOND_CACHE)
