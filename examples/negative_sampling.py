"""Train RotatE on UMLS with self-adversarial negative sampling (Sun et al., 2019), and evaluate it."""

import torch
from pykeen.datasets import UMLS

import kge_kernels as kk


def main(epochs: int = 30, embedding_dim: int = 128, negatives: int = 32) -> float:
    torch.manual_seed(0)
    data = UMLS()
    assert data.validation is not None
    train, valid, test = (part.mapped_triples for part in (data.training, data.validation, data.testing))
    # With sparse gradients, a step's work does not grow with the number of entities.
    model = kk.models.RotatE(data.num_entities, data.num_relations, embedding_dim, sparse=True)
    optimizer = kk.optim.SparseAdam(model.parameters(), lr=0.03)
    known = kk.KnownTriples(train)

    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(256):
            others = torch.randint(model.num_entities, (len(batch), negatives))
            loss = kk.losses.negative_sampling(
                model, batch, others, "both", "adversarial", margin=6, known=known
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model.post_parameter_update()

    metrics = kk.evaluate(model, test, known=torch.cat([train, valid]))
    print(metrics)
    return metrics.mrr


if __name__ == "__main__":
    main()
