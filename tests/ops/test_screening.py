"""With many queries, the C++ ranks and top-k decide most pairs from estimates. That must change nothing."""

import pytest
import torch

from kge_kernels.ops import Form
from tests.support.op_cases import DOT, HIDDEN, L1, L2, SLICES, Size, cover, label, random_sets, scored
from tests.support.op_oracle import OPS
from tests.support.screening_cases import INPUTS, assert_agrees_with_scores

ESTIMATED = [
    DOT,
    DOT._replace(query_bias=True, candidate_bias=True),
    L1,
    L2,
    L2._replace(variant="power", candidate_bias=True),
    Form("scaled_distance", "norm", 1.0),
    Form("scaled_complex_distance", "norm", 2.0),
    Form("hyperplane_distance", "norm", 2.0),
    Form("dynamic_distance", "power", 2.0),
    SLICES,
    HIDDEN._replace(query_bias=True),
]
SIZE = Size(43, 1571, 37)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("form", ESTIMATED, ids=label)
def test_hard_inputs(cpp_device, form, inputs):
    queries, (table,), *rest = scored(form, cpp_device, SIZE)
    of_queries, of_table = INPUTS[inputs]
    assert_agrees_with_scores([of_queries(queries), [of_table(table)], *rest], [None, None])


@pytest.mark.parametrize(
    ("form", "d", "dtype", "split", "k"),
    cover(ESTIMATED, [16, 33, 130], [torch.float32, torch.bfloat16], ["whole", "halves"], [0, 1, 10, 35]),
)
def test_repeated_queries_with_sets(cpp_device, two_threads, form, d, dtype, split, k):
    size = Size(33, 9601, d)
    queries, *rest = scored(form, cpp_device, size, dtype, split=split)
    spans, members = random_sets(size, cpp_device)
    repeats = torch.arange(size.queries).repeat_interleave(torch.randint(1, 3, (size.queries,)))
    common = [queries[repeats], *rest]
    floor = OPS.sweep(*common).amax(1).median() if k == 10 else None
    assert_agrees_with_scores(common, [spans[repeats], members], k, floor)


@pytest.mark.parametrize("form", [DOT, L2], ids=label)
def test_a_filter_that_holds_the_best_candidates(cpp_device, form):
    common = scored(form, cpp_device, SIZE)
    members = OPS.sweep(*common).topk(12).indices.sort().values.flatten()
    starts = torch.arange(SIZE.queries) * 12
    assert_agrees_with_scores(common, [torch.stack([starts, starts + 12], 1), members], k=3)


@pytest.mark.parametrize("name", ["hyperplane_distance", "dynamic_distance"])
def test_queries_that_share_a_direction_keep_their_scores(cpp_device, name):
    queries, *rest = scored(Form(name, "norm", 2.0), cpp_device, SIZE)
    directions = queries[:, queries.shape[1] // 2 :]
    directions.copy_(directions[torch.tensor([0] * 20 + [1, 2, 2] + [3] * 17 + [0, 2, 1])])
    alone = torch.cat([OPS.sweep(query[None], *rest) for query in queries])
    assert torch.equal(OPS.sweep(queries, *rest), alone)
    assert_agrees_with_scores([queries, *rest], [None, None])
