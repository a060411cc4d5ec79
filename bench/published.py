"""Train three published link-prediction results again. Validation MRR picks the epoch that is tested."""

import argparse
import copy
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import kge_kernels as kk
from bench import graphs
from bench.graphs import Graph

VALIDATE_EVERY = 5


class Recipe(ABC):
    title: ClassVar[str]
    #: Filtered test MRR and Hits@10.
    published: ClassVar[tuple[float, float]]
    epochs: ClassVar[int]
    #: Validations in a row without a better MRR after which training stops.
    patience: ClassVar[int | None] = None

    model: kk.models.Model
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.ReduceLROnPlateau | None = None

    @abstractmethod
    def __init__(self, graph: Graph) -> None: ...

    @abstractmethod
    def losses(self) -> Iterator[Tensor]:
        """The loss of each batch of an epoch."""


def shuffled(examples: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    return examples[torch.randperm(len(examples))].split(batch_size)


def with_inverses(triples: Tensor) -> Tensor:
    """``(h, 2r, t)`` and ``(t, 2r + 1, h)``, for recipes whose batches mix the two directions.

    A model of twice the relations that learns these has the weights of one with ``inverse_relations``.
    """
    h, r, t = triples.unbind(1)
    return torch.cat([torch.stack([h, 2 * r, t], 1), torch.stack([t, 2 * r + 1, h], 1)])


class ComplExCoDEx(Recipe):
    """The configuration for CoDEx-S in github.com/tsafavi/codex, which LibKGE runs."""

    title, published, epochs, patience = "ComplEx, CoDEx-S", (0.465, 0.646), 400, 10

    def __init__(self, graph: Graph) -> None:
        self.triples = graph.train
        self.model = kk.models.ComplEx(
            graph.num_entities,
            graph.num_relations,
            embedding_dim=256,
            inverse_relations=True,
            entity_dropout=0.07932,
            relation_dropout=0.05644,
            regularizer=None,
        )
        for table in self.model.parameters():
            nn.init.xavier_normal_(table)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3.386e-4, fused=True)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, mode="max", factor=0.95, patience=7, threshold=1e-4
        )

    def losses(self) -> Iterator[Tensor]:
        for batch in shuffled(self.triples, 1024):
            tails = kk.losses.cross_entropy(self.model, batch, "tail")
            yield tails + kk.losses.cross_entropy(self.model, batch, "head")


class ComplExN3WN18RR(Recipe):
    """Rank 25 in the README of github.com/facebookresearch/kbc."""

    title, published, epochs = "ComplEx-N3, WN18RR", (0.44, 0.49), 100

    def __init__(self, graph: Graph) -> None:
        self.triples = with_inverses(graph.train)
        self.model = kk.models.ComplEx(
            graph.num_entities,
            2 * graph.num_relations,
            embedding_dim=25,
            regularizer="n3",
            regularizer_weight=0.1,
        )
        for table in self.model.parameters():
            nn.init.normal_(table, std=1e-3)
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.1, fused=True)

    def losses(self) -> Iterator[Tensor]:
        for batch in shuffled(self.triples, 100):
            yield kk.losses.cross_entropy(self.model, batch) + self.model.penalty(batch)


class ConvEUMLS(Recipe):
    """The defaults of github.com/TimDettmers/ConvE, but for a limit of 300 epochs in place of its 1,000.

    Its smoothing adds 1 / N to every label, where ours adds 0.1 / N.
    """

    title, published, epochs = "ConvE, UMLS", (0.94, 0.99), 300

    def __init__(self, graph: Graph) -> None:
        triples = with_inverses(graph.train)
        self.pairs, self.known = triples[:, :2].unique(dim=0), kk.KnownTriples(triples)
        self.model = model = kk.models.ConvE(
            graph.num_entities,
            2 * graph.num_relations,
            embedding_dim=200,
            input_channels=1,
            embedding_height=20,
            embedding_width=10,
            output_channels=32,
            input_dropout=0.2,
            feature_map_dropout=0.2,
            output_dropout=0.3,
        )
        for table in (model.entity_embeddings, model.relation_embeddings):
            nn.init.xavier_normal_(table.weight)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.003, fused=True)

    def losses(self) -> Iterator[Tensor]:
        for batch in shuffled(self.pairs, 128):
            # The repository leaves out the last, short batch.
            if len(batch) == 128:
                yield kk.losses.binary_cross_entropy(self.model, batch, self.known, label_smoothing=0.1)


#: By the name of the graph's folder.
RECIPES: dict[str, type[Recipe]] = {"codex-s": ComplExCoDEx, "wn18rr": ComplExN3WN18RR, "umls": ConvEUMLS}


