"""The softmax over all shards, from each shard's largest score and sum of exponentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .. import ops
from ..definitions.arguments import Sweep
from ..evaluation.driver import check_model
from ..losses.options import Reduction, Side, check_options, reduced
from ..models import Model
from ..ops.library import as_now, final, gradient_slots
from ..ops.losses import sweep_loss_backward
from ..targets import entity_and_relation, layout
from .collectives import stacked, with_value
from .model import ShardedModel, checked_batch


def cross_entropy(
    model: ShardedModel,
    triples: Tensor,
    target: Side = "tail",
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """``kk.losses.cross_entropy`` of the whole model.

    Every process must call backward, which gives each of its parameters the complete gradient.
    """
    check_options(target, label_smoothing, reduction)
    triples = checked_batch(model, "triples", triples, "ere", options=(target, label_smoothing, reduction))
    local, heads = model.local, target == "head"
    check_model(local)
    check_batch_norm(local, target)
    pairs, answers = layout(target).split(triples)
    ids, relations = entity_and_relation(target, pairs)
    starts, held = torch.arange(len(triples), device=model.device), model.holds(answers)
    spans, members = torch.stack([starts, starts + held], 1), model.places(answers)
    off = label_smoothing / model.num_entities
    # Filled once all shards are swept, and read in backward.
    normalizers = torch.empty_like(spans, dtype=torch.float64)

    def reduce(x: Sweep, positions: slice | Tensor) -> tuple[Tensor, ...]:
        labels = (spans[positions], members, "softmax", 1 - label_smoothing + off, off)
        setting = (normalizers, positions, x.relation_ids, x.form, labels)
        return (_ShardLoss.apply(setting, x.queries, x.weights, *x.candidates),)

    def sweep_shard() -> Tensor:
        with common_seed(model) as seed:
            seed(1 + dist.get_rank(model.group))
            own, candidates = local.entity_rows(model.places(ids), None)
            # Dropout must leave every shard the same queries.
            seed(0)
            query = local.query(heads, model.fetch(ids, own), relations)
            return query.reduce(local.shared_candidates(heads, candidates), reduce)[0]

    share = model.share_of(sweep_shard)
    losses, largest, sums = share.detach().double().unbind(1)
    # What is left of a shard's loss is minus its scores times their labels.
    labelled = (losses - largest - sums.log()).where(held | bool(off), 0)
    labelled, largest, sums = stacked(torch.stack([labelled, largest, sums]), model.group).unbind(1)
    normalizers[:, 0] = top = largest.amax(0)
    normalizers[:, 1] = total = (sums * (largest - top).exp()).sum(0)
    return reduced(with_value(share[:, 0], top + labelled.sum(0) + total.log()), reduction)


def check_batch_norm(local: Model, target: Side) -> None:
    if local.folds_heads(target == "head") and local.interaction.mixes_batch:
        raise ValueError(
            f"{type(local).__name__}'s BatchNorm would see the heads of one shard only; "
            "train it with inverse_relations=True, got target='head' without"
        )


class _ShardLoss(torch.autograd.Function):
    """``sweep_loss``'s results side by side. Its gradient takes the probabilities among all shards."""

    @staticmethod
    def forward(
        ctx: Any, setting: Any, queries: Tensor, weights: Tensor | None, *candidates: Tensor
    ) -> Tensor:
        ctx.setting, ctx.slots = setting, gradient_slots((queries, list(candidates), weights))[1]
        tables = (queries, weights, *candidates)
        ctx.save_for_backward(*[None if x is None else as_now(x) for x in tables], *tables)
        *_, relation_ids, form, labels = setting
        x = Sweep(queries, list(candidates), weights, relation_ids, form)
        return torch.column_stack(ops.sweep_loss(*x.flat(*labels)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normalizers, positions, relation_ids, form, labels = ctx.setting
        saved = ctx.saved_tensors
        queries, weights, *candidates = saved[: len(saved) // 2]
        x, normalizers = Sweep(queries, candidates, weights, relation_ids, form), normalizers[positions]
        grads = final(
            sweep_loss_backward(grad[:, 0], normalizers.to(grad.dtype), *x.flat(*labels, ctx.slots)),
            [grad, *saved],
        )
        # A table that was passed twice has one gradient, which goes to its first place.
        waiting = dict(enumerate(grads))
        query_grad, *others = [waiting.pop(slot, None) for slot in ctx.slots]
        return None, query_grad, None if weights is None else others.pop(), *others


@contextmanager
def common_seed(model: ShardedModel) -> Iterator[Any]:
    """Yields a function that seeds the device by an offset from a number that all processes share."""
    device = model.device
    common = int(stacked(torch.randint(2**62, (), device=device), model.group)[0])
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    try:
        yield lambda offset: generator.manual_seed(common + offset)
    finally:
        generator.set_state(state)
