"""Train NTN on Kinships with the fused kernels, rank the test triples, and time PyKEEN on the same work."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pykeen.datasets import Kinships
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import NTN
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

import kge_kernels as kk

BATCH_SIZE = 256


def our_loss(model: kk.models.Model, batch: Tensor) -> Tensor:
    return kk.losses.cross_entropy(model, batch, "tail") + kk.losses.cross_entropy(model, batch, "head")


def pykeen_loss(model: NTN, batch: Tensor) -> Tensor:
    h, r, t = batch.unbind(1)
    tails, heads = model.score_t(torch.stack([h, 2 * r], 1)), model.score_t(torch.stack([t, 2 * r + 1], 1))
    return functional.cross_entropy(tails, t) + functional.cross_entropy(heads, h)


def train(
    name: str, model: Any, loss_of: Callable[[Any, Tensor], Tensor], batches: Sequence[Tensor]
) -> float:
    """Take one step for each batch, and return the seconds that took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=1.0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(batches))
    loss_of(model, batches[0]).backward()  # Starts threads and fills caches before the clock runs.
    start = time.perf_counter()
    for batch in tqdm(batches, f"Training with {name:11}", unit=" batches"):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        schedule.step()
    return time.perf_counter() - start


def best_of_three(work: Callable[[], Any]) -> tuple[Any, float]:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, min(times)


def main(epochs: int = 12, embedding_dim: int = 64) -> None:
    # PyKEEN's evaluator warns of its batch size search on every CPU run.
    logging.getLogger("torch_max_mem").setLevel(logging.ERROR)
    data = Kinships(create_inverse_triples=True)
    assert data.validation is not None
    triples, valid, test = (part.mapped_triples for part in (data.training, data.validation, data.testing))
    theirs = NTN(triples_factory=data.training, embedding_dim=embedding_dim, num_slices=4, random_seed=0)
    ours = kk.models.NTN(
        num_entities=data.num_entities,
        num_relations=data.training.real_num_relations,
        embedding_dim=embedding_dim,
        num_slices=4,
        inverse_relations=True,
    )
    # Both start from our initial weights, since PyKEEN's saturate tanh, and see the same batches.
    tables = [*theirs.entity_representations, *theirs.relation_representations]
    for table, weight in zip(tables, ours.parameters(), strict=True):
        next(table.parameters()).detach().copy_(weight.detach())
    batches = torch.cat([triples[torch.randperm(len(triples))] for _ in range(epochs)]).split(BATCH_SIZE)

    print(
        f"NTN on Kinships: d={embedding_dim}, 4 slices, {epochs} epochs of 1-vs-all cross-entropy, "
        f"threads: {torch.get_num_threads()}",
        flush=True,
    )
    training = train("kge_kernels", ours, our_loss, batches)
    metrics, ranking = best_of_three(lambda: kk.evaluate(ours, test, known=torch.cat([triples, valid])))
    their_training = train("PyKEEN", theirs, pykeen_loss, batches)
    their_metrics, their_ranking = best_of_three(
        lambda: RankBasedEvaluator().evaluate(
            theirs, test, batch_size=BATCH_SIZE, additional_filter_triples=[triples, valid], use_tqdm=False
        )
    )

    print(f"\n{'':28}{'kge_kernels':>12}{'PyKEEN':>10}{'speed-up':>10}")
    for name, value, key in (("MRR", metrics.mrr, "mrr"), ("Hits@10", metrics.hits_at(10), "hits@10")):
        print(f"{'filtered test ' + name:28}{value:12.3f}{their_metrics.get_metric(key):10.3f}")
    for name, seconds, their_seconds in (
        ("training, seconds", training, their_training),
        ("ranking, seconds, best of 3", ranking, their_ranking),
    ):
        print(f"{name:28}{seconds:12.3f}{their_seconds:10.3f}{their_seconds / seconds:9.1f}x")


if __name__ == "__main__":
    main()
