"""The accuracy contract: against float64, we err no more than a small multiple of plain PyTorch."""

import torch

MULTIPLE = 4
#: What sums may lose relative to the largest value, since plain PyTorch can be exact by luck. In float64
#: the reference rounds as much as we do, so the bound only has to be far below a float32 rounding.
FLOAT32_SLACK = 4 * torch.finfo(torch.float32).eps
FLOAT64_SLACK = 1e-12


def assert_accurate(actual, exact, plain, name="result"):
    """``exact`` is the reference in float64, and ``plain`` the same formula at the working dtype.

    Errors are compared by their maxima, so pass values of very different sizes separately.
    """
    __tracebackhide__ = True
    assert exact.dtype == torch.float64, f"{name}: the exact value is {exact.dtype}"
    assert actual.shape == exact.shape == plain.shape, (
        f"{name} has shape {tuple(actual.shape)}, exact {tuple(exact.shape)}, plain {tuple(plain.shape)}"
    )
    rounding = torch.finfo(actual.dtype).eps
    slack = FLOAT64_SLACK if actual.dtype == torch.float64 else FLOAT32_SLACK
    actual, exact, plain = (x.detach().cpu().double() for x in (actual, exact, plain))

    finite = exact.isfinite()
    torch.testing.assert_close(
        actual[~finite], exact[~finite], equal_nan=True, msg=f"{name} misses a NaN or an infinity"
    )
    if not finite.any():
        return
    error = torch.where(finite, actual - exact, 0).abs()
    # Where plain PyTorch overflows, it excuses nothing.
    plain_error = (plain - exact)[finite].nan_to_num(0, 0, 0).abs().max()
    bound = MULTIPLE * plain_error + (rounding + slack) * exact[finite].abs().max()
    worst = tuple(map(int, torch.unravel_index(error.argmax(), error.shape))) if error.ndim else ()
    assert error[worst] <= bound, (
        f"{name}{list(worst)} is {actual[worst]:.9g}, not {exact[worst]:.9g}: off by {error[worst]:.3g}, "
        f"where plain PyTorch is off by {plain_error:.3g} and the bound is {bound:.3g}; "
        f"{int((~(error <= bound)).sum())} of {error.numel()} values are over it"
    )
