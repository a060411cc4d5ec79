"""PyKEEN's rank-based evaluation on the fused filtered rank. Its evaluator still makes the metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pykeen import utils
from pykeen.evaluation import (
    Evaluator,
    MacroRankBasedEvaluator,
    RankBasedEvaluator,
    SampledRankBasedEvaluator,
)
from pykeen.evaluation.evaluation_loop import EvaluationLoop, LCWAEvaluationDataset, LCWAEvaluationLoop
from pykeen.evaluation.ranks import Ranks
from pykeen.nn import Embedding
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..evaluation.ranking import rank
from ..known import KnownTriples, filter_sets
from ..targets import layout
from .fallbacks import attempt, require
from .inspection import CannotConvert, check_unchanged, is_foreign
from .scoring import Scorer
from .tables import Tables

#: PyKEEN does not count candidates with infinite scores. Below this, weights are far from giving any.
_LARGEST_WEIGHT = 1e6
_EVALUATORS = (RankBasedEvaluator, MacroRankBasedEvaluator, SampledRankBasedEvaluator)
#: Each evaluator's last filter and its index, since early stopping asks for the same one again and again.
_filters = WeakIdKeyDictionary()


def _indexed(evaluator: Any, true: Tensor) -> KnownTriples:
    last = _filters.get(evaluator)
    if last is None or last[0].device != true.device or not torch.equal(last[0], true):
        last = _filters[evaluator] = true.clone(), KnownTriples(true)
    return last[1]


def _all_ranks(
    tables: Tables, triples: Tensor, target: Any, known: KnownTriples, subset: Tensor | None, quiet: bool
) -> Ranks:
    best, worst = rank(tables, triples, target, known, candidates=subset, progress=False if quiet else None)
    spans = filter_sets(known.index(target), layout(target).split(triples)[0], subset).spans
    # The true answer is among the known ones, and is a candidate all the same.
    options = (tables.num_entities if subset is None else len(subset)) + 1 - (spans[:, 1] - spans[:, 0])
    return Ranks(best, (best + worst).float() / 2, worst, options)


def _sampled_ranks(tables: Tables, triples: Tensor, target: Any, true: Tensor, evaluator: Any) -> Ranks:
    """A negative counts as often as it was drawn, unless it is another true answer."""
    count, device = tables.num_entities, tables.entities[0].table.device
    require(count * count * tables.num_relations < 2**63, "its triples do not fit 64 bits")
    pairs, answers = layout(target).split(triples)
    drawn = evaluator.negative_samples[target][
        [evaluator.triple_to_index[tuple(x)] for x in triples.tolist()]
    ]
    ids = torch.cat([answers[:, None], drawn.to(answers.device)], dim=1)
    scores = (tables.score_h if target == "head" else tables.score_t)(pairs.to(device), ids.to(device))

    def keys(pairs: Tensor, ids: Tensor) -> Tensor:
        width = count if target == "head" else tables.num_relations
        return (pairs[:, :1] * width + pairs[:, 1:]) * count + ids

    true_pairs, true_answers = layout(target).split(true)
    others = torch.isin(keys(pairs, ids), keys(true_pairs, true_answers[:, None])) & (ids != ids[:, :1])
    return Ranks.from_scores(scores[:, :1], scores.masked_fill(others.to(device), torch.nan))


@torch.inference_mode()
def ranks(
    evaluator: Any,
    scorer: Scorer,
    triples: Tensor,
    true: Tensor,
    targets: Sequence[Any],
    subset: Any,
    quiet: bool,
) -> list[Ranks]:
    """``true`` holds the evaluated triples too, and only the entities in ``subset`` compete."""
    process = getattr(evaluator.process_scores_, "__func__", None)
    known = [cls.process_scores_ for cls in _EVALUATORS]
    plain = process in known and not any(map(is_foreign, known)) and not evaluator.requires_positive_mask
    require(plain and evaluator.filtered, f"this {type(evaluator).__name__} needs all the scores")
    require(len(triples) and targets and "relation" not in targets, "it has no heads or tails to rank")
    require(not scorer.model.predict_with_sigmoid, "predict_with_sigmoid makes ties; set it to False")
    sampled = process is SampledRankBasedEvaluator.process_scores_
    if subset is not None:
        given = torch.as_tensor(subset if isinstance(subset, Tensor | np.ndarray) else list(subset))
        subset = given.to(triples.device, torch.int64).unique()
        require(
            not sampled and given.dtype in (torch.int32, torch.int64) and given.shape == subset.shape
            and torch.isin(triples[:, ::2], subset).all(),
            "restrict_entities_to must be distinct ids that include the triples' own, without sampling",
        )  # fmt: skip
    # PyKEEN has its own answer to NaN scores, to ids out of range and to a full GPU.
    try:
        tables = Tables(scorer)
        weights = [x.table for x in tables.entities + tables.relations] + [
            *scorer.model.interaction.parameters()
        ]
        require(
            all(abs(end) < _LARGEST_WEIGHT for x in weights for end in x.aminmax()),
            "its weights have diverged",
        )
        if sampled:
            return [_sampled_ranks(tables, triples, target, true, evaluator) for target in targets]
        index = _indexed(evaluator, true)
        return [_all_ranks(tables, triples, target, index, subset, quiet) for target in targets]
    except (IndexError, ValueError, torch.OutOfMemoryError) as error:
        raise CannotConvert(str(error)) from None


def _metrics(
    evaluator: Any, triples: Tensor, targets: Sequence[Any], results: list[Ranks], count: int
) -> Any:
    evaluator.num_entities = count
    for target, result in zip(targets, results, strict=True):
        for rank_type, values in result.items():
            evaluator.ranks[target, rank_type].append(values.cpu().numpy())
        evaluator.num_candidates[target].append(result.number_of_options.cpu().numpy())
        if isinstance(evaluator, MacroRankBasedEvaluator):
            evaluator.keys[target].append(layout(target).split(triples)[0].cpu().numpy())
    return evaluator.finalize()


def evaluate_on_device(self: Any, **arguments: Any) -> Any:
    triples, targets, subset = (
        arguments["mapped_triples"],
        arguments["targets"],
        arguments.get("restrict_entities_to"),
    )
    with attempt("ranking"):
        scorer = Scorer(arguments["model"].eval().to(arguments["device"]), self.mode)
        # The fused rank encodes all entities at once, which is what such a slice size is there to prevent.
        if 0 < (arguments["slice_size"] or 0) < scorer.num_entities:
            require(
                all(isinstance(x, Embedding) for x in scorer.entities), "slice_size is set for an encoder"
            )
        quiet = bool(arguments["tqdm_kwargs"].get("disable"))
        results = ranks(self, scorer, triples, arguments["all_pos_triples"], targets, subset, quiet)
        self.clear()
        return _metrics(
            self, triples, targets, results, scorer.num_entities if subset is None else len(subset)
        )
    return Evaluator._evaluate_on_device(self, **arguments)


def evaluate_loop(
    self: Any, batch_size: int | None = None, use_tqdm: bool = True, tqdm_kwargs: Any = None, **kwargs: Any
) -> Any:
    data = self.dataset
    with attempt("ranking"):
        check_unchanged("the loop", self, LCWAEvaluationLoop)
        require(type(data) is LCWAEvaluationDataset and data.filter_indices, "the loop has no filter")
        scorer, triples = Scorer(self.model.eval(), self.mode), data.mapped_triples
        true = torch.cat([_filtered(triples, *item) for item in data.filter_indices.items()])
        results = ranks(self.evaluator, scorer, triples, true, data.targets, None, not use_tqdm)
        return _metrics(self.evaluator, triples, data.targets, results, scorer.num_entities)
    return EvaluationLoop.evaluate(self, batch_size, use_tqdm, tqdm_kwargs, **kwargs)


def _filtered(triples: Tensor, target: Any, index: Any) -> Tensor:
    """The triples that one of a loop's indexes leaves out."""
    keys, firsts = np.unique(index.triple_id_to_key_id[: len(triples)], return_index=True)
    sizes = np.diff(index.bounds)
    true = triples[np.repeat(firsts, sizes[keys])]
    true[:, layout(target).column] = index.indices[np.repeat(np.isin(np.arange(len(sizes)), keys), sizes)]
    return true


