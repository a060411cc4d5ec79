"""Arguments for the ops: every form and variant, and a way to cover pairs of factors."""

import collections
import itertools
import math
import random
from typing import NamedTuple

import pytest
import torch

from kge_kernels.definitions.forms import ACTIVATIONS, projects
from kge_kernels.ops import Form
from tests.support.op_oracle import OPS, first, tables

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DISTANCES = [
    "distance",
    "scaled_distance",
    "complex_distance",
    "scaled_complex_distance",
    "hyperplane_distance",
    "dynamic_distance",
]
#: Distances that have kinks away from zero.
PIECEWISE = ["torus_distance", "box_distance", "tanh_box_distance"]
NORMS = [(variant, p) for p in (1.0, 2.0, 3.0, 0.5) for variant in ("norm", "power")] + [("norm", math.inf)]

DOT, GIVEN, FILTERS = Form("dot"), Form("given"), Form("filters")
L1, L2 = Form("distance", "norm", 1.0), Form("distance", "norm", 2.0)
SLICES, HIDDEN = Form("slices", "tanh"), Form("hidden", "relu")
KL, LIKELIHOOD = Form("gaussian", "kl", -0.5), Form("gaussian", "likelihood", -0.25)
TORUS, BOX = Form("torus_distance", "norm", 2.0), Form("tanh_box_distance", "norm", 2.0)
#: Every form, with the variants that models use most.
FORMS = [
    DOT,
    L1,
    *(Form(name, "norm", 2.0) for name in DISTANCES),
    SLICES,
    HIDDEN,
    KL,
    LIKELIHOOD,
    FILTERS,
    TORUS,
    BOX,
]

SWEEPS = ["sweep", "sweep_rank", "sweep_topk", "sweep_loss"]
OP_NAMES = ["fold", "paired", "relation_matmul", "relation_outer", *SWEEPS]
BACKWARD_OPS = ["fold_backward", "paired_backward", "sweep_backward", "sweep_loss_backward"]
DIFFERENTIABLE = ["fold", "paired", "relation_matmul", "sweep", "sweep_loss"]


class Size(NamedTuple):
    queries: int
    candidates: int
    d: int


#: None is a multiple of a tile. A single query has kernels of its own.
SIZES = [Size(7, 67, 19), Size(1, 70, 37), Size(13, 3, 70), Size(35, 17, 3), Size(2, 131, 9)]
SMALL = Size(7, 21, 19)
#: Several blocks of candidates, and enough work for two threads.
LARGE = Size(45, 1303, 41)


def _view(x, strides, offset=0):
    """A copy of ``x`` amid values that spoil any result that reads them."""
    poison = math.nan if x.is_floating_point() else 2**30
    size = offset + sum(n * stride for n, stride in zip(x.shape, strides, strict=True)) + 64
    return x.new_full((size,), poison).as_strided(x.shape, strides, offset).copy_(x)


#: Each copies a tensor into an unusual place in memory.
LAYOUTS = {
    "misaligned": lambda x: _view(x, x.contiguous().stride(), offset=1),
    "padded_rows": lambda x: _view(x, [x.shape[-1] + 3, 1] if x.ndim == 2 else [3] * x.ndim),
    "every_other": lambda x: _view(x, [2 * stride for stride in x.contiguous().stride()], offset=3),
    "column_major": lambda x: _view(x, [1, len(x)][: x.ndim] if x.ndim else []),
}


def label(value):
    if isinstance(value, Form):
        biases = "query_bias" * value.query_bias, "candidate_bias" * value.candidate_bias
        return label([x for x in (*value[:3], *biases) if x])
    if isinstance(value, Size):
        return "x".join(map(str, value))
    if isinstance(value, tuple | list):
        return "-".join(filter(None, map(label, value)))
    return str(value).removeprefix("torch.").replace(" ", "_")


def cover(*factors, seed=0, case=lambda *values: values):
    """Cases in which any two values of two factors meet. Triton runs just enough to meet each value."""
    choices = [[(i, j) for j in range(len(values))] for i, values in enumerate(factors)]
    missing = {pair for a, b in itertools.combinations(choices, 2) for pair in itertools.product(a, b)}
    uses, chance, cases = collections.Counter(), random.Random(seed), []
    while missing:
        row = list(min(sorted(missing), key=lambda pair: (uses[pair[0]] + uses[pair[1]], chance.random())))
        for options in choices:
            if not set(options) & set(row):
                gain = {x: sum((min(x, y), max(x, y)) in missing for y in row) for x in options}
                row.append(min(options, key=lambda x: (uses[x] > 0, -gain[x], chance.random())))
        row.sort()
        marks = pytest.mark.exhaustive_on_triton if all(uses[x] for x in row) else ()
        values = case(*(factors[i][j] for i, j in row))
        cases.append(pytest.param(*values, marks=marks, id=label(values)))
        missing -= set(itertools.combinations(row, 2))
        uses.update(row)
    return cases


