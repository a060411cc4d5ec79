"""Fold programs, alone and inside ``paired``, and the ways in which ids select rows."""

import pytest
import torch

from kge_kernels.definitions import folds
from kge_kernels.reference import forms
from tests.support.op_cases import DOT, DTYPES, L1, L2, cover, label, random_ids, sample
from tests.support.op_oracle import OPS, check, differentiate, fold

#: Each program and its operands' widths: ``d`` is even, ``e`` differs from it, and ``q`` is ``2d``.
PROGRAMS = {
    "row": "e",
    "row row row": "ded",
    "row row add": "ee",
    "row row subtract": "ee",
    "row row multiply": "ee",
    "row row complex_multiply": "dd",
    "row row quaternion_multiply": "qq",
    "row row row multiply row quaternion_multiply": "eqqq",
    "row conjugate": "d",
    "row unit": "d",
    "row normalize": "e",
    "row clamp_norm:1:1.5": "e",
    "row clamp_norm:2:1": "e",
    "row clamp_norm:3:0.75": "e",
    "row clamp_norm:inf:0.5": "e",
    "row precision": "e",
    "row tanh": "e",
    "row relu": "e",
    "row row hyperplane": "ee",
    "row row row dynamic": "dde",
    "row row row dynamic clamp_norm:2:1 row add": "eedd",
    "row row unit conjugate complex_multiply row": "dde",
    "row row normalize hyperplane row add row normalize": "eeee",
    "row row row row multiply subtract multiply": "eeee",
}
CIRCULAR = ["row row convolve", "row row correlate", "row row relu correlate clamp_norm:2:1"]
#: With the power of the width that each operand after the keys has.
DROPOUTS = {"row row dropout:0.3": [1], "row row row dropped_product:0.4": [2, 1]}
WIDTHS = [(38, 19), (6, 11), (70, 67)]


def operands(program, widths, device, dtype=torch.float32, batch=13):
    """Tables of different heights, whose rows' norms lie on both sides of the clamps, and ids."""
    tables = []
    for i, letter in enumerate(PROGRAMS[program]):
        rows, width = 9 - i, (*widths, 2 * widths[0])["deq".index(letter)]
        table = torch.randn(rows, width) * torch.logspace(-1.5, 0.5, rows)[:, None] / width**0.5
        tables.append((torch.rand(rows, width) + 0.1 if "precision" in program else table).to(device, dtype))
    return tables, [random_ids(len(table), batch, device) for table in tables]


def paired_arguments(tables, ids, program, count, form=DOT):
    width = folds.fold_width(program, [table.shape[1] for table in tables])
    candidates = torch.randn(11, width).to(tables[0])
    candidate_ids = random_ids(11, (len(ids[0]), count), candidates.device)
    return [tables, [candidates], None, ids, candidate_ids, program, *form]


def test_the_programs_use_every_step():
    programs = [*PROGRAMS, *CIRCULAR, *DROPOUTS]
    used = {token.split(":")[0] for program in programs for token in program.split()}
    assert used == {"row", *folds._STEPS} == {"row", *forms.STEPS}


@pytest.mark.parametrize(("program", "dtype", "widths"), cover(list(PROGRAMS), DTYPES, WIDTHS))
def test_fold(device, program, dtype, widths):
    check("fold", [*operands(program, widths, device, dtype), program])


@pytest.mark.parametrize(
    ("program", "dtype", "widths", "count", "form"),
    cover(list(PROGRAMS), DTYPES, WIDTHS, [1, 5], [DOT, L2], seed=1),
)
def test_fold_inside_paired(device, program, dtype, widths, count, form):
    check("paired", paired_arguments(*operands(program, widths, device, dtype), program, count, form))


@pytest.mark.parametrize(("program", "dtype", "width"), cover(CIRCULAR, DTYPES, [1, 2, 19, 112, 129, 385]))
def test_circular_steps(device, program, dtype, width):
    tables, ids = operands("row row add", (2, width), device, dtype)
    check("fold", [tables, ids, program])
    check("paired", paired_arguments(tables, ids, program, 5))


