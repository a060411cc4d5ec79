"""``python -m bench.learning [MODEL ...]`` trains models on UMLS beside PyKEEN's, under one short recipe.

It replaces those models' rows of the table in docs/models.md.
"""

import argparse
import logging
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pykeen.models import model_resolver
from pykeen.triples import CoreTriplesFactory
from torch.nn import functional
from tqdm import tqdm

import kge_kernels as kk
from bench import graphs
from bench.graphs import Graph

DOCS = Path(__file__).parents[1] / "docs" / "models.md"
HEADER = (
    "| model | ours, valid | PyKEEN, valid | ours, test | PyKEEN, test |\n| --- | --- | --- | --- | --- |\n"
)
EPOCHS, BATCH_SIZE, LEARNING_RATE, EMBEDDING_DIM, SEEDS = 20, 128, 0.01, 32, 3
#: With its default 400 filters, PyKEEN's ConvKB would take longer than all other runs together.
SIZES: dict[str, dict[str, int]] = {"ConvKB": {"num_filters": 4}}


@cache
def umls() -> Graph:
    """With each relation's inverse as a relation of its own: every query asks for tails."""
    graph = graphs.umls()
    shift = torch.tensor([0, graph.num_relations, 0])
    splits = (torch.cat([x, x.flip(1) + shift]) for x in (graph.train, graph.valid, graph.test))
    return Graph(graph.name, graph.num_entities, 2 * graph.num_relations, *splits)


def train(model: Any, data: Graph, epochs: int) -> None:
    """Cross-entropy of each distinct (h, r) against the uniform distribution over its tails."""
    pairs, query = data.train[:, :2].unique(dim=0, return_inverse=True)
    labels = torch.zeros(len(pairs), data.num_entities).index_put_((query, data.train[:, 2]), torch.ones(()))
    labels /= labels.sum(1, keepdim=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    generator = torch.Generator().manual_seed(0)
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(pairs), generator=generator).split(BATCH_SIZE):
            loss = functional.cross_entropy(model.score_t(pairs[batch]), labels[batch])
            tails = torch.multinomial(labels[batch], 1, generator=generator)
            if isinstance(model, kk.models.Model):
                loss = loss + model.penalty(torch.cat([pairs[batch], tails], dim=1))
            else:
                loss = loss + model.collect_regularization_term()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model.post_parameter_update()


def run(name: str, ours: bool, seed: int = 0, epochs: int = EPOCHS) -> tuple[float, float]:
    """The filtered MRR on the validation and the test triples."""
    data = umls()
    arguments = {"embedding_dim": EMBEDDING_DIM, **SIZES.get(name, {})}
    if ours:
        torch.manual_seed(seed)
        cls: Any = kk.models.get_model_cls(name)
        graph = {"triples": data.train} if name == "RGCN" else {}
        model = cls(data.num_entities, data.num_relations, **arguments, **graph)
    else:
        factory = CoreTriplesFactory(data.train, data.num_entities, data.num_relations)
        model = model_resolver.make(name, arguments, triples_factory=factory, random_seed=seed)
    train(model, data, epochs)
    if not ours:
        with warnings.catch_warnings(action="ignore"):  # They are about training on, which we don't.
            model = kk.pykeen.convert(model)
    known = kk.KnownTriples(data.triples)
    valid, test = (
        float(kk.rank(model, triples, known=known).realistic.reciprocal().mean())
        for triples in (data.valid, data.test)
    )
    return valid, test


def mean_run(name: str, ours: bool) -> list[float]:
    return torch.tensor([run(name, ours, seed) for seed in range(SEEDS)]).mean(0).tolist()


def write_row(path: Path, name: str, row: str) -> None:
    before, header, rest = path.read_text().partition(HEADER)
    if not header:
        raise ValueError(f"{path} holds no table with the header {HEADER!r}")
    lines = re.split(r"^(?!\|)", rest, maxsplit=1, flags=re.MULTILINE)
    rows = [line for line in lines[0].splitlines(keepends=True) if not line.startswith(f"| {name} |")]
    path.write_text(before + header + "".join(sorted([*rows, row + "\n"], key=str.lower)) + lines[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", type=kk.models.get_model_cls, metavar="MODEL", help="default: all"
    )
    classes = parser.parse_args().models or kk.models.MODELS.values()
    names = [cls.__name__ for cls in classes if not issubclass(cls, kk.models.MultimodalModel)]
    if not names:
        parser.error("UMLS has no literals")
    logging.getLogger("pykeen").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print(HEADER, end="")
    for name in tqdm(names, disable=None, leave=False):
        (our_valid, our_test), (valid, test) = mean_run(name, ours=True), mean_run(name, ours=False)
        row = f"| {name} | {our_valid:.3f} | {valid:.3f} | {our_test:.3f} | {test:.3f} |"
        tqdm.write(row)
        write_row(DOCS, name, row)


if __name__ == "__main__":
    main()