def sample(values, *on_triton):
    """Parameters of which Triton runs only the named ones."""
    return [
        pytest.param(x, id=label(x), marks=() if x in on_triton else pytest.mark.exhaustive_on_triton)
        for x in values
    ]


def every_form(*prefix, seed):
    """Cases of ``*prefix, form, dtype, split, size``. Seeds give Triton different samples."""
    biases = list(itertools.product([False, True], repeat=2))
    families = [
        (DISTANCES, NORMS),
        (PIECEWISE, [("norm", 1.0), ("power", 2.0), ("norm", 3.0), ("norm", math.inf)]),
        (["slices", "hidden"], [(name, 0.2 * (name == "leaky_relu")) for name in ACTIVATIONS]),
        ([DOT, KL, LIKELIHOOD, FILTERS], [()]),
    ]

    def case(name, variant, bias, *rest):
        return *prefix, Form(*((name, *variant) if variant else name[:3]), *bias), *rest

    shared = biases, DTYPES, ["whole", "halves", "last_column"], SIZES
    return [x for family in families for x in cover(*family, *shared, seed=seed, case=case)]


def _rows(form, size):
    """Queries and candidates for which activations and clamps neither all saturate nor all idle."""
    b, n, d = size
    if form.name == "given":
        return torch.randn(b, n), None
    if form.name == "gaussian":
        variances = torch.rand(b, 2 * d) + 0.1, torch.rand(n, d) + 0.1
        return (torch.cat([torch.randn(len(v), d), v], 1) for v in variances)
    if form.name.endswith("box_distance"):
        low = torch.rand(b, d) - 0.8
        return torch.cat([torch.randn(b, d) / 2, low, low + torch.rand(b, d)], 1), torch.randn(n, d) / 2
    if form.name == "slices":
        return torch.randn(b, 3 * (d + 2)), torch.randn(n, d) / d**0.5
    if form.name == "hyperplane_distance":
        return torch.randn(b, 2 * d) / d**0.5, torch.randn(n, d) / d**0.5
    if form.name == "dynamic_distance":
        relation_d = d + (3, -2, 0)[n % 3] if d > 2 else d
        return torch.randn(b, 2 * relation_d) / d**0.5, torch.randn(n, 2 * d) * 0.7 / d**0.5
    e = 2 * d if "complex" in form.name else d
    wide = form.name.startswith("scaled") or form.name in ("hidden", "filters")
    return torch.randn(b, 2 * e if wide else e), torch.randn(n, e)


def _projected(form, size, relations):
    """Queries, their numbers, candidates and weights. Projections change the width, and some are clamped."""
    b, n, d = size
    k = d + (3, -2, 0)[n % 3] if d > 2 and form.name != "activated_dot" else d
    shared = k if form.name == "layer_hidden" else 0
    numbers = shared + torch.randperm(b) % relations
    if "distance" in form.name:
        rows = torch.randn(n, d) * torch.rand(n, 1) * 2 / d**0.5
        return torch.randn(b, k) / k**0.5, numbers, rows, torch.randn(relations, k * d) / k**0.5
    weights = torch.cat([torch.randn(shared, d) / d**0.5, torch.randn(relations, d)])
    return torch.randn(b, k + shared), numbers, torch.randn(n, d), weights


