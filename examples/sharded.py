"""Train and evaluate ComplEx on UMLS, with the entities sharded across processes.

torchrun --standalone --nproc-per-node 2 -m examples.sharded [EPOCHS]
"""

import sys

import torch

# The optimiser would import this later, when its default arguments keep the process group alive. gloo's
# threads then outlive destroy_process_group, and can abort the interpreter as it exits.
import torch.distributed.nn
from pykeen.datasets import UMLS
from torch import distributed as dist

import kge_kernels as kk


def main(epochs: int = 20) -> None:
    data, process, processes = UMLS(), dist.get_rank(), dist.get_world_size()
    assert data.validation is not None
    train, valid, test = (part.mapped_triples for part in (data.training, data.validation, data.testing))

    # No process ever holds the whole table. Each draws its own entities, from a seed of its own.
    torch.manual_seed(process)
    local = kk.models.ComplEx(
        num_entities=(data.num_entities + process) // processes,
        num_relations=data.num_relations,
        embedding_dim=128,
        inverse_relations=True,
        regularizer="n3",
        regularizer_weight=0.005,
    )
    model = kk.distributed.ShardedModel(local)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    # All processes take the same batches.
    shuffling = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train), generator=shuffling)].split(256):
            tails = kk.distributed.cross_entropy(model, batch, target="tail")
            heads = kk.distributed.cross_entropy(model, batch, target="head")
            optimizer.zero_grad()
            (tails + heads + model.penalty(batch)).backward()
            optimizer.step()
            model.post_parameter_update()

    metrics = kk.distributed.evaluate(model, test, known=torch.cat([train, valid]))
    best = kk.distributed.topk(model, test[:1, :2], 3, known=train)
    if process == 0:
        print(f"{metrics}\nbest new tails of {test[0, :2].tolist()}: {best.indices[0].tolist()}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*map(int, sys.argv[1:]))
    dist.destroy_process_group()
