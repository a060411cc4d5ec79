"""``spectrum``."""

import pytest
import torch

from kge_kernels.reference import forms
from tests.support.accuracy import assert_accurate
from tests.support.op_cases import DTYPES, cover, random_ids
from tests.support.op_oracle import OPS, differentiate, trainable, widen


def through_spectra(a, b, c, ids):
    spectra = [forms.as_complex(OPS.spectrum(*rows)) for rows in ((a, ids), (b, None), (c, None))]
    return (spectra[0] * spectra[1] * spectra[2].conj()).real.sum(1)


def directly(a, b, c, ids):
    return (forms.STEPS["convolve"](a[ids], b) * c).sum(1)


@pytest.mark.parametrize(("width", "dtype", "batch"), cover([1, 2, 19, 34, 64, 200, 385], DTYPES, [9, 101]))
def test_three_spectra_give_the_circular_product(device, two_threads, width, dtype, batch):
    args = [torch.randn(rows, width).to(device, dtype) for rows in (7, batch, batch)]
    args.append(random_ids(7, batch, device))
    exact, plain = (differentiate(directly, widen(args, precision)) for precision in (torch.float64, None))
    for results in zip(differentiate(through_spectra, args), exact, plain, strict=True):
        assert_accurate(*results)


def test_opcheck():
    args, _ = trainable([torch.randn(4, 7), torch.tensor([3, 0, 3])])
    torch.library.opcheck(OPS.spectrum.default, tuple(args))


def test_the_backward_op_is_the_adjoint(device):
    x, grad = torch.randn(3, 7, device=device), torch.randn(3, 8, device=device)
    torch.testing.assert_close(
        (OPS.spectrum(x, None) * grad).sum(), (OPS.spectrum_backward(grad, 7) * x).sum()
    )


def test_a_gradient_of_another_width():
    with pytest.raises(ValueError, match=r"grad of shape \(3, 6\) .* width 7"):
        OPS.spectrum_backward(torch.zeros(3, 6), 7)
