"""The bridge to PyKEEN, which is imported only when one of these functions is called."""

from typing import Any

from ..models import Model

__all__ = ["convert"]


def convert(model: Any) -> Model:
    """An independent model with a PyKEEN model's scores, ids, device, dtype and mode. It runs without PyKEEN.

    Raises a ``ValueError`` that names what would change the scores and cannot be represented, and warns
    of what only training would miss.
    """
    from .conversion import convert_model

    return convert_model(model)
