"""PyKEEN's LCWA training with sparse labels, and with the fused loss where it is the model's."""

import copy
from typing import Any

import numpy as np
import torch
from pykeen import losses
from pykeen.training import LCWATrainingLoop
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..known import Sets
from ..losses.one_vs_all import query_losses
from ..nn import Fused, Query, Rows
from .fallbacks import attempt, require
from .inspection import CannotConvert, check_unchanged, is_foreign
from .scoring import Scorer, current_method

_their_loader = LCWATrainingLoop._create_training_data_loader
_their_step = LCWATrainingLoop._process_batch
_MARGIN_LOSSES = (losses.MarginPairwiseLoss, losses.MarginRankingLoss, losses.SoftMarginRankingLoss)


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


def link_of(scorer: Scorer, smoothing: float = 0.0) -> str:
    """The fused loss that equals the model's; or ``margin``, which needs the scores but no dense labels."""
    loss = scorer.model.loss
    check_unchanged("the loss", loss, type(loss))
    for name, layer in loss.named_children():
        check_unchanged(f"the loss's {name}", layer, type(layer))
    if scorer.size_term:
        raise CannotConvert("its scores have a term in the batch size")
    if loss.reduction in ("mean", "sum") and 0 <= smoothing <= 1:
        if type(loss) is losses.CrossEntropyLoss:
            return "softmax"
        if type(loss) is losses.BCEWithLogitsLoss and loss.pos_weight is None:
            return "sigmoid"
        if type(loss) is losses.SoftplusLoss and not smoothing and loss.margin == 0:
            activation = loss.margin_activation
            if type(activation) is nn.Softplus and activation.beta == 1:
                return "sigmoid"
        if (
            type(loss) in _MARGIN_LOSSES
            and not smoothing
            and type(loss.margin_activation) in (nn.ReLU, nn.Softplus)
        ):
            return "margin"
    raise CannotConvert(f"this {type(loss).__name__} has no fused form")


def process_batch(
    self: Any, batch: Any, start: int, stop: int, label_smoothing: float = 0.0, slice_size: int | None = None
) -> Tensor:
    model, column, smoothing = self.model, self.target, label_smoothing or 0.0
    # A loop keeps the method that its model had when it was made.
    loop = copy.copy(self)
    loop.score_method = current_method(model, self.score_method)
    with attempt("the LCWA loss"):
        scorer = Scorer(model, self.mode)
        require(isinstance(batch, SparseBatch) and batch.keys() == {"pairs"}, "the labels are dense")
        require(column != 1, "its targets are relations")
        require(not is_foreign(self._process_batch_static), "_process_batch_static was replaced")
        require(loop.score_method == getattr(model, f"score_{'hrt'[column]}"), "the loop has its own scores")
        require(not (slice_size and slice_size < self.num_targets), "slice_size is set")
        require(self.num_targets == batch.labels.shape[1], "the loop has another number of targets")
        return fused_loss(scorer, column, batch, start, stop, smoothing)
    return _their_step(loop, batch, start, stop, label_smoothing, slice_size)


def fused_loss(
    scorer: Scorer, column: int, batch: SparseBatch, start: int, stop: int, smoothing: float = 0.0
) -> Tensor:
    pairs, labels = batch["pairs"][start:stop].to(scorer.device), batch.labels[start:stop]
    require((labels.data == 1).all(), "a training triple is given twice")
    require(1 < labels.shape[1] == scorer.entities[0].max_id, "the labels are not one for each entity")
    link = link_of(scorer, smoothing)
    return _loss(scorer, column, pairs, labels, link, smoothing) + scorer.model.collect_regularization_term()


def _loss(scorer: Scorer, column: int, pairs: Tensor, labels: Any, link: str, smoothing: float) -> Tensor:
    (size, count), heads, loss = labels.shape, column == 0, scorer.model.loss
    sides, shapes = scorer.look_up_pairs(column, pairs, None)

    def dense_loss(scores: Tensor) -> Tensor:
        target = torch.from_numpy(labels.toarray()).to(scorer.device)
        return loss.process_lcwa_scores(scores, target, label_smoothing=smoothing, num_entities=count)

    fits = False
    with attempt("the LCWA loss"):
        scorer.check_outputs(sides)
        fits = True
    if not fits:
        return dense_loss(scorer.scores(sides, shapes))
    rows = [[lookup.rows() for lookup in side] for side in sides]
    interaction = scorer.interaction
    query = interaction.query(heads, rows[2 - column], rows[1])
    tables = interaction.shared_candidates(heads, rows[column])
    ends, members = [
        torch.from_numpy(x.astype(np.int64)).to(scorer.device) for x in (labels.indptr, labels.indices)
    ]
    positives = Sets(torch.stack([ends[:-1], ends[1:]], dim=1), members)
    if link == "sigmoid":
        on, off = 1 - smoothing, smoothing / (count - 1)
        divisor = size * count if loss.reduction == "mean" else 1
        return query_losses(query, tables, positives, link, on, off, "sum", divisor)
    answers = ends.diff()
    owners = torch.repeat_interleave(answers, output_size=len(members))
    if link == "margin":
        total = _margin_loss(loss, query.sweep(tables), owners, members)
        return total / (answers * (count - answers)).sum() if loss.reduction == "mean" else total
    if not isinstance(query, Fused):
        return dense_loss(query.sweep(tables))
    # A pair's answers share a label of 1, so their part differs between pairs and is scored apart.
    queries = query.rows.gather()

    def select(ids: Tensor | None) -> Query:
        return Fused(query.form, Rows(queries, ids), query.weights)

    true = select(owners).paired([Rows(table, members) for table in tables]).squeeze(1)
    total = query_losses(select(None), tables, positives, link, smoothing / count, smoothing / count, "sum")
    total = total - (1 - smoothing) * (true / answers[owners]).sum()
    return total / size if loss.reduction == "mean" else total


def _margin_loss(loss: Any, scores: Tensor, owners: Tensor, members: Tensor) -> Tensor:
    """The sum over each true answer against each of its pair's false ones."""
    true = scores[owners, members].unsqueeze(1)
    # Both activations are zero and flat there.
    false = scores.index_put((owners, members), scores.new_full((), -torch.inf))
    return loss.margin_activation(false.index_select(0, owners).sub_(true - loss.margin)).sum()
