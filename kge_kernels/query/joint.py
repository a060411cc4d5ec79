"""Work on all of a relation's tensors together, once for each distinct relation."""

from collections.abc import Sequence

from torch import Tensor

from .distinct import distinct
from .rows import Rows


def distinct_parts(parts: Sequence[Rows]) -> tuple[Sequence[Rows], Tensor | None]:
    """``distinct`` for the tensors of an interaction that ``joins_relation``. They have equal ids, if any."""
    rows = parts[0].table.shape[0]
    if any([part.ids is None or part.table.shape[0] != rows for part in parts]):
        return parts, None
    used, ids = distinct(parts[0])
    return [Rows(part.table, used.ids) for part in parts], ids