def scored(form, device, size=SMALL, dtype=torch.float32, split="whole", relations=5):
    """The arguments of ``sweep``: queries, candidates, weights, the form's fields, and any relation ids."""
    if projects(form):
        queries, numbers, rows, weights = _projected(form, size, relations)
    else:
        (queries, rows), numbers, weights = _rows(form, size), None, None
    if form.name.endswith("distance") and form.parameter < 1:
        # Such a norm has a pole where two coordinates meet, as those of rounded tables would.
        queries[:, : queries.shape[1] // (1 if form.name in ("distance", "complex_distance") else 2)] *= (
            2**-12
        )
    if form.query_bias:
        queries = torch.cat([queries, torch.randn(size.queries, 1)], 1)
    if form.candidate_bias:
        rows = torch.cat([rows, torch.randn(size.candidates, 1)], 1)
    candidates = []
    if rows is not None:
        cut = {"whole": 0, "halves": rows.shape[1] // 2, "last_column": rows.shape[1] - 1}[split]
        candidates = [
            part.contiguous().to(device, dtype) for part in rows.tensor_split([cut] if cut else [], 1)
        ]
    if form.name == "filters":
        weights = torch.randn(5, size.d + 4)
    return [
        queries.to(device, dtype),
        candidates,
        None if weights is None else weights.to(device, dtype),
        *form,
        *([] if numbers is None else [numbers.to(device)]),
    ]


def as_sets(mask):
    """``spans`` and ``members`` for the rows of a mask, stored last row first so that spans matter."""
    counts = mask.sum(1).flip(0)
    ends = counts.cumsum(0)
    return [torch.stack([ends - counts, ends], 1).flip(0), mask.flip(0).nonzero()[:, 1].contiguous()]


def random_sets(size, device):
    """Sets of all densities; the second query's is empty and the third's is full."""
    density = torch.rand(size.queries, 1) ** 2
    density[1:2], density[2:3] = 0, 1
    return as_sets((torch.rand(size[:2]) < density).to(device))


def random_ids(rows, shape, device):
    return torch.randint(max(rows, 1), shape if isinstance(shape, tuple) else (shape,)).to(device)


def arguments(name, device, form=L2, size=SMALL, dtype=torch.float32, split="whole", link="softmax"):
    """Valid arguments for an op, with all its optional tensors. Ids repeat."""
    b, n, d = size

    def table(rows, width):
        return torch.randn(rows, width).to(device, dtype)

    if name == "fold":
        ids = [random_ids(n, b, device), random_ids(3, b, device), None]
        return [[table(n, d), table(3, d), table(b, 2)], ids, "row row multiply row"]
    if name == "relation_matmul":
        return [
            table(n, d),
            table(3, 2 * d * 5),
            random_ids(n, b, device),
            random_ids(3, b, device),
            2,
            False,
        ]
    if name == "relation_outer":
        return [table(n, d), table(4, 10), *(random_ids(rows, b, device) for rows in (n, 4, 3)), 3, 2]
    common = scored(form, device, size, dtype, split)
    if name == "paired":
        ids = [random_ids(b, b, device)], random_ids(n, (b, min(n, 300) // 4 + 1), device)
        return [[common[0]], *common[1:3], *ids, "row", *common[3:]]
    if name == "sweep_loss" and form.variant == "power" and not projects(form):
        # With scores in the hundreds, one candidate would take all the probability.
        for rows in (common[0], *common[1]):
            rows /= 4
    sets = random_sets(size, device)
    return (
        common[:8]
        + {
            "sweep": [],
            "sweep_rank": [random_ids(n, b, device), *sets, n],
            "sweep_topk": [*sets, None, 5],
            "sweep_loss": [*sets, link, 0.25, 0.01],
        }[name]
        + common[8:]
    )


def backward_arguments(name, args):
    """Arguments for a backward op, from those of its forward op. The first table is frozen."""
    results = getattr(OPS, name.removesuffix("_backward"))(*args)
    statistics = results[1:] if isinstance(results, tuple) else ()
    return [torch.randn_like(first(results)), *statistics, *args, list(range(-1, len(tables(args)) - 1))]


def named(name, args):
    """The op's arguments by their names in its schema."""
    names = [a.name for a in getattr(OPS, name).default._schema.arguments]
    return dict(zip(names[: len(args)], args, strict=True))


def replace(name, args, **changes):
    return list((named(name, args) | changes).values())


def on_a_grid(table, steps=64):
    """Products are then exact, so that rounding puts no value on the other side of a kink."""
    return (table * steps).round() / steps if table.is_floating_point() else table


SELECTIONS = ["ids", "all_rows", "one_id", "one_row"]


def operand(selection, rows, width, batch, device, dtype):
    table = torch.randn({"all_rows": batch, "one_row": 1}.get(selection, rows), width).to(device, dtype)
    count = {"ids": batch, "one_id": 1}.get(selection)
    return table, count and random_ids(rows, count, device)


def with_bad_value(name, argument, value, device):
    args = arguments(name, device, DOT)
    position = [a.name for a in getattr(OPS, name).default._schema.arguments].index(argument)
    ids = args[position][0] if isinstance(args[position], list) else args[position]
    ids.view(-1)[-1] = value
    return args


BAD_VALUES = [
    ("fold", "ids"),
    ("paired", "operand_ids"),
    ("paired", "candidate_ids"),
    ("relation_matmul", "x_ids"),
    ("relation_matmul", "relation_ids"),
    ("relation_outer", "y_ids"),
    ("sweep_rank", "targets"),
    ("sweep_topk", "spans"),
    ("sweep_loss", "members"),
]
