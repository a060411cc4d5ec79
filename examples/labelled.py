"""From a file of labelled triples to the saved best model: ``python -m examples.labelled triples.tsv``."""

import math
import sys

import pandas as pd
import torch
from pykeen.datasets.umls import UMLS_TRAIN_PATH

import kge_kernels as kk


def main(path: str = str(UMLS_TRAIN_PATH), out: str = "model.pt", epochs: int = 20) -> float:
    labels = pd.read_csv(path, sep="\t", header=None, dtype=str, na_filter=False, quoting=3).drop_duplicates()
    ends, entities = pd.factorize(labels[[0, 2]].to_numpy().ravel())
    kinds, relations = pd.factorize(labels[1])
    triples = torch.stack([torch.tensor(ids) for ids in (ends[::2], kinds, ends[1::2])], dim=1)
    valid, train = triples[torch.randperm(len(triples))].tensor_split([math.ceil(len(triples) / 20)])

    sizes = len(entities), len(relations), 128
    model = kk.models.ComplEx(
        *sizes, inverse_relations=True, sparse=True, regularizer="n3", regularizer_weight=0.02
    )
    optimizer, known, best = kk.optim.Adagrad(model.parameters(), lr=0.2), kk.KnownTriples(triples), 0.0
    for epoch in range(epochs):
        for batch in train[torch.randperm(len(train))].split(512):
            negatives, margin = torch.randint(len(entities), (512,)), math.log(len(entities) / 512)
            loss = kk.losses.negative_sampling(model, batch, negatives, "both", margin=margin)
            optimizer.zero_grad()
            (loss + model.penalty(batch)).backward()
            optimizer.step()
        mrr = kk.evaluate(model, valid, known).mrr
        print(f"epoch {epoch + 1}: validation MRR {mrr:.3f}")
        if mrr > best:
            best, names = mrr, {"entities": entities.tolist(), "relations": relations.tolist()}
            torch.save({"config": model.config, "weights": model.state_dict(), **names}, out)
    return best


if __name__ == "__main__":
    main(*sys.argv[1:3])  # type: ignore[arg-type]
