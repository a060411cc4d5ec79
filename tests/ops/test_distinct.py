"""``distinct``."""

import pytest
import torch

from tests.support.op_oracle import OPS


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize(("count", "limit"), [(0, 0), (1, 1), (50, 30), (50, 2**40)])
def test_it_equals_unique(dtype, count, limit):
    ids = torch.randint(max(1, min(limit, 40)), (count, 2), dtype=dtype)[:, 0]
    used, places = ids.unique(return_inverse=True)
    torch.testing.assert_close(OPS.distinct(ids, limit), (used.long(), places))


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_out_of_range(bad):
    with pytest.raises(IndexError, match=f"ids holds {bad}"):
        OPS.distinct(torch.tensor([0, bad]), 5)


def test_opcheck():
    torch.library.opcheck(OPS.distinct.default, (torch.tensor([3, 0, 3]), 5))
