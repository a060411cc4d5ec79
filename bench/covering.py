"""A fixed sample of cells in which each pair of the factors' values comes up, unless it cannot."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from bench.cases import CASES
from bench.jobs import CANDIDATES


class Point(NamedTuple):
    job: str
    interface: str
    queries: int
    entities: int
    dim: int
    relations: int
    threads: int
    isa: str
    dtype: str


FACTORS: dict[str, tuple[Any, ...]] = {
    "job": ("rank", "score_t", "score_h", "triples", "candidates", "topk", "loss"),
    "interface": ("op", "module", "model", "accelerated", "compiled"),
    "queries": (1, 37, 4096),
    "entities": (14, 3001, 2_500_000),
    "dim": (7, 50, 333, 1000),
    "relations": (11, 1300),
    "threads": (1, 2),
    "isa": ("best", "avx2"),
    "dtype": ("float32", "bfloat16"),
}

Pair = tuple[tuple[str, Any], tuple[str, Any]]

#: Each reason, with the pairs that it rules out.
LEFT_OUT: dict[str, list[Pair]] = {
    "Ranking and top-k are eager drivers that take a model: the op, the module and compiled code have none": [
        (("job", job), ("interface", interface))
        for job in ("rank", "topk")
        for interface in ("op", "module", "compiled")
    ],
    "`accelerate` leaves a bfloat16 model to PyKEEN's own code": [
        (("interface", "accelerated"), ("dtype", "bfloat16"))
    ],
    "2.5 million entities do not fit at d=333 or 1,000: two sides' tables and float64's take 13 or 40 GB": [
        (("entities", 2_500_000), ("dim", dim)) for dim in (333, 1000)
    ],
}

# A cell's largest array and its multiply-adds. These keep a run within 7 GB and a few minutes.
MOST_ELEMENTS = 1.3e8
MOST_WORK = 5e10

_TWO_VECTORS = ("RotatE", "ComplEx", "SimplE", "KG2E", "TransD")
_MATRICES = {"NTN": 4, "RESCAL": 1, "SE": 2, "TransR": 1, "TuckER": 1}
#: Hidden values for each dimension of a pair.
_HIDDEN = {"NTN": 4, "ERMLP": 4, "ERMLPE": 4, "ConvE": 64, "ConvKB": 64}
#: The expert has a backward pass on gathered tensors for these.
_ELEMENTWISE = ("DistMult", "ComplEx", "TransE", "UM", "RotatE")


def pairs(point: Point) -> Iterator[Pair]:
    return itertools.combinations(zip(Point._fields, point, strict=True), 2)


def _exists(model: str, point: Point) -> bool:
    if point.interface == "module":
        if model in ("RotatE", "ComplEx") and point.dtype == "bfloat16":
            return False
        return model in _ELEMENTWISE or point.job.startswith("score")
    # PairRE's op does not normalise, and seven numbers make no image for ConvE's filters.
    return not (model == "PairRE" and point.interface == "op") and not (model == "ConvE" and point.dim == 7)


def _fits(model: str, point: Point) -> bool:
    job, interface, queries, entities, dim, relations = point[:6]
    width, hidden = dim * (1 + (model in _TWO_VECTORS)), _HIDDEN.get(model, 1)
    matrices, used = _MATRICES.get(model, 0) * dim**2, min(queries, relations)
    layers = dim**3 if model == "TuckER" else hidden * dim**2 * (hidden > 1)
    each = {"triples": 1, "candidates": CANDIDATES}.get(job, entities)
    sweeps = job not in ("triples", "candidates")
    arrays = [
        entities * width + relations * matrices + layers,
        # PyKEEN's smallest batch.
        each * width * hidden * (1 if sweeps else -(-queries // 64)),
        queries * each * (job not in ("rank", "topk") or interface == "accelerated"),
        queries * (matrices + each * width * (not sweeps)) * (interface == "module"),
    ]
    projects = model in ("SE", "TransR") or (model in ("ERMLPE", "ConvE") and job in ("rank", "score_h"))
    work = queries * (each * (width * hidden + 16) + matrices) + layers * (used if matrices else queries)
    work += projects * each * (used if sweeps else queries) * hidden * dim**2
    passes = {"rank": 2, "triples": 3, "candidates": 3, "loss": 3}.get(job, 1)
    return max(arrays) <= MOST_ELEMENTS and passes * work <= MOST_WORK


def _models(point: Point) -> Iterator[str]:
    return (model for model in CASES if _exists(model, point) and _fits(model, point))


def cells() -> list[tuple[str, Point]]:
    """Greedily, the point that adds the most pairs. Then each gets a model that has come up least."""
    rng = random.Random(0)
    left_out = set(itertools.chain(*LEFT_OUT.values()))
    grid = [Point(*values) for values in itertools.product(*FACTORS.values())]
    rng.shuffle(grid)
    possible = {p: set(pairs(p)) for p in grid if left_out.isdisjoint(pairs(p)) and any(_models(p))}
    missing, points = set().union(*possible.values()), []
    while missing:
        points.append(max(possible, key=lambda point: len(possible[point] & missing)))
        missing -= possible[points[-1]]

    options = {point: list(_models(point)) for point in points}
    chances, uses, chosen = Counter(itertools.chain(*options.values())), Counter[str](), []
    for point in sorted(points, key=lambda point: len(options[point])):
        model = min(options[point], key=lambda model: (uses[model], chances[model], rng.random()))
        uses[model] += 1
        chosen.append((model, point))
    return sorted(chosen, key=lambda cell: (cell[1].isa, cell[1].threads))