class Run:
    """A recipe's training, which a checkpoint after each epoch lets go on exactly where it stopped."""

    def __init__(self, recipe: type[Recipe], graph: Graph, seed: int, checkpoint: Path | None) -> None:
        torch.manual_seed(seed)
        self.recipe, self.graph, self.checkpoint = recipe(graph), graph, checkpoint
        self.known, model = kk.KnownTriples(graph.triples), self.recipe.model
        config: dict[str, Any] = {"num_relations": graph.num_relations, "inverse_relations": True}
        self.evaluated = type(model)(**model.config | config)
        parts = {"model": model, "optimizer": self.recipe.optimizer, "scheduler": self.recipe.scheduler}
        self.parts: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
        self.epoch, self.seconds = 0, 0.0
        self.best: dict[str, Any] = {"mrr": 0.0, "epoch": 0, "weights": copy.deepcopy(model.state_dict())}
        if checkpoint is not None and checkpoint.exists():
            state = torch.load(checkpoint, weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
            self.epoch, self.seconds, self.best = state["epoch"], state["seconds"], state["best"]
            torch.set_rng_state(state["random"])

    def train(self, epochs: int) -> None:
        recipe = self.recipe
        while self.epoch < epochs and not self._stalled():
            start = time.perf_counter()
            for loss in recipe.losses():
                recipe.optimizer.zero_grad()
                loss.backward()
                recipe.optimizer.step()
            self.epoch += 1
            mrr = self._validate() if self.epoch % VALIDATE_EVERY == 0 else None
            self.seconds += time.perf_counter() - start
            self._save()
            validation = "" if mrr is None else f", validation MRR {mrr:.4f}"
            print(f"{recipe.title}: epoch {self.epoch}, {self.seconds:.0f} s{validation}", file=sys.stderr)

    def row(self) -> str:
        valid, test = (self._evaluate(self.best["weights"], x) for x in (self.graph.valid, self.graph.test))
        mrr, hits = self.recipe.published
        return (
            f"| {self.recipe.title} | {mrr} / {hits} | {test.mrr:.3f} / {test.hits_at(10):.3f} "
            f"| {valid.mrr:.3f} | {self.best['epoch']} of {self.epoch} | {self.seconds:.0f} s |"
        )

    def _stalled(self) -> bool:
        patience = self.recipe.patience
        return patience is not None and self.epoch - self.best["epoch"] >= patience * VALIDATE_EVERY

    def _evaluate(self, weights: dict[str, Tensor], triples: Tensor) -> kk.Evaluation:
        self.evaluated.load_state_dict(weights)
        return kk.evaluate(self.evaluated, triples, self.known, progress=False)

    def _validate(self) -> float:
        weights = self.recipe.model.state_dict()
        mrr = self._evaluate(weights, self.graph.valid).mrr
        if self.recipe.scheduler is not None:
            self.recipe.scheduler.step(mrr)
        if mrr > self.best["mrr"]:
            self.best = {"mrr": mrr, "epoch": self.epoch, "weights": copy.deepcopy(weights)}
        return mrr

    def _save(self) -> None:
        if self.checkpoint is not None:
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state.update(epoch=self.epoch, seconds=self.seconds, best=self.best, random=torch.get_rng_state())
            # A run that is stopped while it writes keeps its last checkpoint.
            unfinished = self.checkpoint.with_suffix(".part")
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, unfinished)
            unfinished.replace(self.checkpoint)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.published", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--data", type=Path, help="a folder that holds codex-s/ and wn18rr/")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--epochs", type=int, help="stop here, not where the recipe does")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.data is None and set(options.only) != {"umls"}:
        parser.error("--data is needed for every graph but UMLS, which comes with PyKEEN")
    if options.epochs is not None and options.epochs < VALIDATE_EVERY:
        parser.error(f"--epochs must reach the first validation at {VALIDATE_EVERY}, got {options.epochs}")
    try:
        data = {
            name: graphs.umls() if name == "umls" else graphs.read(options.data / name)
            for name in options.only
        }
    except FileNotFoundError as error:
        parser.error(str(error))

    print(f"Filtered MRR / Hits@10; seed {options.seed}, {torch.get_num_threads()} threads\n")
    print("| model and data | published | test | validation MRR | best epoch | wall time |")
    print("| --- " * 6 + "|", flush=True)
    for name, graph in data.items():
        checkpoint = options.checkpoints and options.checkpoints / f"{name}-seed{options.seed}.pt"
        run = Run(RECIPES[name], graph, options.seed, checkpoint)
        run.train(options.epochs or run.recipe.epochs)
        print(run.row(), flush=True)


if __name__ == "__main__":
    main()
