"""Models: tables and one interaction."""

from .model import Model

__all__ = ["Model"]
