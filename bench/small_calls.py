"""A handful of triples on a tiny graph, on one thread: against plain PyTorch, and against PyKEEN."""

import argparse
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from pykeen.datasets import Nations
from pykeen.models import model_resolver
from torch import Tensor
from torch.nn import functional

import kge_kernels as kk

Call = Callable[[], Any]
TRIPLES, DIM, K = 8, 32, 5


def microseconds(*calls: Call, rounds: int) -> list[float]:
    """The best of several rounds, in which the sides take turns."""
    best = [math.inf] * len(calls)
    for _ in range(rounds + 1):
        for i, call in enumerate(calls):
            start = time.process_time()
            for _ in range(20):
                call()
            best[i] = min(best[i], (time.process_time() - start) / 20 * 1e6)
    return best


def with_backward(model: torch.nn.Module, loss: Callable[[], Tensor]) -> Call:
    parameters = list(model.parameters())

    def step() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        (value := loss()).backward()
        return value

    return step


def against_plain(hrt: Tensor) -> Iterator[tuple[str, bool, Call, Call]]:
    """DistMult's jobs: the name, whether it needs gradients, our call and the plain one."""
    model, hr = kk.models.DistMult(14, 55, DIM), hrt[:, :2].contiguous()
    entities, relations = model.entity_embeddings, model.relation_embeddings

    def triples() -> Tensor:
        h, r, t = hrt.unbind(1)
        return (entities(h) * relations(r) * entities(t)).sum(1, keepdim=True)

    def tails(batch: Tensor) -> Tensor:
        return (entities(batch[:, 0]) * relations(batch[:, 1])) @ entities.weight.T

    yield "score_hrt", False, lambda: model.score_hrt(hrt), triples
    yield "score_t", False, lambda: model.score_t(hr), lambda: tails(hr)
    losses = lambda: model.score_hrt(hrt).sum(), lambda: triples().sum()
    yield "triples with backward", True, with_backward(model, losses[0]), with_backward(model, losses[1])
    losses = (
        lambda: kk.losses.cross_entropy(model, hrt),
        lambda: functional.cross_entropy(tails(hrt), hrt[:, 2]),
    )
    yield (
        "1-vs-all loss with backward",
        True,
        with_backward(model, losses[0]),
        with_backward(model, losses[1]),
    )
    yield "top-k", False, lambda: kk.topk(model, hr, K).values, lambda: tails(hr).topk(K).values


def against_pykeen(name: str, data: Any, hrt: Tensor) -> Iterator[tuple[str, Call, Call]]:
    theirs: Any = model_resolver.make(
        name, triples_factory=data.training, embedding_dim=DIM, random_seed=0
    ).eval()
    theirs.post_parameter_update()
    ours: Any = kk.pykeen.convert(theirs)
    # PyKEEN's R-GCN keeps its encoded entities too.
    ours = ours.encoded() if name == "RGCN" else ours
    for method, batch in (
        ("score_hrt", hrt),
        ("score_t", hrt[:, :2]),
        ("score_h", hrt[:, 1:]),
        ("score_r", hrt[:, ::2]),
    ):
        yield method, partial(getattr(ours, method), batch), partial(getattr(theirs, method), batch)
    if name not in ("RGCN", "RotatE", "PairRE"):
        rows = theirs._get_representations(*hrt.unbind(1), mode=None)
        yield "interaction", partial(ours.interaction, *rows), partial(theirs.interaction, *rows)


def main() -> None:
    names = [name for name in kk.models.MODELS if not name.endswith("Literal")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=names, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "convert does not carry over")
    data = Nations()
    hrt = data.training.mapped_triples[::200][:TRIPLES].contiguous()
    print("DistMult: microseconds, and our speed over plain PyTorch's")
    for job, trains, ours, plain in against_plain(hrt):
        with torch.set_grad_enabled(trains):
            own, other = microseconds(ours, plain, rounds=10 * options.rounds)
            torch.testing.assert_close(ours(), plain())
        print(f"  {job:28} {own:6.1f} {other:6.1f} {other / own:5.2f}x")
    print("Microseconds, and our speed over PyKEEN's")
    with torch.no_grad():
        for name in options.models:
            cells = []
            for job, ours, theirs in against_pykeen(name, data, hrt):
                own, other = microseconds(ours, theirs, rounds=options.rounds)
                torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-4)
                cells.append(f"{job} {own:4.0f} {other:4.0f} {other / own:4.1f}x")
            print(f"  {name:9}", " | ".join(cells))


if __name__ == "__main__":
    main()
