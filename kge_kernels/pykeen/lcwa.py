"""PyKEEN's LCWA training with sparse labels, and with the fused loss where it is the model's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pykeen import losses
from pykeen.training import LCWATrainingLoop
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..known import Sets
from ..losses.one_vs_all import query_losses
from ..nn import Fused, Query, Rows
from ..ops import Form
from .fallbacks import attempt, note, require
from .inspection import CannotConvert, check_unchanged
from .scoring import current_method, scorer_of

_their_loader = LCWATrainingLoop._create_training_data_loader
_their_step: Any = LCWATrainingLoop._process_batch_static
_JOB = "the LCWA loss"
_MARGIN_LOSSES = (losses.MarginPairwiseLoss, losses.MarginRankingLoss, losses.SoftMarginRankingLoss)
#: Beyond these scores, PyKEEN's loss after a float32 sigmoid saturates and loses its gradient.
_UNSATURATED = (-27.0, 16.0)


class SparseBatch(dict[str, Tensor]):
    """A batch whose dense ``target`` is made only for those who ask for it."""

    #: A SciPy CSR matrix with a row for each pair.
    labels: Any

    def __missing__(self, key: str) -> Tensor:
        if key != "target":
            raise KeyError(key)
        return self.setdefault(key, torch.from_numpy(self.labels.toarray()))

    def __contains__(self, key: object) -> bool:
        return key == "target" or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _SparseInstances(Dataset[Any]):
    def __init__(self, instances: Any) -> None:
        self.instances = instances

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, index: int) -> Any:
        return self.instances[index]

    def __getitems__(self, indices: list[int]) -> SparseBatch:
        batch = SparseBatch(pairs=torch.from_numpy(self.instances.pairs[indices]))
        batch.labels = self.instances.compressed[indices].sorted_indices()
        return batch


def _whole(batch: Any) -> Any:
    return batch


def create_training_data_loader(self: Any, triples_factory: Any, sampler: Any, **kwargs: Any) -> Any:
    loader: Any = _their_loader(self, triples_factory, sampler, **kwargs)
    usual = type(self) is LCWATrainingLoop and kwargs.get("batch_size") and "collate_fn" not in kwargs
    if not usual or loader.dataset.loss_weighter is not None:
        return loader
    return DataLoader(_SparseInstances(loader.dataset), collate_fn=_whole, **kwargs)


def _kind_of(loss: Any, smoothing: float) -> str:
    """The link of the fused loss that equals this one, or else its formula on scores and sparse labels."""
    kind, activation = type(loss), getattr(loss, "margin_activation", None)
    for layer in loss.modules():
        check_unchanged("the loss", layer, type(layer))
    if loss.reduction in ("mean", "sum") and 0 <= smoothing <= 1:
        if kind is losses.CrossEntropyLoss:
            return "softmax"
        if kind is losses.BCEWithLogitsLoss and loss.pos_weight is None:
            return "sigmoid"
        if kind is losses.BCEAfterSigmoidLoss:
            return "after sigmoid"
        if kind is losses.NSSALoss and not smoothing:
            return "adversarial"
        if kind in _MARGIN_LOSSES and not smoothing and type(activation) in (nn.ReLU, nn.Softplus):
            return "margin"
        is_softplus = type(activation) is nn.Softplus and activation.beta == 1
        if kind is losses.SoftplusLoss and not smoothing and loss.margin == 0 and is_softplus:
            return "sigmoid"
    raise CannotConvert(
        f"this {kind.__name__} has no fused form; CrossEntropyLoss and an unweighted BCEWithLogitsLoss do"
    )


def _positives(batch: Any, rows: slice, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each label 1, in order."""
    # Those who were handed the dense labels may have changed them.
    if "target" in batch.keys():  # noqa: SIM118
        labels = batch["target"][rows]
        owners, members = labels.nonzero().T.contiguous()
        values = labels[owners, members]
    else:
        labels = batch.labels[rows].tocoo()
        owners, members, values = map(torch.from_numpy, (labels.row, labels.col, labels.data))
    require(labels.shape[1] == count > 1, "the labels are not one for each entity")
    require((values == 1).all(), "a label is not 0 or 1; remove repeated training triples")
    return owners.to(device, torch.int64), members.to(device, torch.int64)


