"""What the expert makes of a sweep: scores, filtered ranks, top-k and cross-entropy."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.expert import tricks
from bench.expert.sweeps import Sweep
from bench.expert.tricks import fused, varying


def _join(sweep: Sweep, blocks: list[Tensor]) -> Tensor:
    joined = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
    if sweep.order is not None:
        joined = joined.index_select(0, sweep.order.argsort())
    return joined.add_(sweep.offset) if sweep.offset is not None and joined.is_floating_point() else joined


def scores(sweep: Sweep) -> Tensor:
    return _join(sweep, [block.finish(block.raw) for block in sweep.blocks()])


class Answers:
    """The known answers to each (relation, entity) query, sorted by query."""

    def __init__(self, given: Tensor, relations: Tensor, answers: Tensor, num_entities: int) -> None:
        self.num_entities = num_entities
        self.keys, order = (relations * num_entities + given).sort()
        self.answers = answers[order]

    def lookup(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Every (index into ``keys``, answer) pair."""
        first = torch.searchsorted(self.keys, keys)
        counts = torch.searchsorted(self.keys, keys, right=True) - first
        owners = torch.repeat_interleave(counts)
        shift = (first - counts.cumsum(0) + counts).index_select(0, owners)
        return owners, self.answers.index_select(0, torch.arange(len(owners), device=keys.device) + shift)


@fused
def _above_minus_below(raw: Tensor, rows: Tensor, true: Tensor) -> Tensor:
    return raw.index_select(0, rows).sub_(true[:, None]).sign_().sum(1, dtype=torch.float32)


def ranks(
    sweep: Callable[[Tensor, Tensor], Sweep], given: Tensor, relations: Tensor, true: Tensor, known: Answers
) -> Tensor:
    """Realistic filtered ranks, sorted by query. ``known`` must hold the true answers too."""
    size = known.num_entities
    keys, order = (relations * size + given).sort()
    true, rows = true[order], torch.arange(len(keys), device=keys.device)
    if "sharing" in tricks.enabled:
        keys, rows = keys.unique_consecutive(return_inverse=True)
    owners, answers = known.lookup(keys)
    # Where each query's triples and known answers start, on the host: the loop then never waits for a GPU.
    queries = torch.arange(len(keys) + 1, device=keys.device)
    triple_starts, answer_starts = (torch.searchsorted(x, queries).tolist() for x in (rows, owners))
    balances, stop = torch.empty(len(true), device=keys.device), 0
    for raw, _ in sweep(keys % size, keys // size).blocks():
        start, stop = stop, stop + len(raw)
        triples, filtered = (slice(starts[start], starts[stop]) for starts in (triple_starts, answer_starts))
        local = rows[triples] - start
        true_scores = raw[local, true[triples]]
        raw[owners[filtered] - start, answers[filtered]] = -torch.inf
        balances[triples] = _above_minus_below(varying(raw), varying(local), varying(true_scores))
    return 1 + (size + balances.double()) / 2


def _largest(raw: Tensor, k: int, group: int = 32) -> tuple[Tensor, Tensor]:
    """The k best lie in the k groups with the best maxima, and a maximum is far cheaper than `topk`."""
    count = raw.shape[1] // group
    if count < 4 * k or len(raw) < 8:
        return raw.topk(k)
    best = raw[:, : count * group].unflatten(1, (group, count)).amax(1).topk(k, sorted=False).indices
    members = best[:, None] + count * torch.arange(group, device=raw.device)[:, None]
    rest = torch.arange(count * group, raw.shape[1], device=raw.device).expand(len(raw), -1)
    shortlist = torch.cat([members.flatten(1), rest], 1)
    values, places = raw.gather(1, shortlist).topk(k)
    return values, shortlist.gather(1, places)


def topk(sweep: Sweep, k: int) -> tuple[Tensor, Tensor]:
    values, ids = [], []
    for raw, finish in sweep.blocks():
        best, where = _largest(raw, k)
        values.append(finish(best))
        ids.append(where)
    return _join(sweep, values), _join(sweep, ids)


def cross_entropy(sweep: Sweep, true: Tensor) -> Tensor:
    """The mean loss. Its backward pass runs here too."""
    true = (true if sweep.order is None else true[sweep.order])[:, None]
    losses: list[Tensor] = []

    def gradient(scores: Tensor) -> Tensor:
        start = sum(map(len, losses))
        labels = true[start : start + len(scores)]
        chances = scores.softmax(1)
        chance = chances.gather(1, labels)
        losses.append(-chance.double().log())
        return chances.scatter_(1, labels, chance - 1).div_(len(true))

    sweep.backward(gradient)
    return torch.cat(losses).mean()
