"""Train RotatE on UMLS with self-adversarial negative sampling (Sun et al., 2019), and evaluate it."""

import torch
from pykeen.datasets import UMLS
from torch import Tensor
from torch.nn.functional import logsigmoid

import kge_kernels as kk


def self_adversarial_loss(scores: Tensor, margin: float = 6.0, temperature: float = 1.0) -> Tensor:
    """Column 0 holds the true triples' scores. The higher a negative scores, the more it weighs."""
    positive, negative = scores[:, 0], scores[:, 1:]
    weights = (temperature * negative.detach()).softmax(dim=1)
    return -(logsigmoid(margin + positive) + (weights * logsigmoid(-margin - negative)).sum(dim=1)).mean()


def main(epochs: int = 30, embedding_dim: int = 128, negatives: int = 32) -> float:
    torch.manual_seed(0)
    data = UMLS()
    assert data.validation is not None
    train, valid, test = (part.mapped_triples for part in (data.training, data.validation, data.testing))
    model = kk.models.RotatE(
        num_entities=data.num_entities, num_relations=data.num_relations, embedding_dim=embedding_dim
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, fused=True)

    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].split(256):
            heads, tails = torch.randint(model.num_entities, (2, len(batch), 1 + negatives))
            heads[:, 0], tails[:, 0] = batch[:, 0], batch[:, 2]
            # The kernels read each query's candidates from the table, without gathering them.
            scores = torch.cat([model.score_h(batch[:, 1:], heads), model.score_t(batch[:, :2], tails)])
            optimizer.zero_grad()
            self_adversarial_loss(scores).backward()
            optimizer.step()
            model.post_parameter_update()

    metrics = kk.evaluate(model, test, known=torch.cat([train, valid]))
    print(metrics)
    return metrics.mrr


if __name__ == "__main__":
    main()
