"""A graph in the form that ``ops.propagate`` takes, and the weights of its edges."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from ..query.layers import keeping_values

#: The ends of an edge (0: head, 1: tail) whose degrees within the relation its weight depends on.
EDGE_WEIGHTINGS = {"symmetric": (0, 1), "inverse_in_degree": (1,), "inverse_out_degree": (0,)}
#: A hub's edges are cut into bundles of this many, which evens out the work and shortens the sums.
BUNDLE_EDGES = 256
_COVER_ROUNDS = 8


class BundledGraph(nn.Module):
    """Checked ``(E, 3)`` triples, as bundles of edges that share their relation and one end, the centre.

    A bundle takes one matrix product, so each edge picks as its centre the end that makes for few of them:
    FB15k-237's 272,115 edges make about 30,000. The centre weighs 1, and the other end what the edge does.
    """

    relations: Tensor
    starts: Tensor
    nodes: Tensor
    is_centre: Tensor
    #: Each entry's place in the triples; 0 for a centre.
    edges: Tensor
    #: For both ends of each entry's edge, a number that the edges of that relation and node share.
    groups: Tensor
    #: The size of each of those groups.
    degrees: Tensor

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        super().__init__()
        self.num_relations, self.num_edges = num_relations, len(triples)
        for name, value in _bundle(triples.long(), num_entities, num_relations).items():
            self.register_buffer(name, value, persistent=False)

    def weights(self, weighting: str, dropout: float, dtype: torch.dtype) -> Tensor:
        """A weight for each of ``nodes``: zero for a dropped edge. Degrees count the edges that are kept."""
        if not dropout:
            return _mean([self.degrees[end] for end in EDGE_WEIGHTINGS[weighting]], dtype).reciprocal_()
        draws = torch.rand(self.nodes.shape, device=self.nodes.device, dtype=torch.float32)
        return self.kept_weights(weighting, draws >= dropout, dtype)

    def kept_weights(self, weighting: str, kept: Tensor, dtype: torch.dtype) -> Tensor:
        """The same, given whether each entry's edge is kept."""
        ends, kept = EDGE_WEIGHTINGS[weighting], (kept | self.is_centre).int()
        return kept / _mean([_degrees(self.groups[end], kept) for end in ends], dtype).clamp_(min=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(partial(keeping_values, fn), recurse)

    def extra_repr(self) -> str:
        return f"edges={self.num_edges}, bundles={len(self.relations)}"


def _degrees(groups: Tensor, kept: Tensor) -> Tensor:
    return torch.zeros_like(kept).scatter_add_(0, groups, kept).gather(0, groups)


def _mean(degrees: list[Tensor], dtype: torch.dtype) -> Tensor:
    """The geometric one."""
    first = degrees[0].to(dtype)
    return first if len(degrees) == 1 else first.mul_(degrees[1].to(dtype)).sqrt_()


def _centre_on_tails(groups: Tensor, relations: Tensor, num_relations: int) -> Tensor:
    """For each edge, whether its tail is the centre. The centres are a small vertex cover of each relation.

    Where one end has no other open edge, the other end is the best centre, and takes all of its edges. What
    that rule leaves open goes to whichever side of the relation has fewer nodes.
    """
    count = len(relations)
    on_tails, edges = torch.zeros(count, dtype=torch.bool, device=groups.device), _range(count, groups)

    def degrees(ids: Tensor) -> Tensor:
        return ids.bincount(minlength=count)[ids]

    for _ in range(_COVER_ROUNDS):
        for end in (0, 1):
            own, other = groups[end, edges], groups[1 - end, edges]
            taken = own[degrees(other) == 1].bincount(minlength=count)[own] > 0
            on_tails[edges[taken]] = bool(end)
            edges = edges[~taken]
    left = relations[edges]
    heads, tails = (left.bincount(1 / degrees(ids).double(), num_relations) for ids in groups[:, edges])
    on_tails[edges] = (tails < heads)[left]
    return on_tails


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _bundle(triples: Tensor, num_entities: int, num_relations: int) -> dict[str, Tensor]:
    count, relations, ends = len(triples), triples[:, 1], triples[:, ::2].T
    groups = torch.stack([(relations * num_entities + end).unique(return_inverse=True)[1] for end in ends])
    side = _centre_on_tails(groups, relations, num_relations).long()

    # Within a relation, stars of like size lie together: a GPU walks several at once.
    stars = 2 * groups[side, _range(count, side)] + side
    order = stars.argsort(stable=True)
    order = order[(relations * (count + 1) + stars.bincount()[stars])[order].argsort(stable=True)]
    sizes = stars[order].unique_consecutive(return_counts=True)[1]
    places = _range(count, side) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    opens = places % BUNDLE_EDGES == 0
    side, bundle, firsts = side[order], opens.cumsum(0) - 1, order[opens]

    # A bundle lists its heads, then its tails: so the centre comes before the other ends, or after them.
    leaves = bundle.bincount()
    lengths = torch.where(side[opens, None] == _range(2, side), 1, leaves[:, None])
    starts = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
    is_centre = torch.zeros(count + len(firsts), dtype=torch.bool, device=side.device)
    is_centre[starts[2 * _range(len(firsts), side) + side[opens]]] = True
    nodes = starts.new_empty(len(is_centre))
    nodes[is_centre], nodes[~is_centre] = ends[side[opens], firsts], ends[1 - side, order]
    # Each centre is alone in its groups, and so has degree 1.
    entry_groups = starts.new_empty(2, len(nodes))
    entry_groups[:, is_centre], entry_groups[:, ~is_centre] = (
        count + _range(len(firsts), side),
        groups[:, order],
    )
    return {
        "relations": relations[firsts],
        "starts": starts,
        "nodes": nodes,
        "is_centre": is_centre,
        "edges": torch.zeros_like(nodes).masked_scatter(~is_centre, order),
        "groups": entry_groups,
        "degrees": torch.stack(
            [_degrees(ids, torch.ones_like(ids, dtype=torch.int32)) for ids in entry_groups]
        ),
    }