def process_batch(
    model: Any,
    score_method: Any,
    loss: Any,
    num_targets: int | None,
    mode: Any,
    batch: Any,
    start: int | None,
    stop: int | None,
    label_smoothing: float = 0.0,
    slice_size: int | None = None,
) -> Tensor:
    # A loop keeps the method that its model had when it was made.
    method, smoothing, rows = current_method(model, score_method), label_smoothing or 0.0, slice(start, stop)
    arguments = model, method, loss, num_targets, mode, batch, start, stop, label_smoothing, slice_size
    scorer, kind = scorer_of(model, mode, _JOB), None
    if scorer is None:
        return _their_step(*arguments)
    count = scorer.entities[0].max_id
    with attempt(_JOB):
        require(method in (model.score_h, model.score_t), "the loop's target is not 'head' or 'tail'")
        require(num_targets == count, "its entity representations have spare rows")
        require(not (slice_size and slice_size < count), "slice_size is set; the fused loss needs none")
        require(batch.get("weights") is None, "the loop has a loss_weighter")
        require(not scorer.size_term, "its scores have a term in the batch size; set exact=False")
        owners, members = _positives(batch, rows, count, scorer.device)
        kind = _kind_of(loss, smoothing)
    if kind is None:
        return _their_step(*arguments)

    def dense_loss(scores: Tensor) -> Tensor:
        labels = batch["target"][rows].to(scorer.device)
        return loss.process_lcwa_scores(scores, labels, label_smoothing=smoothing, num_entities=count)

    column, pairs = 0 if method == model.score_h else 2, batch["pairs"][rows].to(scorer.device)
    sides, shapes = scorer.look_up_pairs(column, pairs, None)
    interaction = None
    with attempt(_JOB):
        interaction = scorer.interaction_for(sides)
    if interaction is None:
        return dense_loss(scorer.scores(sides, shapes)) + model.collect_regularization_term()
    found = [[lookup.rows() for lookup in side] for side in sides]
    query = interaction.query(column == 0, found[2 - column], found[1])
    tables = interaction.shared_candidates(column == 0, found[column])
    value = _loss(loss, kind, smoothing, query, tables, (len(pairs), count), owners, members, dense_loss)
    return value + model.collect_regularization_term()


def _loss(
    loss: Any,
    kind: str,
    smoothing: float,
    query: Query,
    tables: Sequence[Tensor],
    shape: tuple[int, int],
    owners: Tensor,
    members: Tensor,
    dense_loss: Callable[[Tensor], Tensor],
) -> Tensor:
    size, count = shape
    ends = torch.searchsorted(owners, torch.arange(size + 1, device=owners.device))
    positives, answers = Sets(torch.stack([ends[:-1], ends[1:]], dim=1), members), ends.diff()
    if kind == "adversarial":
        return _adversarial_loss(loss, query.sweep(tables), owners, members)
    if kind == "margin":
        total = _margin_loss(loss, query.sweep(tables), owners, members)
        return total / (answers * (count - answers)).sum() if loss.reduction == "mean" else total
    if kind == "after sigmoid":
        scores = query.sweep(tables)
        low, high = scores.detach().aminmax()
        if not _UNSATURATED[0] < low <= high < _UNSATURATED[1]:
            note(_JOB, "some scores saturate the sigmoid of BCEAfterSigmoidLoss; BCEWithLogitsLoss has none")
            return dense_loss(scores)
        query, tables = Fused(Form("given"), Rows(scores)), []
    if kind != "softmax":
        on, off = 1 - smoothing, smoothing / (count - 1)
        divisor = size * count if loss.reduction == "mean" else 1
        return query_losses(query, tables, positives, "sigmoid", on, off, "sum", divisor)
    if not isinstance(query, Fused):
        note(_JOB, "this interaction's scores come from more than one kernel")
        return dense_loss(query.sweep(tables))
    # A pair's answers share a label of 1, so their part differs between pairs and is scored apart.
    queries = query.rows.gather()

    def select(ids: Tensor | None) -> Query:
        some = Fused(query.form, Rows(queries, ids), query.weights)
        if query.relation_ids is not None:
            some.relation_ids = query.relation_ids if ids is None else query.relation_ids[ids]
        return some

    true = select(owners).paired([Rows(table, members) for table in tables]).squeeze(1)
    total = query_losses(select(None), tables, positives, kind, smoothing / count, smoothing / count, "sum")
    total = total - (1 - smoothing) * (true / answers[owners]).sum()
    return total / size if loss.reduction == "mean" else total


def _adversarial_loss(loss: Any, scores: Tensor, owners: Tensor, members: Tensor) -> Tensor:
    """The true answers' term, and each pair's false ones weighted by their softmax."""
    false = scores.detach() * loss.inverse_softmax_temperature
    weights = false.index_put_((owners, members), false.new_full((), -torch.inf)).softmax(1)
    terms = (weights * nn.functional.softplus(scores + loss.margin)).sum(1)
    return loss.factor * (loss.positive_loss_term(scores[owners, members]) + loss._reduction_method(terms))


def _margin_loss(loss: Any, scores: Tensor, owners: Tensor, members: Tensor) -> Tensor:
    """The sum over each true answer against each of its pair's false ones."""
    true = scores[owners, members].unsqueeze(1)
    # Both activations are zero and flat there.
    false = scores.index_put((owners, members), scores.new_full((), -torch.inf))
    return loss.margin_activation(false.index_select(0, owners).sub_(true - loss.margin)).sum()
