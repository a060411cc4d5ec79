"""The table of jobs: what each runs, on how much, and its targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.sides import Side, Unsupported

CANDIDATES = 256
TOP_K = 10

Run = Callable[[], Any]
Prepare = Callable[[Side, Tensor], Run]


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    prepare: Prepare
    """Makes the inputs for some triples, untimed, and returns the call to time."""
    size: int | None
    """Triples per call; None is the whole test set."""
    targets: dict[str, float]
    """The speed-up to reach over each peer on the CPU."""
    sweeps: tuple[str, ...] = ("tail",)
    """The sides on which each triple meets every entity."""
    candidates: int = 0
    trains: bool = False
    small_graph: bool = False


def _rank(side: Side, triples: Tensor) -> Run:
    return lambda: side.rank(triples)


def _score_t(side: Side, triples: Tensor) -> Run:
    hr = triples[:, :2].contiguous()
    return lambda: side.score_t(hr)


def _score_h(side: Side, triples: Tensor) -> Run:
    rt = triples[:, 1:].contiguous()
    return lambda: side.score_h(rt)


def _gathered(side: Side, h: Tensor | None, r: Tensor, t: Tensor | None) -> tuple[list[Any], list[Tensor]]:
    """What a module gets for these ids (None: all entities), and the same as one list of leaves."""
    source, leaves = side.source, list[Tensor]()
    entities = source.entity_representations
    if entities[0].is_complex and side.parameters[0].itemsize < 4:
        raise Unsupported("a module takes complex tensors, which have no 16-bit form")

    def gather(tables: Any, ids: Tensor | None) -> Any:
        with torch.no_grad():
            rows = [table(None)[None] if ids is None else table(ids) for table in tables]
        tensors = tuple(x.detach().requires_grad_() for x in rows)
        leaves.extend(tensors)
        return tensors[0] if len(tensors) == 1 else tensors

    return [
        gather([entities[i] for i in source.interaction.head_indices], h),
        gather(source.relation_representations, r),
        gather([entities[i] for i in source.interaction.tail_indices], t),
    ], leaves


def _module(target: str) -> Prepare:
    def prepare(side: Side, triples: Tensor) -> Run:
        h, r, t = triples.T[..., None]
        operands, _ = _gathered(side, None if target == "head" else h, r, None if target == "tail" else t)
        return lambda: side.interaction(*operands, target=target)

    return prepare


def _with_gradients(call: Run, leaves: list[Tensor]) -> Run:
    """The result, and the gradients of the gathered heads and tails."""

    def run() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        return [call(), leaves[0].grad, leaves[-1].grad]

    return run


def _module_pairs(sampled: bool) -> Prepare:
    def prepare(side: Side, triples: Tensor) -> Run:
        h, r, t = triples.T[..., None]
        t = _sampled_tails(side, triples) if sampled else t
        operands, leaves = _gathered(side, h, r, t)
        run = _with_backward(lambda: side.interaction(*operands, target=None), triples, t.shape[1])
        return _with_gradients(run, leaves)

    return prepare


def _module_loss(side: Side, triples: Tensor) -> Run:
    h, r, t = triples.T[..., None]
    (heads, relations, tails), leaves = _gathered(side, h, r, None)
    return _with_gradients(lambda: side.interaction_cross_entropy(heads, relations, tails, t[:, 0]), leaves)


def _with_backward(score: Callable[[], Tensor], triples: Tensor, width: int) -> Run:
    # A real loss gives each score its own gradient; that of a sum would be one broadcast number.
    grad = torch.randn(len(triples), width, generator=torch.Generator().manual_seed(0)).to(triples.device)

    def run() -> Tensor:
        scores = score()
        scores.backward(grad.to(scores.dtype))
        return scores

    return run


def _triples(side: Side, triples: Tensor) -> Run:
    return _with_backward(lambda: side.score_hrt(triples), triples, 1)


def _sampled_tails(side: Side, triples: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    tails = torch.randint(side.source.num_entities, (len(triples), CANDIDATES), generator=generator)
    return tails.to(triples.device)


def _candidates(side: Side, triples: Tensor) -> Run:
    hr, tails = triples[:, :2].contiguous(), _sampled_tails(side, triples)
    return _with_backward(lambda: side.score_t(hr, tails), triples, CANDIDATES)


def _topk(side: Side, triples: Tensor) -> Run:
    hr = triples[:, :2].contiguous()
    return lambda: side.topk(hr, min(TOP_K, side.source.num_entities))


def _loss(side: Side, triples: Tensor) -> Run:
    return lambda: side.cross_entropy(triples)


def _training(
    name: str, title: str, prepare: Prepare, size: int, targets: dict[str, float], candidates: int = 0
) -> Job:
    """Without ``candidates`` of its own, each triple meets every tail."""
    sweeps = () if candidates else ("tail",)
    return Job(
        name, f"{title}, forward and backward", prepare, size, targets, sweeps, candidates, trains=True
    )


_small = partial(replace, small_graph=True)
_SMALL, _SAMPLED = "a Nations-sized graph", f"{CANDIDATES} sampled candidates"
_BOTH = ("head", "tail")
_SCORING = {"expert": 1.5, "pykeen": 2}
_NEVER_SLOWER = {"pykeen": 1.0}

JOBS = {
    job.name: job
    for job in [
        Job("rank", "Filtered ranking, both sides", _rank, None, {"expert": 2, "pykeen": 30}, _BOTH),
        Job("score_t", "score_t through the model", _score_t, 256, _SCORING),
        Job("score_h", "score_h through the model", _score_h, 256, _SCORING, ("head",)),
        Job("module_t", "All tails through the module", _module("tail"), 256, _SCORING),
        Job("module_h", "All heads through the module", _module("head"), 256, _SCORING, ("head",)),
        _training("triples", "Triples", _triples, 8192, {"expert": 2, "pykeen": 3}, candidates=1),
        _training("candidates", _SAMPLED, _candidates, 512, {"expert": 4, "pykeen": 10}, CANDIDATES),
        Job("topk", f"Top-{TOP_K} tails", _topk, 1024, {"expert": 2, "faiss": 2}),
        _training("loss", "1-vs-all cross-entropy", _loss, 512, {"expert": 2, "pykeen": 4}),
        Job("one_query", "One query", _score_t, 1, _NEVER_SLOWER),
        _small(Job("small_rank", f"Ranking {_SMALL}", _rank, None, _NEVER_SLOWER, _BOTH)),
        _small(
            _training("small_triples", f"Triples of {_SMALL}", _triples, 256, _NEVER_SLOWER, candidates=1)
        ),
    ]
}

#: The same jobs on tensors that the caller has gathered.
MODULE_JOBS = {
    "score_t": JOBS["module_t"],
    "score_h": JOBS["module_h"],
    "triples": replace(JOBS["triples"], name="module_triples", prepare=_module_pairs(False)),
    "candidates": replace(JOBS["candidates"], name="module_candidates", prepare=_module_pairs(True)),
    "loss": replace(JOBS["loss"], name="module_loss", prepare=_module_loss),
}


def bind(job: Job, side: Side, triples: Tensor) -> Run:
    """The job's call, from no gradients to fresh ones, and finished on the device when it returns."""
    call = job.prepare(side, triples)

    def afresh() -> Any:
        if job.trains:
            clear_gradients(side)
        with side.context(), torch.set_grad_enabled(job.trains):
            return call()

    launch = side.launcher(afresh)

    def run() -> Any:
        result = launch()
        if not triples.is_cpu:
            torch.accelerator.synchronize()
        return result

    return run


def clear_gradients(side: Side) -> None:
    for parameter in side.parameters:
        parameter.grad = None
