"""How a side is timed within the budget: on the whole job, or on a sample that is scaled up."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench.jobs import Job, bind
from bench.measure import PeakMemory, graphs_compiled, seconds
from bench.settings import Settings
from bench.sides import Expert, Faiss, PyKEEN, Side, Unsupported

# A side runs the whole job unless that would take this many budgets.
OUR_PATIENCE = 80
PEER_PATIENCE = 5
PYKEEN_MEMORY = {"cpu": 2**31, "cuda": 2**34}
PYKEEN_SLICE = 256
PYKEEN_SEARCH_SECONDS = 0.3
# Above this, a compiled kernel's call overhead no longer matters, and it beats eager code.
EAGER_MAY_WIN = 0.005


@dataclass
class Plan:
    triples: Tensor
    seconds: float
    """A first estimate for ``triples``."""
    fixed: float = 0.0
    """The part of that time that does not grow with the batch, and so is not scaled."""
    variant: str = ""

    def scale(self, measured: float, total: int) -> float:
        fixed = min(self.fixed, measured)
        return fixed + (measured - fixed) * total / len(self.triples)


def _warm_time(job: Job, side: Side, triples: Tensor, budget: float) -> float:
    run, graphs = bind(job, side, triples), graphs_compiled()
    first = seconds(run)
    # On a GPU the first call may have compiled Triton kernels.
    settled = triples.is_cpu and graphs == graphs_compiled()
    return first if first > budget and settled else seconds(run, enough=budget / 25)


def whole_relations(triples: Tensor, size: int) -> Tensor:
    """About ``size`` triples, with their share of the relations and of the distinct queries.

    A random sample would hold few triples per relation, and so penalise grouping by relation.
    """
    if size >= len(triples):
        return triples
    rows = triples.cpu()
    columns = [
        rows[:, 1],
        rows[:, :2].unique(dim=0)[:, 1],
        rows[:, 1:].unique(dim=0)[:, 0],
        rows[:, 1].unique(),
    ]
    used = columns[-1]
    shares = np.stack([(column.bincount()[used] / len(column)).numpy() for column in columns], 1)
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(len(used)), (500, 1)), axis=1)
    logs = np.log(shares[orders].cumsum(1) * len(rows) / size)
    misfit = np.ptp(logs, axis=-1) + np.abs(logs[..., 0]) / 2
    order, last = np.unravel_index(misfit.argmin(), misfit.shape)
    return triples[torch.isin(triples[:, 1], used[orders[order, : last + 1]].to(triples.device))]


def _fit(job: Job, side: Side, triples: Tensor, budget: float, patience: float) -> Plan:
    """The whole job if it takes under ``patience`` seconds, else a sample that takes about ``budget``."""
    total = len(triples)
    # A GPU takes other kernels for a sample, and is not filled by it.
    if not job.sweeps or job.small_graph or total <= 16 or triples.is_cuda:
        return Plan(triples, _warm_time(job, side, triples, budget))
    least = triples[: side.least_batch]
    first = plan = Plan(least, _warm_time(job, side, least, budget))
    size = 16
    while True:
        sample = whole_relations(triples, size)
        plan = Plan(sample, _warm_time(job, side, sample, budget))
        slope = max(plan.seconds - first.seconds, plan.seconds / 10) / max(1, len(sample) - len(least))
        plan.fixed = max(0.0, min(first.seconds, plan.seconds) - slope * len(least))
        whole = plan.scale(plan.seconds, total)
        if whole <= patience or len(sample) == total:
            return Plan(triples, whole)
        if plan.seconds - plan.fixed > budget:
            return plan
        size = max(2 * size, min(16 * size, int(1.5 * budget / slope)))


def _plan_expert(job: Job, side: Expert, triples: Tensor, allowed: tuple[str, ...], budget: float) -> Plan:
    side.tricks = set(allowed)
    plan = _fit(job, side, triples, budget, PEER_PATIENCE * budget)
    if "compile" in allowed and plan.seconds < EAGER_MAY_WIN:
        compiled = _warm_time(job, side, plan.triples, budget)
        side.tricks.remove("compile")
        eager = _warm_time(job, side, plan.triples, budget)
        plan.seconds = min(compiled, eager)
        if compiled < eager:
            side.tricks.add("compile")
    plan.variant = "compiled" if "compile" in side.tricks else "eager"
    return plan


def _batches(job: Job, side: Side, triples: Tensor, budget: float) -> Iterator[Plan]:
    """Growing batches, until the next would take too much time or memory, or larger ones get slower."""
    size = len(triples) if job.small_graph else side.least_batch if job.sweeps else -(-len(triples) // 64)
    best = np.inf
    # Dense gradients are as large for any batch, and take as long.
    gradients = 3 * job.trains * sum(parameter.nbytes for parameter in side.parameters)
    while True:
        run = bind(job, side, triples[:size])
        with PeakMemory(triples.device) as memory:
            taken = seconds(run)
        if taken < budget:
            taken = seconds(run, enough=budget / 25)
        yield Plan(triples[:size], taken)
        # While a fixed cost is still being spread, stopping early would flatter us.
        allowed = max(budget, PYKEEN_SEARCH_SECONDS) if taken / size < best / 1.3 else budget / 2
        if not job.sweeps and taken / size < best / 2:
            allowed = np.inf
        best = min(best, taken / size)
        too_large = 4 * ((memory.bytes or 0) - gradients) > PYKEEN_MEMORY.get(triples.device.type, 2**31)
        if size == len(triples) or too_large or taken > allowed or taken / size > 1.5 * best:
            return
        size = min(len(triples), 4 * size)


def _plan_pykeen(job: Job, side: PyKEEN, triples: Tensor, budget: float) -> Plan:
    """One batch, of the size at which PyKEEN is fastest. Where even one query is huge, slices may help."""

    def fastest(slice_size: int | None) -> Plan:
        side.slice_size = slice_size
        return min(_batches(job, side, triples, budget), key=lambda plan: plan.seconds / len(plan.triples))

    try:
        plan = fastest(None)
    except RuntimeError as reason:
        if side.parameters[0].itemsize > 2:
            raise
        raise Unsupported(f"PyKEEN fails in {side.parameters[0].dtype}: {reason}") from reason
    # Over a huge table, the slices' fixed costs would outweigh all else.
    few_slices = side.source.num_entities <= 1024 * PYKEEN_SLICE
    if job.sweeps and few_slices and plan.seconds / len(plan.triples) > 0.1:
        sliced = fastest(PYKEEN_SLICE)
        if sliced.seconds / len(sliced.triples) < plan.seconds / len(plan.triples):
            sliced.variant = f"slices of {PYKEEN_SLICE}"
            return sliced
        side.slice_size = None
    return plan


def choose(job: Job, side: Side, triples: Tensor, settings: Settings) -> Plan:
    """Set ``side`` to its fastest variant, and say what to time."""
    budget = settings.budget
    if isinstance(side, Faiss):
        return _fit(job, side, triples, budget, PEER_PATIENCE * budget)
    if isinstance(side, Expert):
        return _plan_expert(job, side, triples, settings.tricks, budget)
    # Accelerated or not, PyKEEN's ranking steps hold a whole batch of scores.
    if isinstance(side, PyKEEN) and (type(side) is PyKEEN or job.size is None):
        return _plan_pykeen(job, side, triples, budget)
    return _fit(job, side, triples, budget, OUR_PATIENCE * budget)
