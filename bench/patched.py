"""``python -m bench.patched`` times PyKEEN's own entry points, without and with ``kk.pykeen.patch()``.

Epochs are scaled up from a few batches on both sides, and PyKEEN's evaluation from a few triples.
Where a whole batch would take PyKEEN gigabytes, its time is read off the line through two smaller batches.
What an evaluation pays only once is not scaled.
"""

import argparse
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import pykeen.models
from pykeen.evaluation import RankBasedEvaluator
from pykeen.pipeline import pipeline
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory

import kge_kernels as kk
from bench import graphs
from bench.cases import CASES

MODELS = ["NTN", "RotatE", "ComplEx", "DistMult", "TransE"]
NEGATIVES, WARM_UP = 64, 2


class _Sampled(Exception):
    """Ends an epoch early."""


class _Batches(TrainingCallback):
    """Notes when each batch starts, until it has seen enough."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.starts: list[float] = []

    def pre_batch(self, **kwargs: Any) -> None:
        self.starts.append(perf_counter())
        if len(self.starts) > WARM_UP + self.count:
            raise _Sampled


def batch_seconds(model: Any, factory: Any, job: str, size: int, options: argparse.Namespace) -> float:
    """From one batch's start to the next: sampling, both passes, the optimiser and the constraints."""
    arguments = {"model": model, "triples_factory": factory, "automatic_memory_optimization": False}
    loop: Any
    if job == "slcwa":
        loop = SLCWATrainingLoop(negative_sampler_kwargs={"num_negs_per_pos": NEGATIVES}, **arguments)
    else:
        loop = LCWATrainingLoop(**arguments)
    batches = _Batches(options.batches)
    with contextlib.suppress(_Sampled):
        loop.train(factory, batch_size=size, callbacks=batches, use_tqdm=False, pin_memory=False)
    starts = batches.starts[WARM_UP:]
    return (starts[-1] - starts[0]) / (len(starts) - 1)


def epoch(model: Any, factory: Any, job: str, fits: bool, options: argparse.Namespace) -> float:
    size, small, large = options.batch_size, options.part // 4, options.part
    if fits or size <= large:
        batch = batch_seconds(model, factory, job, size, options)
    else:
        first, second = [batch_seconds(model, factory, job, part, options) for part in (small, large)]
        batch = second + (second - first) * (size - large) / (large - small)
    h, r, _ = factory.mapped_triples.unbind(1)
    instances = len(h) if job == "slcwa" else len((h * factory.num_relations + r).unique())
    return batch * instances / size


def evaluation(model: Any, graph: graphs.Graph, sample: int | None) -> float:
    """With ``sample``, only the time from the first batch to the last is scaled to all test triples."""
    evaluator: Any = RankBasedEvaluator()
    marks: list[float] = []

    def marked(method: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            marks.append(perf_counter())
            return method()

        return call

    evaluator.clear, evaluator.finalize = marked(evaluator.clear), marked(evaluator.finalize)
    known = [graph.train, graph.valid] + ([graph.test] if sample else [])
    triples, start = graph.test[:sample], perf_counter()
    evaluator.evaluate(model, triples, additional_filter_triples=known, use_tqdm=False)
    return perf_counter() - start + (marks[1] - marks[0]) * (len(graph.test) / len(triples) - 1)


def seconds(name: str, job: str, graph: graphs.Graph, patched: bool, options: argparse.Namespace) -> float:
    with kk.pykeen.patch() if patched else contextlib.nullcontext():
        if job == "nations":
            start = perf_counter()
            pipeline(dataset="Nations", model=name, random_seed=0, device="cpu", use_tqdm=False)
            return perf_counter() - start
        factory = CoreTriplesFactory(graph.train, graph.num_entities, graph.num_relations)
        arguments = {"embedding_dim": options.dim or CASES[name].dim, **CASES[name].arguments}
        loss = options.lcwa_loss if job == "lcwa" else None
        model = getattr(pykeen.models, name)(triples_factory=factory, loss=loss, random_seed=0, **arguments)
        if job == "evaluation":
            return evaluation(model, graph, None if patched else options.triples)
        # PyKEEN scores all tails with a matrix product for these two, but not for DistMult.
        fits = name in ("ComplEx", "NTN") if job == "lcwa" else not CASES[name].has_matrices
        return epoch(model, factory, job, fits or patched, options)


def main(argv: list[str] | None = None) -> None:
    jobs = ["evaluation", "slcwa", "lcwa", "nations"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of splits; default: synthetic, like FB15k-237")
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=MODELS)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--dim", type=int, help="default: that of the main benchmark")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--batches", type=int, default=10, help="training batches to time")
    parser.add_argument("--part", type=int, default=16, help="of a batch that is too large for PyKEEN")
    parser.add_argument("--triples", type=int, default=32, help="test triples that plain PyKEEN ranks")
    parser.add_argument("--pipelines", type=int, default=3, help="runs on Nations, of which the best counts")
    parser.add_argument("--lcwa-loss", default="bcewithlogits")
    options = parser.parse_args(argv)
    graph = graphs.load(options.data)
    print("| model | job | PyKEEN, s | patched, s | ratio |\n" + "| --- " * 5 + "|")
    for name in options.models:
        for job in options.jobs:
            # The first pipeline pays for imports, and the two sides differ by less than runs do.
            runs = range(options.pipelines if job == "nations" else 1)
            times = [[seconds(name, job, graph, side, options) for side in (False, True)] for _ in runs]
            plain, patched = map(min, zip(*times, strict=True))
            print(f"| {name} | {job} | {plain:.2f} | {patched:.2f} | {plain / patched:.1f} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
