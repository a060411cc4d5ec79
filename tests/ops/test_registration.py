"""Schemas, fake tensors and autograd: the ops behave like PyTorch's own."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.op_cases import (
    BACKWARD_OPS,
    DIFFERENTIABLE,
    DOT,
    FILTERS,
    FORMS,
    GIVEN,
    L2,
    OP_NAMES,
    Size,
    arguments,
    backward_arguments,
    cover,
    label,
    replace,
)
from tests.support.op_oracle import OPS, differentiate, first, outcome, substitute, tables, trainable

TINY = Size(4, 5, 3)


@pytest.mark.parametrize("name", OP_NAMES + BACKWARD_OPS)
@pytest.mark.parametrize(("form", "dtype"), [(L2, torch.float32), (FILTERS, torch.bfloat16)], ids=label)
def test_opcheck(fast_device, name, form, dtype):
    args = arguments(name.removesuffix("_backward"), fast_device, form, TINY, dtype, split="last_column")
    if name in BACKWARD_OPS:
        args = backward_arguments(name, args)
    elif name in DIFFERENTIABLE:
        args, _ = trainable(args)
    torch.library.opcheck(getattr(OPS, name).default, tuple(args))


def gradcheck(name, args):
    old = tables(args)
    assert torch.autograd.gradcheck(
        lambda *leaves: first(getattr(OPS, name)(*substitute(args, old, leaves))),
        trainable(args)[1],
        # Atomic additions on a GPU come in any order.
        nondet_tol=0 if old[0].is_cpu else 1e-12,
    )


@pytest.mark.parametrize(
    ("name", "form", "link"), cover(["paired", "sweep", "sweep_loss"], FORMS, ["softmax", "sigmoid"])
)
def test_gradcheck_of_forms(fast_device, name, form, link):
    form = form._replace(query_bias=True, candidate_bias=True)
    gradcheck(name, arguments(name, fast_device, form, Size(2, 3, 2), torch.float64, "last_column", link))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(fast_device, name):
    gradcheck(name, arguments(name, fast_device, DOT if name == "paired" else GIVEN, TINY, torch.float64))


def test_gradcheck_of_the_transposed_product(fast_device):
    args = arguments("relation_matmul", fast_device, size=TINY, dtype=torch.float64)
    x = torch.randn(5, 10, dtype=torch.float64, device=fast_device)
    gradcheck("relation_matmul", replace("relation_matmul", args, x=x, transpose=True))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives_raise(fast_device, name):
    args, leaves = trainable(arguments(name, fast_device, size=TINY))
    gradients = torch.autograd.grad(first(getattr(OPS, name)(*args)).sum(), leaves, create_graph=True)
    for gradient in gradients:
        with pytest.raises(NotImplementedError, match="second derivative"):
            gradient.square().sum().backward(retain_graph=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_forward_mode_raises(name):
    args = arguments(name, "cpu", size=TINY)
    table = tables(args)[0]
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        dual = torch.autograd.forward_ad.make_dual(table, torch.ones_like(table))
        getattr(OPS, name)(*substitute(args, [table], [dual]))


@pytest.mark.parametrize("name", ["sweep_rank", "sweep_topk"])
def test_counts_and_selections_have_no_gradient(fast_device, name):
    args, _ = trainable(arguments(name, fast_device, size=TINY))
    assert not any(result.requires_grad for result in getattr(OPS, name)(*args))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_table_changed_before_backward_is_noticed(name):
    args, leaves = trainable(arguments(name, "cpu", size=TINY))
    result = first(getattr(OPS, name)(*args))
    leaves[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("name", OP_NAMES)
def test_inference_mode_and_autocast_change_nothing(fast_device, name):
    args = arguments(name, fast_device, size=TINY)
    expected = outcome(name, args)
    with torch.autocast(fast_device.type, torch.bfloat16):
        torch.testing.assert_close(outcome(name, args), expected)
    with torch.inference_mode():
        torch.testing.assert_close(first(getattr(OPS, name)(*trainable(args)[0])), expected[0])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_activation_checkpointing(fast_device, name):
    op, args = getattr(OPS, name), arguments(name, fast_device, size=TINY)
    actual = differentiate(lambda *args: checkpoint(op, *args, use_reentrant=False), args)
    torch.testing.assert_close(actual, differentiate(op, args))
