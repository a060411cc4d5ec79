"""``python -m bench.sparse_step`` times a ``sparse=True`` training step on tables of different sizes.

All tables see the same batches, spread over their rows, so a step touches equally many distinct rows.
"""

import argparse
import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

import kge_kernels as kk

OPTIMIZERS: dict[str, Any] = {
    "SparseAdam": torch.optim.SparseAdam,
    "Adagrad": torch.optim.Adagrad,
    "SGD": torch.optim.SGD,
}
RELATIONS, BATCH_SIZE, NEGATIVES, WARM_UP = 237, 512, 32, 3


def measure(model: kk.models.Model, optimizer: torch.optim.Optimizer, pool: int, steps: int) -> list[float]:
    """Median milliseconds of scores and penalty, of backward, of the optimiser and of the constraints."""
    generator, spread = torch.Generator().manual_seed(0), model.num_entities // pool
    times = []
    for _ in range(WARM_UP + steps):
        entities = spread * torch.randint(pool, (BATCH_SIZE, 2 + NEGATIVES), generator=generator)
        relations = torch.randint(RELATIONS, (BATCH_SIZE,), generator=generator)
        hrt = torch.stack([entities[:, 0], relations, entities[:, 1]], dim=1)
        optimizer.zero_grad()
        marks = [time.perf_counter()]
        scores = model.score_t(hrt[:, :2], entities[:, 1:])
        loss = model.penalty(hrt) - functional.log_softmax(scores, dim=1)[:, 0].mean()
        for stage in (lambda: None, loss.backward, optimizer.step, model.post_parameter_update):
            stage()
            marks.append(time.perf_counter())
        times.append([1e3 * (end - start) for start, end in pairwise(marks)])
    return [statistics.median(stage) for stage in zip(*times[WARM_UP:], strict=True)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=kk.models.get_model_cls, default="DistMult")
    parser.add_argument("--entities", type=int, nargs="+", default=[250_000, 2_500_000])
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args(argv)
    print(
        "| optimiser | entities | scores and penalty, ms | backward, ms | optimiser, ms | constraints, ms |"
    )
    print("| --- " * 6 + "|")
    for name, make in OPTIMIZERS.items():
        for count in arguments.entities:
            model = arguments.model(count, RELATIONS, arguments.dim, sparse=True)
            times = measure(
                model, make(model.parameters(), lr=0.01), min(arguments.entities), arguments.steps
            )
            print(f"| {name} | {count:,} |", *[f"{stage:.1f} |" for stage in times])


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
