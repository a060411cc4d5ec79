"""``sampled_loss``: each query's loss against sampled negatives, from their scores.

A negative that equals its query's answer, or is a member of its set, is left out. docs/training.md has the
formulas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import COMPUTE_DTYPES, check_ids, check_like, dense_rows
from .library import backend, define, differentiable, no_second_derivative, optional

LOSSES = ("softmax", "adversarial", "margin")


class _Call(NamedTuple):
    #: ``(B, K)``; without ``true_scores``, those come first in each row.
    scores: Tensor
    true_scores: Tensor | None
    answers: Tensor
    #: ``(K,)`` or ``(B, K)``.
    negatives: Tensor
    spans: Tensor | None
    members: Tensor | None
    loss: str
    margin: float
    temperature: float


def check_loss(loss: str) -> None:
    if loss not in LOSSES:
        raise ValueError(f"loss must be 'softmax', 'adversarial' or 'margin', got {loss!r}")


def _allocate(*args: Any) -> list[Tensor]:
    x = _Call(*args)
    check_loss(x.loss)
    dtype, device = x.scores.dtype, x.scores.device
    if COMPUTE_DTYPES.get(dtype) is not dtype:
        raise TypeError(f"scores must be float32 or float64, got {dtype}")
    check_ids("answers", x.answers, device)
    check_ids("negatives", x.negatives, device, ndims=(1, 2))
    queries, count = x.answers.shape[0], x.negatives.shape[-1]
    if x.negatives.ndim == 2 and x.negatives.shape[0] != queries:
        raise ValueError(f"negatives must have {queries} rows, got shape {tuple(x.negatives.shape)}")
    check_like("scores", x.scores, (queries, count + (x.true_scores is None)), dtype, device)
    if x.true_scores is not None:
        check_like("true_scores", x.true_scores, (queries, 1), dtype, device)
    if (x.spans is None) != (x.members is None):
        raise ValueError("spans and members must be given together, got only one")
    if x.spans is not None and x.members is not None:
        check_like("spans", x.spans, (queries, 2), torch.int64, device)
        check_like("members", x.members, (x.members.numel(),), torch.int64, device)
    inputs = [x.scores, *optional(x.true_scores)]
    return [x.scores.new_empty(queries), *[given.new_empty(given.shape) for given in inputs]]


def _true_and_others(scores: Tensor, true_scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return (scores[:, :1], scores[:, 1:]) if true_scores is None else (true_scores, scores)


def _launch(results: list[Tensor], *args: Any) -> None:
    (losses, *grads), x = results, _Call(*args)
    scores = _true_and_others(dense_rows(x.scores), x.true_scores)
    backend(losses).sampled_loss(losses, *_true_and_others(*grads), *scores, *x[2:])


def _scale(args: Any, ready: Sequence[Tensor], grads: Sequence[Tensor], slots: list[int]) -> list[Tensor]:
    if torch.is_grad_enabled():
        no_second_derivative()
    scaled = [part * grads[0].unsqueeze(1) for part, slot in zip(ready, slots, strict=True) if slot >= 0]
    # One tensor may have been passed for both.
    return [scaled[0] + scaled[1]] if slots == [0, 0] else scaled


#: Returns the ``(B,)`` losses, and then their gradients by ``scores`` and ``true_scores``.
sampled_loss = define(
    "sampled_loss(Tensor scores, Tensor? true_scores, Tensor answers, Tensor negatives, Tensor? spans, "
    "Tensor? members, str loss, float margin, float temperature) -> Tensor[]",
    _allocate,
    _launch,
)
differentiable(sampled_loss, 2, _scale, statistics=True)
