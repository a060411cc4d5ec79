"""``python -m bench.programs`` times PyKEEN's default and published training, and its other evaluations.

Both sides train through ``pipeline`` from one seed, for a few batches, and must have the same first losses.
"""

import argparse
import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pykeen.experiments
import torch
from pykeen.evaluation import LCWAEvaluationLoop, RankBasedEvaluator
from pykeen.models import DistMult
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory
from pykeen.utils import load_configuration

import kge_kernels as kk
from bench import graphs
from bench.measure import PeakMemory, seconds

DEFAULTS = ["TransE", "DistMult", "ComplEx", "RotatE", "RESCAL"]
#: PyKEEN's file of each configuration, and the training settings that are changed.
PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "TransE": ("nguyen2018_transe_fb15k237.yaml", {}),
    # Plain PyKEEN would need over 20 GB for a whole batch of RotatE, and of NodePiece.
    "RotatE": ("sun2019_rotate_fb15k237.json", {"batch_size": 256}),
    "ComplEx": ("trouillon2016_complex_fb15k.json", {}),
    "ConvE": ("dettmers2018_conve_fb15k237.json", {}),
    "TuckER": ("balazevic2019_tucker_fb15k237.json", {}),
    # PyKEEN 1.11.1 raises on this clipping, and its graph sampler takes longer than either side's step.
    "R-GCN": ("schlichtkrull2018_rgcn_fb15k.yaml", {"gradient_clipping_max_norm": None, "sampler": None}),
    "NodePiece": ("galkin2022_nodepiece_fb15k237_noancs.yaml", {"batch_size": 128}),
}
#: Adam magnifies rounding, so later losses drift apart.
COMPARED_BATCHES = 2
MRR = "both.realistic.inverse_harmonic_mean_rank"


class _Enough(Exception):
    """Ends training."""


class _Batches(TrainingCallback):
    """Notes each batch's start and loss, until those after the first have taken ``budget`` seconds."""

    def __init__(self, budget: float) -> None:
        super().__init__()
        self.budget = budget
        self.starts: list[float] = []
        self.losses: list[float] = []

    def pre_batch(self, **kwargs: Any) -> None:
        self.starts.append(perf_counter())
        if len(self.starts) > 2 and self.starts[-1] - self.starts[1] >= self.budget:
            raise _Enough

    def on_batch(self, epoch: int, batch: Any, batch_loss: float, **kwargs: Any) -> None:
        self.losses.append(batch_loss)


def configurations() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for name in DEFAULTS:
        yield name, "defaults", {"model": name}
    yield "R-GCN", "defaults, d=32", {"model": "RGCN", "model_kwargs": {"embedding_dim": 32}}
    yield "TuckER", "defaults, LCWA", {"model": "TuckER", "training_loop": "LCWA"}
    for name, (file, changes) in PUBLISHED.items():
        path = next(Path(pykeen.experiments.__file__).parent.glob(f"*/{file}"))
        settings = dict(load_configuration(path)["pipeline"])
        settings["training_kwargs"] |= changes
        # PyKEEN 1.11.1 refuses ConvE's image if all its sizes are given, and finds this one itself.
        settings["model_kwargs"].pop("embedding_width", None)
        yield name, path.stem, settings


def train(graph: graphs.Graph, settings: dict[str, Any], budget: float) -> tuple[float, int | None, Any]:
    """A batch's mean seconds, the run's peak memory, and its first losses."""
    settings, batches = copy.deepcopy(settings), _Batches(budget)
    inverse = settings.pop("dataset_kwargs", {}).get("create_inverse_triples", False)
    factory = CoreTriplesFactory(graph.train, graph.num_entities, graph.num_relations, inverse)
    settings |= {"dataset": None, "training": factory, "testing": factory, "random_seed": 0, "device": "cpu"}
    settings["training_loop_kwargs"] = {"automatic_memory_optimization": False}
    settings.setdefault("training_kwargs", {}).update(callbacks=batches, num_epochs=10**6, pin_memory=False)
    with PeakMemory(torch.device("cpu")) as peak, contextlib.suppress(_Enough):
        pipeline(**settings, use_tqdm=False)
    return float(np.diff(batches.starts[1:]).mean()), peak.bytes, batches.losses[:COMPARED_BATCHES]


def training_row(graph: graphs.Graph, settings: dict[str, Any], budget: float) -> str:
    with kk.pykeen.patch():
        patched, memory, losses = train(graph, settings, budget)
    plain, plain_memory, expected = train(graph, settings, budget)
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    sizes = ["unknown" if size is None else f"{size / 1e6:,.0f}" for size in (plain_memory, memory)]
    return f"{1e3 * plain:,.1f} | {1e3 * patched:,.1f} | {plain / patched:.1f}x | {' / '.join(sizes)}"


def evaluation_rows(graph: graphs.Graph, budget: float) -> Iterator[str]:
    """Each patched evaluation against the fused one of the same triples among all entities."""
    factory = CoreTriplesFactory(graph.test, graph.num_entities, graph.num_relations)
    model, known = (
        DistMult(triples_factory=factory, embedding_dim=200, random_seed=0),
        [graph.train, graph.valid],
    )
    few = graph.test[:1000]
    order = np.concatenate([few[:, ::2].flatten(), np.arange(graph.num_entities)])
    subset = list(dict.fromkeys(order.tolist()))[:3000]

    def evaluate(triples: torch.Tensor, **options: Any) -> Callable[[], float]:
        options |= {"additional_filter_triples": known, "use_tqdm": False}
        return lambda: RankBasedEvaluator().evaluate(model, triples, **options).get_metric(MRR)

    def loop() -> float:
        made = LCWAEvaluationLoop(factory, model=model, additional_filter_triples=known)
        return made.evaluate(use_tqdm=False).get_metric(MRR)

    restricted = evaluate(few, restrict_entities_to=subset)
    expected = restricted()
    with kk.pykeen.patch():
        np.testing.assert_allclose([restricted(), loop()], [expected, evaluate(graph.test)()], rtol=1e-4)
        for name, run, triples in (
            (f"`restrict_entities_to` {len(subset):,} entities", restricted, few),
            ("`LCWAEvaluationLoop`, made and run", loop, graph.test),
        ):
            taken, fused = seconds(run, budget), seconds(evaluate(triples), budget)
            yield f"| {name} | {len(triples):,} | {taken:.3f} | {fused:.3f} | {taken / fused:.2f} |"


def main(argv: list[str] | None = None) -> None:
    names = list(dict.fromkeys([*DEFAULTS, *PUBLISHED, "evaluation"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of splits; default: synthetic, like FB15k-237")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--budget", type=float, default=1.0, help="seconds to time each side for")
    options = parser.parse_args(argv)
    graph = graphs.load(options.data)
    print("| model | configuration | PyKEEN, ms | patched, ms | ratio | peak MB |\n" + "| --- " * 6 + "|")
    for name, label, settings in configurations():
        if name in options.only:
            print(f"| {name} | {label} | {training_row(graph, settings, options.budget)} |", flush=True)
    if "evaluation" in options.only:
        print(
            "\n| evaluation | triples | patched, s | fused among all, s | times as long |\n"
            + "| --- " * 5
            + "|"
        )
        print(*evaluation_rows(graph, options.budget), sep="\n")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    main()
