"""``KnownTriples``: a graph as sorted keys, from which a query's true answers are one binary search away."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from .models import Model
from .models.ids import columns
from .targets import Target, layout

_KEY_BITS = 63


class Sets(NamedTuple):
    """A set for each query, as the sweep ops take it: ``members[spans[b, 0]:spans[b, 1]]``, increasing."""

    spans: Tensor
    members: Tensor


class _Index(NamedTuple):
    """Distinct (key, member) entries, sorted by key and then by member."""

    keys: Tensor
    members: Tensor

    @staticmethod
    def build(keys: Tensor, members: Tensor, key_limit: int, member_limit: int) -> "_Index":
        shift = member_limit.bit_length()
        if key_limit.bit_length() + shift <= _KEY_BITS:
            entries = torch.unique(keys << shift | members)
            return _Index(entries >> shift, entries & ((1 << shift) - 1))
        # An entry does not fit one integer, so it takes a sort for each part.
        members, order = members.sort()
        keys, order = keys[order].sort(stable=True)
        members = members[order]
        first = torch.ones_like(keys, dtype=torch.bool)
        first[1:] = (keys[1:] != keys[:-1]) | (members[1:] != members[:-1])
        return _Index(keys[first], members[first])

    def sets(self, keys: Tensor) -> Sets:
        return Sets(torch.searchsorted(self.keys, torch.stack([keys, keys + 1], dim=1)), self.members)


def _pair_keys(pairs: Tensor, height: int, width: int) -> Tensor:
    """One integer for each pair of ids below ``height`` and ``width``."""
    if height * width >= 2**_KEY_BITS:
        raise ValueError(f"pairs of ids up to {height - 1} and {width - 1} are too large to index")
    return pairs[:, 0].long() * width + pairs[:, 1]


class Answers(NamedTuple):
    """The index for one target. Its pairs of ids are below ``height`` and ``width``."""

    keys: Tensor
    members: Tensor
    height: int
    width: int

    def of(self, pairs: Tensor) -> Sets:
        """The known answers of each pair. This compiles, and makes no host sync."""
        pairs = pairs.long()
        # An id past the graph's largest would pass for another pair.
        inside = (pairs[:, 0] < self.height) & (pairs[:, 1] < self.width)
        keys = torch.where(inside, _pair_keys(pairs, self.height, self.width), -1)
        return _Index(self.keys, self.members).sets(keys)


def _for_training_too() -> torch.inference_mode:
    """A loss saves the index for backward, which autograd refuses for tensors made in inference mode."""
    return torch.inference_mode(False)


class KnownTriples:
    """An index of ``(T, 3)`` true triples, in any order and with any repeats. It copies what it needs."""

    def __init__(self, triples: Tensor) -> None:
        columns("triples", triples, 3)
        #: One more than the largest head, relation and tail id.
        self._limits: tuple[int, ...] = (0, 0, 0)
        if len(triples):
            extremes = [torch.stack(column.aminmax()) for column in triples.unbind(1)]
            smallest, (h, r, t) = torch.stack(extremes, dim=1).tolist()
            if min(smallest) < 0:
                raise IndexError(f"known triples must not hold negative ids, got {min(smallest)}")
            self._limits = (h + 1, r + 1, t + 1)
        # Built now, since compiled code cannot. Few programs ask for relations, so that index waits.
        with _for_training_too():
            self._indexes = {"tail": self._build("tail", triples), "head": self._build("head", triples)}

    def __len__(self) -> int:
        """The number of distinct triples."""
        return self._indexes["tail"].keys.shape[0]

    def __repr__(self) -> str:
        return f"KnownTriples({len(self)} triples on {self.device})"

    @property
    def device(self) -> torch.device:
        return self._indexes["tail"].keys.device

    def to(self, device: torch.device | str) -> "KnownTriples":
        """The same index on ``device``."""
        if torch.device(device) == self.device:
            return self
        moved = copy.copy(self)
        with _for_training_too():
            moved._indexes = {
                target: _Index(keys.to(device), members.to(device))
                for target, (keys, members) in self._indexes.items()
            }
        return moved

    def index(self, target: Target) -> Answers:
        height, width = self._limits[layout(target).given]
        if target not in self._indexes:
            keys, tails = self._indexes["tail"]
            relations = max(1, self._limits[1])
            triples = torch.stack([keys // relations, keys % relations, tails], dim=1)
            self._indexes[target] = self._build(target, triples)
        return Answers(*self._indexes[target], height, width)

    def answers(self, target: Target, pairs: Tensor) -> Sets:
        return self.index(target).of(pairs)

    def surely_holds(self, triples: Tensor) -> bool:
        """A cheap test that all ``triples`` are known. It says no where it would not be cheap."""
        heads, relations, tails = self._limits
        if not 0 < len(self) <= 64 * len(triples) or heads * relations * tails >= 2**_KEY_BITS:
            return False
        triples = triples.to(self.device)
        if (triples >= triples.new_tensor(self._limits)).any():
            return False
        keys, members = self._indexes["tail"]
        wanted = _pair_keys(triples, heads, relations) * tails + triples[:, 2]
        return bool(locate(wanted, keys * tails + members)[1].all())

    def _build(self, target: Target, triples: Tensor) -> _Index:
        parts = layout(target)
        pairs, answers = parts.split(triples.long())
        height, width = self._limits[parts.given]
        keys = _pair_keys(pairs, height, width)
        return _Index.build(keys, answers, height * width, self._limits[parts.column])


def as_known(known: KnownTriples | Tensor, model: Model) -> KnownTriples:
    """Index a tensor, and check that the model has every id."""
    if isinstance(known, Tensor):
        columns("known", known, 3)
        known = KnownTriples(known)
    elif not isinstance(known, KnownTriples):
        raise TypeError(f"known must be KnownTriples or a tensor of triples, got {type(known).__name__}")
    heads, relations, tails = known._limits
    for kind, limit, count in (
        ("entity", max(heads, tails), model.num_entities),
        ("relation", relations, model.num_relations),
    ):
        if limit > count:
            raise IndexError(f"known holds the {kind} id {limit - 1}, outside 0 to {count - 1}")
    return known


def locate(ids: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Where each id is among increasing candidates, and whether it is there at all."""
    places = torch.searchsorted(candidates, ids.contiguous())
    return places, torch.nn.functional.pad(candidates, (0, 1), value=-1)[places] == ids


