"""Peak memory and time of ranking, top-k and the loss on a large table, and how the time scales."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kge_kernels as kk
from bench.measure import PeakMemory, seconds

RELATIONS = 16
MB = 1e6
#: Short calls are repeated for this long, and the best counts.
ENOUGH_SECONDS = 1.0


def job(name: str, model: kk.models.Model, triples: Tensor) -> Callable[[], Any]:
    known = kk.KnownTriples(triples)

    def loss() -> float:
        total = kk.losses.cross_entropy(model, triples)
        total.backward()
        model.zero_grad()
        return total.item()

    jobs: dict[str, Callable[[], Any]] = {
        "rank": lambda: kk.rank(model, triples, known=known, progress=False),
        "rank-heads": lambda: kk.rank(model, triples, "head", known, progress=False),
        "topk": lambda: kk.topk(model, triples[:, :2], 10, known=known, progress=False),
        "loss": loss,
    }
    return jobs[name]


def measure(options: argparse.Namespace, name: str, entities: int, queries: int) -> tuple[float, str]:
    """The seconds of one call, and its row of the table."""
    with options.device:
        make: Callable[..., kk.models.Model] = kk.models.get_model_cls(name)
        model = make(num_entities=entities, num_relations=RELATIONS, embedding_dim=options.dim).eval()
        triples = torch.stack([torch.randint(n, (queries,)) for n in (entities, RELATIONS, entities)], dim=1)
    tables = sum(parameter.nbytes for parameter in model.parameters())
    # A GPU compiles its kernels in the first call. On the CPU that call would hide what kernels keep.
    run = job(options.job, model, triples)
    if options.device.type != "cpu":
        run()
    with PeakMemory(options.device) as peak:
        taken = seconds(run, ENOUGH_SECONDS)
    above = "unknown" if peak.bytes is None else f"{peak.bytes / MB:,.0f}"
    return taken, f"| {name} | {entities:,} | {queries:,} | {tables / MB:,.0f} | {above} | {taken:.3g} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("--models", default="DistMult", help="names, separated by commas")
    parser.add_argument("--job", choices=["rank", "rank-heads", "topk", "loss"], default="rank")
    parser.add_argument("--entities", type=int, default=2_500_000)
    parser.add_argument("--queries", type=int, default=4096)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args(arguments)
    entities, queries = options.entities, options.queries
    if min(entities, queries) < 10:
        parser.error(f"--entities and --queries must be 10 or more, got {entities} and {queries}")
    torch.manual_seed(0)
    print(f"{options.job}, d={options.dim}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| model | entities | queries | tables, MB | peak above them, MB | seconds | full size takes |")
    print("| --- " * 7 + "|")
    for name in options.models.split(","):
        full, row = measure(options, name, entities, queries)
        print(row, "|", flush=True)
        for sizes in ((entities // 10, queries), (entities, queries // 10)):
            taken, row = measure(options, name, *sizes)
            print(row, f"{full / taken:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
