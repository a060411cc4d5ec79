"""Arguments that may be a name, a class or an instance."""

from collections.abc import Mapping
from typing import Any


def check_kwargs(name: str, hint: object, kwargs: Mapping[str, Any] | None) -> None:
    """Keyword arguments are for a name or a class. An instance is built already."""
    if kwargs and not (hint is None or isinstance(hint, str | type)):
        raise ValueError(
            f"{name} is an instance, which takes no keyword arguments, got {hint!r} and {dict(kwargs)}: "
            "pass its name or class with them, or build it with them"
        )
