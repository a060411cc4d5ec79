"""Targets: which part of a triple is predicted, and which pair is given."""

from typing import Literal, NamedTuple

from torch import Tensor

Target = Literal["head", "relation", "tail"]


class Layout(NamedTuple):
    #: The target's column in a triple.
    column: int
    #: The other two columns, in order.
    given: "slice[int, int, int | None]"

    @property
    def kind(self) -> str:
        """The target as ``Model.check_ids`` spells it: e for an entity, r for a relation."""
        return "ere"[self.column]

    @property
    def pair_kinds(self) -> str:
        return "ere"[self.given]

    def split(self, triples: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the ``(B, 2)`` pairs and their ``(B,)`` answers."""
        return triples[:, self.given], triples[:, self.column]


_LAYOUTS = {
    "head": Layout(0, slice(1, 3)),
    "relation": Layout(1, slice(0, 3, 2)),
    "tail": Layout(2, slice(0, 2)),
}


def layout(target: Target) -> Layout:
    if not isinstance(target, str) or target not in _LAYOUTS:
        raise ValueError(f"target must be 'head', 'relation' or 'tail', got {target!r}")
    return _LAYOUTS[target]


def entity_and_relation(target: Target, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of pairs that ask for heads or for tails."""
    first, second = pairs.unbind(1)
    return (second, first) if target == "head" else (first, second)
