"""Train a small model on UMLS, then answer a query in labels with tails that it was not trained on."""

import torch
from pykeen.datasets import UMLS

import kge_kernels as kk


def main(head: str = "antibiotic", relation: str = "treats", k: int = 5, epochs: int = 20) -> list[str]:
    torch.manual_seed(0)
    # For a file of your own: pykeen.triples.TriplesFactory.from_path("triples.tsv")
    graph = UMLS().training
    triples = graph.mapped_triples
    model = kk.models.ComplEx(
        num_entities=graph.num_entities, num_relations=graph.num_relations, embedding_dim=64
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(epochs):
        for batch in triples[torch.randperm(len(triples))].split(256):
            optimizer.zero_grad()
            kk.losses.cross_entropy(model, batch).backward()
            optimizer.step()

    known = kk.KnownTriples(triples)
    query = torch.tensor([[graph.entity_to_id[head], graph.relation_to_id[relation]]])
    (scores,), (tails,) = kk.topk(model, query, k, known=known)

    # Where fewer than k tails are new, the ids end in -1.
    labels = [graph.entity_id_to_label[tail] for tail in tails.tolist() if tail >= 0]
    for score, label in zip(scores.tolist(), labels, strict=False):
        print(f"{score:7.2f}  {head} {relation} {label}")
    return labels


if __name__ == "__main__":
    main()
