"""The bridge to PyKEEN, which is imported only when one of these functions is called."""

from contextlib import ExitStack
from typing import Any, TypeVar

from torch.optim import Optimizer

from ..models import Model

__all__ = ["accelerate", "convert", "explain", "patch"]

#: The releases whose internals this package reads and reproduces.
KNOWN_VERSIONS = ("1.11.1",)

_Model = TypeVar("_Model")


def _check_version() -> None:
    from pykeen.version import VERSION

    if VERSION not in KNOWN_VERSIONS:
        raise RuntimeError(
            f"kge_kernels works with PyKEEN {' or '.join(KNOWN_VERSIONS)}, but {VERSION} is installed, "
            f"whose internals may differ; install pykeen=={KNOWN_VERSIONS[-1]}"
        )


def accelerate(model: _Model) -> _Model:
    """Make this PyKEEN model score with the fused kernels, and return it. Its results stay the same.

    What the kernels cannot reproduce is left to PyKEEN; ``explain`` says what and why.
    """
    _check_version()
    from .acceleration import accelerate_model

    accelerate_model(model)
    return model


def patch() -> ExitStack:
    """Accelerate every PyKEEN model, its training, rank-based evaluation and ``predict_all``, from now on.

    Leaving ``with patch():``, or ``close()`` on the result, restores PyKEEN, unless another patch is open.
    """
    _check_version()
    from .patching import apply_patch

    return apply_patch()


def explain(model: Any, optimizer: Optimizer | None = None) -> None:
    """Print what is left to PyKEEN for this model and why, then what runs fused. By default, with Adam."""
    _check_version()
    from .explanation import explanation

    print("\n".join(explanation(model, optimizer)))


def as_model(model: Any) -> Model:
    """A PyKEEN model's current tables in eval mode, as ranking and top-k take them."""
    _check_version()
    from .tables import served

    return served(model)


def convert(model: Any) -> Model:
    """An independent model with a PyKEEN model's scores, ids, device, dtype and mode. It runs without PyKEEN.

    Raises a ``ValueError`` that names what would change the scores and cannot be represented, and warns
    of what only training would miss.
    """
    _check_version()
    from .conversion import convert_model

    return convert_model(model)
