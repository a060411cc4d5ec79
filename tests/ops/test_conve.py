"""``conve_layers``."""

import pytest
import torch
from torch.nn import functional

from kge_kernels.ops import chunks
from kge_kernels.ops.conve import Sizes
from tests.conftest import TRITON
from tests.support.op_cases import DTYPES, SELECTIONS, cover, operand
from tests.support.op_oracle import OPS, check_against, differentiate, map_tensors, select, trainable

#: Channels, height and width of an image, and height and width of the kernel.
IMAGES = [
    (1, 4, 5, 3, 3),
    (2, 3, 7, 2, 3),
    (1, 2, 3, 4, 1),
    (3, 2, 2, 1, 2),
    (1, 1, 1, 1, 1),
    (1, 9, 25, 2, 2),
]


def oracle(heads, relations, filters, dense, head_ids, relation_ids, *numbers):
    sizes = Sizes(*numbers)
    rows = select([heads, relations], [head_ids, relation_ids])
    images = torch.cat([x.unflatten(1, sizes[:3]) for x in rows], 2)
    kernel = filters[:, :-1].unflatten(1, (sizes.channels, sizes.kernel_height, sizes.kernel_width))
    features = functional.conv2d(images, kernel, filters[:, -1]).relu()
    wanted = slice(sizes.first_row, sizes.end_row)
    weight = dense.unflatten(1, features.shape[1:])
    return features[:, :, wanted].flatten(1) @ weight[:, :, wanted].flatten(1).T


def arguments(
    image=IMAGES[0], outputs=5, batch=7, part="all", heads="ids", relations="ids", dtype=torch.float32
):
    channels, height, width, kernel_height, kernel_width = image
    rows, pixels = 2 * height - kernel_height + 1, channels * height * width
    h, h_ids = operand(heads, 3 * batch + 1, pixels, batch, "cpu", dtype)
    r, r_ids = operand(relations, 4, pixels, batch, "cpu", dtype)
    # With few bits, a feature has the same sign in every precision.
    filters = torch.randn(3, channels * kernel_height * kernel_width + 1).to(dtype)
    h, r, filters = [(x * 16).round() / 16 for x in (h, r, filters)]
    dense = torch.randn(outputs, 3 * rows * (width - kernel_width + 1)).to(dtype)
    bounds = {"all": (0, rows), "top": (0, 1), "bottom": (rows // 2, rows), "none": (1, 1)}[part]
    return [h, r, filters, dense, h_ids, r_ids, *image, *bounds]


def check(args, frozen=()):
    check_against(oracle, "conve_layers", args, frozen)


@pytest.mark.parametrize(
    ("image", "outputs", "batch", "part", "heads", "relations", "dtype"),
    cover(
        IMAGES,
        [1, 19, 230],
        [1, 7, 70],
        ["all", "all", "top", "bottom", "none"],
        SELECTIONS,
        SELECTIONS,
        DTYPES,
    ),
)
def test_values_and_gradients(cpp_device, image, outputs, batch, part, heads, relations, dtype):
    check(arguments(image, outputs, batch, part, heads, relations, dtype))


@pytest.mark.parametrize(
    ("image", "batch", "part", "heads", "relations", "dtype"),
    cover(IMAGES, [1, 7], ["all", "top", "bottom"], SELECTIONS, SELECTIONS, DTYPES),
)
@pytest.mark.parametrize("device", TRITON, indirect=True)
def test_without_a_kernel(device, monkeypatch, image, batch, part, heads, relations, dtype):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 20)
    check(map_tensors(lambda x: x.to(device), arguments(image, 5, batch, part, heads, relations, dtype)))


def test_the_backward_op(device):
    args = map_tensors(lambda x: x.to(device), arguments())
    grad = torch.randn(7, 5, generator=torch.Generator().manual_seed(1)).to(device)
    ours = OPS.conve_layers_backward(grad, *args, [0, 1, 2, 3])
    torch.testing.assert_close(ours, list(differentiate(oracle, args)[1:]), rtol=1e-4, atol=1e-4)


def test_many_rows_on_three_threads(two_threads):
    torch.set_num_threads(3)
    check(arguments(outputs=40, batch=1300))


@pytest.mark.parametrize("image", IMAGES[:3])
def test_many_heads_of_one_relation(cpp_device, image):
    args = arguments(image, outputs=40, batch=1600, relations="one_row")
    check(args)
    alone = OPS.conve_layers(*args[:4], args[4][-1:], *args[5:])
    assert torch.equal(OPS.conve_layers(*args)[-1:], alone)


@pytest.mark.parametrize("frozen", range(4))
def test_a_frozen_table(frozen):
    check(arguments(), [frozen])


def test_one_table_for_both_images():
    args = arguments(batch=40)
    args[1] = args[0]
    check(args)


def test_an_empty_batch():
    args = arguments()
    args[4:6] = args[4][:0], args[5][:0]
    result, *gradients = differentiate(OPS.conve_layers, args)
    assert result.shape == (0, 5)
    assert not any(gradient.any() for gradient in gradients)


def test_a_row_does_not_depend_on_its_batch(cpp_device, two_threads):
    args = arguments(outputs=40, batch=1600)
    alone = OPS.conve_layers(*args[:4], args[4][-1:], args[5][-1:], *args[6:])
    assert torch.equal(OPS.conve_layers(*args)[-1:], alone)


@pytest.mark.parametrize("table", range(4))
def test_nan_propagates(cpp_device, table):
    args = arguments(batch=40, heads="all_rows")
    args[table][2, 3] = torch.nan
    expected = oracle(*args).isnan()
    assert expected.any()
    assert torch.equal(OPS.conve_layers(*args).isnan(), expected)


def test_opcheck():
    args = arguments()
    torch.library.opcheck(OPS.conve_layers.default, tuple(trainable(args)[0]))
    torch.library.opcheck(OPS.conve_layers_backward.default, (torch.randn(7, 5), *args, [0, -1, 1, 2]))


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(22, 19), ValueError, "heads must have the width 20 .* got 19"),
        (2, torch.zeros(3, 9), ValueError, "filters must have the width 10 .* got 9"),
        (3, torch.zeros(5, 53), ValueError, "dense must have the width 54 .* got 53"),
        (5, torch.full((7,), 4), IndexError, "relation_ids holds 4"),
        (10, 6, ValueError, "must fit the stacked images, got .*kernel_width=6"),
        (12, 7, ValueError, "must fit the stacked images, got .*end_row=7"),
    ],
)
def test_bad_arguments(position, value, error, message):
    args = arguments()
    args[position] = value
    with pytest.raises(error, match=message):
        OPS.conve_layers(*args)
