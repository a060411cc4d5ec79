"""Random graphs."""

import torch

ENTITIES, RELATIONS = 37, 5
TARGETS = ["head", "relation", "tail"]


def random_triples(count, entities=ENTITIES, relations=RELATIONS):
    return torch.stack([torch.randint(n, (count,)) for n in (entities, relations, entities)], dim=1)


def awkward_triples(count, entities, relations):
    """Half the edges meet hub 0. Some repeat, some are loops; the last entity and relation have none."""
    triples = random_triples(count, entities - 1, relations - 1)
    triples[0::4, 0] = triples[1::4, 2] = 0
    triples[2::9, 2] = triples[2::9, 0]
    triples[count - count // 10 :] = triples[: count // 10].clone()
    return triples


def data_for(name, entities, relations):
    """What a model with an encoder needs besides its sizes."""
    if name == "RGCN":
        return {"triples": awkward_triples(3 * entities, entities, relations)}
    return {"literals": torch.randn(entities, 3)} if name.endswith("Literal") else {}