def filter_index(cls: Any, df: Any, target: str) -> Any:
    """PyKEEN's index, without a Python loop over its keys."""
    keys = df.groupby([column for column in df.columns if column != target]).ngroup()
    entries = df[[target]].assign(key=keys).drop_duplicates().sort_values("key", kind="stable")
    bounds = np.concatenate([[0], np.bincount(entries["key"]).cumsum()])
    return cls(keys.sort_index().to_numpy(), bounds, torch.tensor(entries[target].to_numpy()))


def prepare_filter_triples(
    mapped_triples: Tensor, additional_filter_triples: Any = None, warn: bool = True
) -> Tensor:
    """PyKEEN's result, from a sort of integers where it sorts rows."""
    more = additional_filter_triples
    if more is not None and len(mapped_triples):
        more = [more] if isinstance(more, Tensor) else list(more)
        triples = torch.cat([*more, mapped_triples])
        smallest, largest = map(int, triples.aminmax())
        bits = largest.bit_length()
        if smallest >= 0 and 3 * bits < 64 and triples.dtype == torch.int64:
            h, r, t = triples.unbind(1)
            keys, mask = torch.unique((h << bits | r) << bits | t), (1 << bits) - 1
            return torch.stack([keys >> 2 * bits, keys >> bits & mask, keys & mask], dim=1)
    return utils.prepare_filter_triples(mapped_triples, more, warn)
