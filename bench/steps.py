"""``python -m bench.steps`` times whole training steps, from drawing negatives to the constraints.

The sides are plain PyTorch; our scores with a loss written in torch and torch's optimisers, as version 0.1.0
trains; and ``negative_sampling`` with ``kk.optim``. Each has a process of its own, and the same weights,
batches and negatives. ``--released`` names a built checkout of 0.1.0 to run the second side.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import kge_kernels as kk

WARM_UP, MARGIN, N3_WEIGHT, LARGE = 8, 6.0, 0.05, 2_500_000


class Step(NamedTuple):
    model: str
    dim: int
    batch: int
    negatives: int
    optimizer: str
    sparse: bool

    @property
    def shared(self) -> bool:
        """Then it takes both sides, the softmax and N3; otherwise tails and the adversarial loss."""
        return self.model == "ComplEx"

    def __str__(self) -> str:
        negatives = f"{self.batch:,} x {self.negatives:,} {'shared' if self.shared else 'own'}"
        return (
            f"{self.model} d={self.dim}, {negatives}, {'sparse' if self.sparse else 'dense'} {self.optimizer}"
        )


#: TransE has the large table.
STEPS = [
    Step("TransE", 100, 512, 128, "Adagrad", True),
    Step("TransE", 100, 512, 128, "Adam", True),
    Step("ComplEx", 200, 1000, 1050, "Adagrad", False),
    Step("ComplEx", 200, 1000, 1050, "Adagrad", True),
    Step("NTN", 100, 256, 32, "Adam", False),
    Step("NTN", 100, 256, 32, "Adagrad", False),
    Step("NTN", 100, 256, 32, "Adagrad", True),
]


def adversarial(scores: Tensor) -> Tensor:
    p, n = scores[:, 0], scores[:, 1:]
    rest = (n.detach().softmax(1) * functional.logsigmoid(-MARGIN - n)).sum(1)
    return -(functional.logsigmoid(MARGIN + p) + rest).mean()


def softmax(p: Tensor, n: Tensor) -> Tensor:
    return functional.cross_entropy(torch.cat([p, n], 1), p.new_zeros(len(p), dtype=torch.int64))


def plain_loss(model: Any, hrt: Tensor, negatives: Tensor) -> Tensor:
    """It takes only the model's ``nn.Embedding`` layers, and looks each table up once."""
    h, r, t = hrt.unbind(1)
    relation = [getattr(model, name)(r) for name in model.relation_table_names]
    if negatives.ndim == 1:
        rows = model.entity_embeddings(torch.cat([h, t, negatives])).split([len(h), len(h), len(negatives)])
        zh, zt, zr = (torch.view_as_complex(x.view(len(h), -1, 2)) for x in (*rows[:2], *relation))
        for_tails, for_heads = (torch.view_as_real(q).flatten(1) for q in (zh * zr, zt * zr.conj()))
        p = (for_tails * rows[1]).sum(1, keepdim=True)
        cubes = sum((z.real.square() + z.imag.square()).pow(1.5).sum() for z in (zh, zr, zt))
        sides = softmax(p, for_tails @ rows[2].T) + softmax(p, for_heads @ rows[2].T)
        return sides / 2 + N3_WEIGHT * cubes / len(h)
    ids = torch.cat([h[:, None], t[:, None], negatives], 1)
    heads, tails = model.entity_embeddings(ids).split([1, ids.shape[1] - 1], 1)
    if len(relation) == 1:
        return adversarial(-(heads + relation[0][:, None] - tails).abs().sum(2))
    w, vh, vt, b, u = relation
    k, d = b.shape[1], heads.shape[2]
    slopes = (heads[:, None] @ w.view(-1, k, d, d)).squeeze(2) + vt.view(-1, k, d)
    offsets = (vh.view(-1, k, d) * heads).sum(2) + b
    return adversarial((torch.baddbmm(offsets[:, None], tails, slopes.mT).tanh() * u[:, None]).sum(2))


@torch.no_grad()
def plain_constraints(model: Any) -> None:
    if isinstance(model, kk.models.TransE):
        table = model.entity_embeddings.weight
        assert table.grad is not None
        ids = table.grad._indices()[0]
        rows = table.index_select(0, ids)
        table.index_copy_(0, ids, rows.div_(rows.norm(dim=1, keepdim=True)))


def scores_loss(model: Any, hrt: Tensor, negatives: Tensor) -> Tensor:
    if negatives.ndim == 2:
        return adversarial(model.score_t(hrt[:, :2], torch.cat([hrt[:, 2:], negatives], 1)))
    p, tails, heads = model(hrt), model.score_t(hrt[:, :2], negatives), model.score_h(hrt[:, 1:], negatives)
    return (softmax(p, tails) + softmax(p, heads)) / 2 + model.penalty(hrt)


