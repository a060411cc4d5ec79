"""The input contract under generated arguments. Hypothesis is seeded in ``conftest.py``."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kge_kernels.definitions.forms import ACTIVATIONS
from kge_kernels.ops import Form
from tests.support.op_cases import (
    BACKWARD_OPS,
    DISTANCES,
    DOT,
    DTYPES,
    FORMS,
    L1,
    L2,
    LAYOUTS,
    NORMS,
    OP_NAMES,
    SLICES,
    Size,
    arguments,
    backward_arguments,
)
from tests.support.op_oracle import OPS, ORACLES, check, first, map_tensors, substitute, tables, tensors

forms = st.builds(
    lambda form, query_bias, candidate_bias: Form(*form[:3], query_bias, candidate_bias),
    st.sampled_from(
        FORMS
        + [Form(name, *norm) for name in DISTANCES for norm in NORMS if norm[1] >= 1]
        + [Form(name, activation, 0.2) for name in ("slices", "hidden") for activation in ACTIVATIONS]
    ),
    st.booleans(),
    st.booleans(),
)
sizes = st.builds(Size, st.integers(0, 14), st.integers(1, 70), st.integers(1, 35))
splits = st.sampled_from(["whole", "halves", "last_column"])
layouts = st.sampled_from([None, *LAYOUTS])


@pytest.mark.parametrize("name", OP_NAMES)
@settings(max_examples=40)
@given(form=forms, size=sizes, dtype=st.sampled_from(DTYPES), split=splits, data=st.data())
def test_any_size_and_layout(cpp_device, name, form, size, dtype, split, data):
    def lay_out(x):
        layout = data.draw(layouts)
        return LAYOUTS[layout](x) if layout else x

    torch.manual_seed(0)
    check(name, map_tensors(lay_out, arguments(name, cpp_device, form, size, dtype, split)))


@pytest.mark.parametrize("name", ["fold", "paired", "relation_matmul", "sweep"])
@settings(max_examples=30)
@given(form=st.sampled_from([DOT, L1, L2, SLICES]), size=sizes, data=st.data())
def test_nan_and_infinity_propagate_as_in_pytorch(cpp_device, name, form, size, data):
    torch.manual_seed(0)
    args = arguments(name, cpp_device, form, size)
    for table in tables(args):
        if table.numel():
            place = data.draw(st.integers(0, table.numel() - 1))
            table.view(-1)[place] = data.draw(st.sampled_from([math.inf, -math.inf, math.nan, 0.0]))
    actual, expected = getattr(OPS, name)(*args), ORACLES[name](*args)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


TENSOR_CHANGES = {
    "no rows": lambda x: x[:0] if x.ndim else x,
    "one row": lambda x: x[:1] if x.ndim else x,
    "a row less": lambda x: x[1:] if x.ndim else x,
    "twice the rows": lambda x: torch.cat([x, x]) if x.ndim else x,
    "no columns": lambda x: x[..., :0] if x.ndim else x,
    "a column less": lambda x: x[..., 1:] if x.ndim else x,
    "twice the columns": lambda x: torch.cat([x, x], -1) if x.ndim else x,
    "transposed": lambda x: x.transpose(0, -1),
    "flat": torch.flatten,
    "one more dimension": lambda x: x[None],
    "scalar": lambda x: x.new_zeros(()),
    "negative": lambda x: -1 - x,
    "large": lambda x: x + 2**14,
    "reversed": lambda x: x.flip(-1),
    **{str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in [*DTYPES, torch.int32, torch.int64]},
}
TOKENS = ["row", "row", "add", "unit", "dynamic", "clamp_norm:nan:1", "clamp_norm:2:-1", "row:1", ""]
SCALARS = {
    bool: st.booleans(),
    int: st.sampled_from([-(2**63), -2, -1, 0, 1, 2, 3, 1000, 2**62]),
    float: st.floats(),
    str: st.sampled_from(sorted({"given", "sigmoid", *(text for form in FORMS for text in form[:2])}))
    | st.lists(st.sampled_from(TOKENS), max_size=5).map(" ".join),
}


def spoil(value, data):
    if isinstance(value, torch.Tensor):
        change = data.draw(st.sampled_from([None, *TENSOR_CHANGES]))
        return change and TENSOR_CHANGES[change](value)
    if isinstance(value, list) and value:
        i = data.draw(st.integers(0, len(value) - 1))
        options = [[spoil(value[i], data)], [], [value[i]] * 2]
        return [*value[:i], *options[data.draw(st.integers(0, 2))], *value[i + 1 :]]
    return data.draw(SCALARS[type(value)]) if type(value) in SCALARS else torch.ones(4, 7)


@pytest.mark.parametrize("name", OP_NAMES + BACKWARD_OPS)
@settings(max_examples=150)
@given(form=st.sampled_from(FORMS), split=splits, data=st.data())
def test_spoilt_arguments_raise_or_give_a_result_of_the_declared_shape(name, form, split, data):
    """Most spoilt arguments are invalid. A crash ends the test, and ``make sanitize`` sees smaller slips."""
    torch.manual_seed(0)
    op = getattr(OPS, name)
    args = arguments(name.removesuffix("_backward"), "cpu", form, Size(4, 6, 3), split=split)
    if name in BACKWARD_OPS:
        args = backward_arguments(name, args)
    for i in data.draw(st.lists(st.integers(0, len(args) - 1), min_size=1, max_size=2)):
        args[i] = spoil(args[i], data)
    try:
        results = op(*args)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        assert "INTERNAL ASSERT" not in str(error)
        return
    except AttributeError as error:
        # The dispatcher lets None pass for a required tensor.
        assert "'NoneType'" in str(error)
        return
    declared = op(*substitute(args, tensors(args), [x.to("meta") for x in tensors(args)]))
    assert [(x.shape, x.dtype) for x in tensors(results)] == [(x.shape, x.dtype) for x in tensors(declared)]
    if name in ORACLES:
        expected = ORACLES[name](*map_tensors(lambda x: x.double() if x.is_floating_point() else x, args))
        assert first(results).shape == expected.shape
