"""``python -m bench.quick_model FOLDER`` times the training of a good ComplEx-N3 on FB15k-237.

The recipe was chosen on the validation triples. ``--validate`` keeps the test triples out of such a search.
"""

import argparse
import math
import time
from typing import NamedTuple

import torch

import kge_kernels as kk
from bench import graphs
from bench.graphs import Graph


class Recipe(NamedTuple):
    dim: int = 128
    negatives: int = 512
    batch: int = 1000
    epochs: int = 12
    #: Adagrad's at the start. It falls to zero along a line.
    rate: float = 0.4
    weight: float = 0.04
    deviation: float = 0.001
    seed: int = 0


def train(graph: Graph, recipe: Recipe) -> kk.models.Model:
    torch.manual_seed(recipe.seed)
    model = kk.models.ComplEx(
        graph.num_entities,
        graph.num_relations,
        recipe.dim,
        inverse_relations=True,
        sparse=True,
        regularizer="n3",
        regularizer_weight=recipe.weight,
    )
    for table in (model.entity_embeddings, model.relation_embeddings):
        kk.init.embedding_normal_(table, recipe.deviation)
    optimizer = kk.optim.Adagrad(model.parameters(), recipe.rate)
    steps = recipe.epochs * math.ceil(len(graph.train) / recipe.batch)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    margin = math.log(graph.num_entities / recipe.negatives)
    for _ in range(recipe.epochs):
        for batch in graph.train[torch.randperm(len(graph.train))].split(recipe.batch):
            negatives = torch.randint(graph.num_entities, (recipe.negatives,))
            loss = kk.losses.negative_sampling(model, batch, negatives, "both", margin=margin)
            optimizer.zero_grad()
            (loss + model.penalty(batch)).backward()
            optimizer.step()
            scheduler.step()
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with the files train, valid and test")
    parser.add_argument("--validate", action="store_true")
    for name, default in Recipe._field_defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args(argv)
    graph, recipe = graphs.load(arguments.folder), Recipe(*[getattr(arguments, x) for x in Recipe._fields])
    start, busy = time.perf_counter(), time.process_time()
    model = train(graph, recipe)
    print(f"{recipe}: {time.perf_counter() - start:.1f} s, {time.process_time() - busy:.1f} s of CPU time")
    known = kk.KnownTriples(graph.triples)
    for split in ["valid"] if arguments.validate else ["valid", "test"]:
        print(f"{split} MRR {kk.evaluate(model, getattr(graph, split), known).mrr:.4f}")


if __name__ == "__main__":
    main()
