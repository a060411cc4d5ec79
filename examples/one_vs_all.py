"""Train ComplEx on UMLS with the 1-vs-all cross-entropy, and evaluate it."""

import torch
from pykeen.datasets import UMLS

import kge_kernels as kk


def main(epochs: int = 20, embedding_dim: int = 128) -> float:
    torch.manual_seed(0)
    data = UMLS()
    assert data.validation is not None
    train, valid, test = (part.mapped_triples for part in (data.training, data.validation, data.testing))
    model = kk.models.ComplEx(
        num_entities=data.num_entities,
        num_relations=data.num_relations,
        embedding_dim=embedding_dim,
        inverse_relations=True,
        regularizer="n3",
        regularizer_weight=0.0025,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(256):
            loss = kk.losses.cross_entropy(model, batch, target="both")
            optimizer.zero_grad()
            (loss + model.penalty(batch)).backward()
            optimizer.step()
            model.post_parameter_update()

    metrics = kk.evaluate(model, test, known=torch.cat([train, valid]))
    print(metrics)
    return metrics.mrr


if __name__ == "__main__":
    main()