def our_loss(model: Any, hrt: Tensor, negatives: Tensor) -> Tensor:
    if negatives.ndim == 2:
        return kk.losses.negative_sampling(model, hrt, negatives, loss="adversarial", margin=MARGIN)
    return kk.losses.negative_sampling(model, hrt, negatives, "both") + model.penalty(hrt)


SIDES = {"plain": plain_loss, "released": scores_loss, "ours": our_loss}


def prepare(step: Step, side: str, entities: int, relations: int) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The model, and a function that trains it on a batch."""
    torch.manual_seed(0)
    penalty = {"regularizer": "n3", "regularizer_weight": N3_WEIGHT} if step.shared else {"regularizer": None}
    model = getattr(kk.models, step.model)(entities, relations, step.dim, sparse=step.sparse, **penalty)
    name = "SparseAdam" if step.optimizer == "Adam" and (step.sparse or side == "ours") else step.optimizer
    fused = {} if step.sparse or side == "ours" else {"fused": True}
    optimizer = getattr(kk.optim if side == "ours" else torch.optim, name)(model.parameters(), 0.01, **fused)
    shape = (step.negatives,) if step.shared else (step.batch, step.negatives)

    def train(hrt: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = SIDES[side](model, hrt, torch.randint(entities, shape))
        loss.backward()
        optimizer.step()
        plain_constraints(model) if side == "plain" else model.post_parameter_update()
        return loss.detach()

    return model, train


def measure(step: Step, side: str, triples: Tensor, large: int, count: int) -> list[float]:
    """The median milliseconds; then the last loss and how far the entities have moved, to compare sides."""
    generator = torch.Generator().manual_seed(0)
    batches = triples[torch.randint(len(triples), (WARM_UP + count, step.batch), generator=generator)]
    entities, relations = int(triples[:, ::2].max()) + 1, int(triples[:, 1].max()) + 1
    if step.model == "TransE":
        entities, batches[..., ::2] = (
            large,
            torch.randint(large, batches[..., ::2].shape, generator=generator),
        )
    model, train = prepare(step, side, entities, relations)
    watched = model.entity_embeddings.weight.detach()[:20000]
    start, times = watched.clone(), []
    for batch in batches:
        before = time.perf_counter()
        loss = train(batch)
        times.append(time.perf_counter() - before)
    return [1e3 * statistics.median(times[WARM_UP:]), float(loss), float((watched - start).norm())]


def run_side(side: str, job: Path, checkout: Path) -> list[list[float]]:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-P", "-W", "ignore", __file__, "--side", side, str(job)]
    return json.loads(subprocess.check_output(command, env=environment))


def table(steps: list[Step], results: list[list[list[float]]]) -> str:
    lines = [
        "| step | plain, ms | torch's loss and optimiser, ms | ours, ms | speed-ups |",
        "| --- " * 5 + "|",
    ]
    for step, plain, released, ours in zip(steps, *results, strict=True):
        for other in (released, ours):
            # Only ours leaves out the negatives that equal the answer.
            if not all(math.isclose(a, b, rel_tol=0.02) for a, b in zip(plain[1:], other[1:], strict=True)):
                raise AssertionError(f"{step}: the sides disagree, {plain[1:]} against {other[1:]}")
        times = " | ".join(f"{side[0]:.1f}" for side in (plain, released, ours))
        lines.append(f"| {step} | {times} | {plain[0] / ours[0]:.1f}x, {released[0] / ours[0]:.1f}x |")
    return "\n".join(lines)


def main() -> None:
    # The other checkout runs this file too, and need not have the rest of bench/.
    from bench import graphs

    here = Path(__file__).parents[1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="TransE, ComplEx or NTN; default: all")
    parser.add_argument("--data", help="a folder with FB15k-237; default: a synthetic graph of its shape")
    parser.add_argument("--released", type=Path, default=here)
    parser.add_argument("--entities", type=int, default=LARGE, help="of TransE")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    steps = [step for step in STEPS if step.model in (arguments.models or step)]
    if not steps:
        parser.error(f"there is no step for {arguments.models}")
    with tempfile.TemporaryDirectory() as folder:
        job, triples = Path(folder, "job.pt"), graphs.load(arguments.data).train
        torch.save((list(map(tuple, steps)), triples, arguments.entities, arguments.steps), job)
        results = [run_side(side, job, arguments.released if side == "released" else here) for side in SIDES]
    print(table(steps, results))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        rows, *given = torch.load(sys.argv[3])
        print(json.dumps([measure(Step(*row), sys.argv[2], *given) for row in rows]))
    else:
        main()