def filter_sets(
    known: Answers,
    pairs: Tensor,
    candidates: Tensor | None,
    also_known: Tensor | None = None,
) -> Sets:
    """What each pair's query leaves out, on the pairs' device; as places among ``candidates`` if given.

    ``also_known`` adds one more true answer for each pair. The work follows the size of the pairs' own
    answers, not of the graph.
    """
    if not len(pairs):
        return Sets(pairs, pairs[:, 0])
    if candidates is None and also_known is None and known.keys.device == pairs.device:
        return known.of(pairs)
    limit = int(pairs.max()) + 1
    distinct, groups = torch.unique(_pair_keys(pairs, limit, limit), return_inverse=True)
    distinct_pairs = torch.stack([distinct // limit, distinct % limit], dim=1)
    spans, members = known.of(distinct_pairs.to(known.keys.device))
    sizes = spans[:, 1] - spans[:, 0]
    owners = torch.repeat_interleave(sizes)
    places = torch.arange(len(owners), device=known.keys.device) + (spans[:, 1] - sizes.cumsum(0))[owners]
    owners, members = owners.to(pairs.device), members[places].to(pairs.device)
    if also_known is not None:
        owners, members = torch.cat([owners, groups]), torch.cat([members, also_known])
        owners, members = _Index.build(owners, members, len(distinct), int(members.max()) + 1)
    if candidates is not None:
        places, found = locate(members, candidates)
        owners, members = owners[found], places[found]
    spans, members = _Index(owners, members).sets(torch.arange(len(distinct), device=pairs.device))
    return Sets(spans[groups], members)
