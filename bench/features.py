"""Time what has no expert, against PyKEEN: further jobs, training mode, and further models."""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from bench import accuracy, graphs, planning, tables
from bench.cases import CASES, Case
from bench.jobs import JOBS, Job, Run, bind, clear_gradients
from bench.measure import seconds
from bench.settings import Settings
from bench.sides import Side
from bench.workload import Workload

LARGE_K = 1000
#: Triples on which the two sides must agree.
CHECKED = 2


def _relations(side: Side, triples: Tensor) -> Run:
    ht = triples[:, ::2].contiguous()
    return lambda: side.model.score_r(ht)


def _large_k(side: Side, triples: Tensor) -> Run:
    hr = triples[:, :2].contiguous()
    return lambda: side.topk(hr, min(LARGE_K, side.source.num_entities))


def _binary_loss(side: Side, triples: Tensor) -> Run:
    forward = side.binary_loss(triples[:, :2].contiguous())

    def run() -> Tensor:
        loss = forward()
        loss.backward()
        return loss

    return run


FURTHER_JOBS = [
    replace(JOBS["score_t"], name="score_r", prepare=_relations),
    replace(JOBS["topk"], name=f"top-{LARGE_K}", prepare=_large_k),
    replace(JOBS["loss"], name="binary loss", prepare=_binary_loss),
]
TRAINING_JOBS = [JOBS[name] for name in ("triples", "candidates", "loss")]
#: The others have no dropout or BatchNorm by default, and so train as they evaluate.
DYNAMIC = ["ERMLPE", "ConvE", "TuckER"]
#: PyKEEN's models that we serve by ``accelerate`` alone, with 200 reals in a candidate.
FURTHER_MODELS = {
    case.name: case
    for case in [
        Case("AutoSF", "dot", 50),
        Case("BoxE", "distance", 100),
        Case("CP", "dot", 50, arguments={"rank": 4}),
        Case("CrossE", "dot"),
        Case("DistMA", "dot", std=0.07),
        Case("MuRE", "distance", std=0.07),
        Case("QuatE", "dot", 50),
        Case("TorusE", "distance"),
        Case("TransF", "dot", std=0.07),
    ]
}


def compare(workload: Workload, job: Job, ours: str, training: bool) -> str:
    """Our time and speed-up. The sides are checked in eval mode, as their dropout masks differ."""
    sides, triples = [workload.side(name) for name in (ours, "pykeen")], workload.triples(job)
    error = accuracy.relative_error(*(accuracy.outcome(job, side, triples[:CHECKED]) for side in sides))
    if not error <= accuracy.TOLERANCE["float32"]:
        raise SystemExit(f"{workload.case.name}'s {job.name} differs from PyKEEN's by {error:.2g}")
    times = []
    for side in sides:
        with side.in_mode(training):
            plan = planning.choose(job, side, triples, workload.settings)
            best = seconds(bind(job, side, plan.triples), workload.settings.budget)
        clear_gradients(side)
        times.append(plan.scale(best, len(triples)))
    return f"{tables.duration(times[0])}, {tables.speedup_text(times[1] / times[0])}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.features", description=__doc__)
    cases = CASES | FURTHER_MODELS
    parser.add_argument("--data", type=Path, help="a folder of splits; default: synthetic, like FB15k-237")
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--dim", type=int, help="default: each model's base size")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds of timed calls per side")
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "convert does not carry over")
    graph, settings = graphs.load(options.data), Settings(dim=options.dim, budget=options.budget)
    for title, names, jobs, ours in [
        ("model", list(CASES), FURTHER_JOBS, "ours"),
        ("in training mode", DYNAMIC, TRAINING_JOBS, "ours"),
        (
            "accelerated",
            list(FURTHER_MODELS),
            [JOBS["score_t"], JOBS["score_h"], *TRAINING_JOBS],
            "accelerated",
        ),
    ]:
        print(f"\n| {title} | {' | '.join(job.name for job in jobs)} |\n|" + " --- |" * (len(jobs) + 1))
        for name in filter(options.models.__contains__, names):
            workload = Workload(cases[name], graph, settings)
            cells = [compare(workload, job, ours, training=names is DYNAMIC) for job in jobs]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
