"""The graph to measure on: files that the user names, or a synthetic graph with FB15k-237's shape."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pykeen.datasets import UMLS
from torch import Tensor

#: FB15k-237's.
ENTITIES, RELATIONS = 14541, 237


@dataclass(frozen=True)
class Graph:
    name: str
    num_entities: int
    num_relations: int
    train: Tensor
    valid: Tensor
    test: Tensor

    @property
    def triples(self) -> Tensor:
        return torch.cat([self.train, self.valid, self.test])


def read(folder: Path) -> Graph:
    """``train``, ``valid`` and ``test``, each ``.txt`` or ``.txt.gz``, of tab-separated labels."""
    splits = []
    for split in ("train", "valid", "test"):
        paths = sorted(folder.glob(f"{split}.txt*"))
        if not paths:
            raise FileNotFoundError(f"{folder} holds no {split}.txt or {split}.txt.gz")
        splits.append(pd.read_csv(paths[0], sep="\t", header=None, dtype=str, na_filter=False, quoting=3))
    labels = pd.concat(splits).to_numpy()
    entities, entity_labels = pd.factorize(labels[:, [0, 2]].ravel(), sort=True)
    relations, relation_labels = pd.factorize(labels[:, 1], sort=True)
    triples = torch.from_numpy(np.stack([entities[::2], relations, entities[1::2]], 1))
    parts = triples.split([len(split) for split in splits])
    return Graph(folder.resolve().name, len(entity_labels), len(relation_labels), *parts)


def synthetic(
    num_entities: int, num_relations: int, sizes: tuple[int, int, int] = (272115, 17535, 20466)
) -> Graph:
    """Power-law degrees, steeper for tails, so that hubs and long filter lists occur as in real graphs."""
    generator = torch.Generator().manual_seed(0)

    def skewed(count: int, exponent: float) -> Tensor:
        cumulative = torch.arange(1, count + 1, dtype=torch.float64).pow(-exponent).cumsum(0)
        draws = torch.rand(2 * sum(sizes), generator=generator, dtype=torch.float64) * cumulative[-1]
        return torch.randperm(count, generator=generator)[torch.searchsorted(cumulative, draws)]

    keys = (skewed(num_entities, 0.5) * num_relations + skewed(num_relations, 0.9)) * num_entities
    keys = (keys + skewed(num_entities, 0.9)).unique()
    keys = keys[torch.randperm(len(keys), generator=generator)[: sum(sizes)]]
    pairs = keys // num_entities
    triples = torch.stack([pairs // num_relations, pairs % num_relations, keys % num_entities], 1)
    # A small graph has fewer distinct triples than were asked for.
    valid, test = (max(1, len(triples) * size // sum(sizes)) for size in sizes[1:])
    return Graph(
        "synthetic", num_entities, num_relations, *triples.split([len(triples) - valid - test, valid, test])
    )


def load(folder: str | Path | None, num_entities: int = ENTITIES, num_relations: int = RELATIONS) -> Graph:
    return synthetic(num_entities, num_relations) if folder is None else read(Path(folder))


def umls() -> Graph:
    data = UMLS()
    assert data.validation is not None
    splits = (part.mapped_triples for part in (data.training, data.validation, data.testing))
    return Graph("umls", data.num_entities, data.num_relations, *splits)


def nations_sized() -> Graph:
    return synthetic(14, 55, (1592, 199, 201))