@pytest.mark.parametrize(("program", "dtype", "width"), cover(list(DROPOUTS), DTYPES, [1, 19, 48]))
def test_dropout_steps(device, program, dtype, width):
    tables = [torch.rand(13, 2), *[torch.randn(5, width**power) for power in DROPOUTS[program]]]
    tables = [table.to(dtype) for table in tables]
    ids = [random_ids(len(table), 13, device) for table in tables]
    check("fold", [tables, ids, program], frozen=[0])
    check("paired", paired_arguments(tables, ids, program, 5), frozen=[0])


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_dropout_masks_are_independent(rate):
    size, keys = 1024, torch.rand(1024, 2, generator=torch.Generator().manual_seed(0))
    masks = OPS.fold([keys, torch.ones(1, size)], [None, None], f"row row dropout:{rate}")
    torch.testing.assert_close(masks.unique(), torch.tensor([0, 1 / (1 - rate)]))
    # Each of these statistics has mean 0 and variance 1.
    z = (masks.double() - 1) / (rate / (1 - rate)) ** 0.5
    assert abs(z.sum() / size) < 4
    for lag in (1, 2, 16, 512):
        assert abs((z * z.roll(lag, 1)).sum() / size) < 5
    for x in (z, z.T):
        pairs = (x @ x.T)[~torch.eye(size, dtype=torch.bool)] / size**0.5
        assert abs(pairs.var() - 1) < 0.05
        assert abs(x.sum(1).var() / size - 1) < 0.2


@pytest.mark.parametrize("rate", ["1", "-0.1", "nan"])
def test_dropout_refuses_a_bad_rate(rate):
    with pytest.raises(ValueError, match="the rate of dropout must be at least 0 and below 1"):
        OPS.fold([torch.rand(1, 2), torch.ones(1, 3)], [None, None], f"row row dropout:{rate}")


@pytest.mark.large
@pytest.mark.parametrize("program", list(PROGRAMS)[-4:], ids=label)
def test_many_rows_on_two_threads(device, two_threads, program):
    tables, ids = operands(program, (70, 67), device, batch=3001)
    tables = [table.repeat(40, 1) for table in tables]
    ids = [random_ids(len(table), 3001, device) for table in tables]
    check("fold", [tables, ids, program])
    check("paired", paired_arguments(tables, ids, program, 1))


@pytest.mark.parametrize("program", ["row unit", "row normalize", "row clamp_norm:2:1", "row precision"])
@pytest.mark.parametrize("dtype", sample([torch.float32, torch.float64], torch.float32))
def test_steps_at_zero(device, program, dtype):
    # The floors depend on the dtype, so float64 is no reference here.
    table = torch.tensor([[0.0] * 6, [0.0, 0.0, 3.0, -4.0, 1e-20, 0.5]], dtype=dtype, device=device)
    args = [[table], [None], program]
    torch.testing.assert_close(differentiate(OPS.fold, args), differentiate(fold, args))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_unit_neither_underflows_nor_overflows(device, scale):
    check("fold", [[torch.randn(3, 38, device=device) * scale], [None], "row unit"], gradients=False)


SELECTIONS = {
    "ids": lambda rows: (rows, random_ids(rows, 7, "cpu")),
    "one_id": lambda rows: (rows, torch.tensor([rows - 1])),
    "all_rows": lambda rows: (7, None),
    "one_row": lambda rows: (1, None),
}


@pytest.mark.parametrize(("name", "left", "right"), cover(["fold", "paired"], *[list(SELECTIONS)] * 2))
def test_operands_broadcast(device, name, left, right):
    heights, ids = zip(SELECTIONS[left](5), SELECTIONS[right](4), strict=True)
    args = [
        [torch.randn(rows, 19, device=device) for rows in heights],
        [i if i is None else i.to(device) for i in ids],
        "row row multiply",
    ]
    if name == "paired":
        batch = 1 if left.startswith("one") and right.startswith("one") else 7
        args = [args[0], [torch.randn(batch, 19, device=device)], None, args[1], None, args[2], *L1]
    check(name, args)


@pytest.mark.parametrize("count", [1, 3])
def test_candidates_without_ids_are_taken_in_order(device, count):
    queries, candidates = torch.randn(7, 19, device=device), torch.randn(7 * count, 19, device=device)
    scores, *_ = check("paired", [[queries], [candidates], None, [None], None, "row", *L2])
    assert scores.shape == (7, count)


def test_one_candidate_id_per_query(device):
    queries, candidates = torch.randn(7, 19, device=device), torch.randn(4, 19, device=device)
    scores, *_ = check(
        "paired", [[queries], [candidates], None, [None], random_ids(4, 7, device), "row", *L2]
    )
    assert scores.shape == (7, 1)
