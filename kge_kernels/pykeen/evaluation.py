"""PyKEEN's rank-based evaluation on the fused filtered rank. Its evaluator still makes the metrics."""

from collections.abc import Sequence
from typing import Any

import torch
from pykeen import utils
from pykeen.evaluation import Evaluator, MacroRankBasedEvaluator, RankBasedEvaluator
from pykeen.evaluation.ranks import Ranks
from pykeen.inverse import DefaultRelationInverter
from pykeen.nn import Embedding
from torch import Tensor

from ..evaluation.ranking import rank
from ..known import KnownTriples
from ..models import Model
from ..nn import Rows
from ..targets import layout
from .fallbacks import attempt, require
from .inspection import CannotConvert, is_foreign
from .lookups import check_fixed_rows, look_up
from .scoring import Scorer

#: PyKEEN does not count candidates with infinite scores. Below this, weights are far from giving any.
_LARGEST_WEIGHT = 1e6


class _Tables(Model):
    """A PyKEEN model's representations, as the ranking driver reads them."""

    def __init__(self, scorer: Scorer, entities: list[Rows], relations: list[Rows]) -> None:
        model = scorer.model
        super().__init__(
            model.num_entities, model.num_real_relations, scorer.interaction, model.use_inverse_triples
        )
        self.entities, self.relations = entities, relations

    def entity_rows(self, *ids: Tensor | None) -> list[Sequence[Rows]]:
        return [[Rows(rows.table, some) for rows in self.entities] for some in ids]

    def relation_rows(self, rows: Tensor) -> Sequence[Rows]:
        return [Rows(whole.table, rows) for whole in self.relations]


def check_rankable(scorer: Scorer) -> None:
    model = scorer.model
    if model.predict_with_sigmoid:
        raise CannotConvert("predict_with_sigmoid makes ties that raw scores do not have")
    if model.use_inverse_triples and type(model.relation_inverter) is not DefaultRelationInverter:
        raise CannotConvert(f"its relation inverter is a {type(model.relation_inverter).__name__}")
    if scorer.entities[0].max_id != model.num_entities:
        raise CannotConvert("its entity representations have spare rows")


@torch.inference_mode()
def ranks(scorer: Scorer, triples: Tensor, true: Tensor, targets: Any, quiet: bool) -> list[Ranks]:
    check_rankable(scorer)
    triples, true = triples.to(scorer.device), true.to(scorer.device)
    check_fixed_rows(scorer.entities + scorer.relations)
    sides = look_up([(scorer.entities, None), (scorer.relations, None)])
    scorer.interaction_for(sides)
    entities, relations = [[lookup.rows() for lookup in side] for side in sides]
    weights = [*[rows.table for rows in entities + relations], *scorer.model.interaction.parameters()]
    if not all(abs(end) < _LARGEST_WEIGHT for weight in weights for end in weight.aminmax()):
        raise CannotConvert("its weights have diverged")
    known, results = KnownTriples(true), []
    tables = _Tables(scorer, entities, relations).eval()
    for target in targets:
        best, worst = rank(tables, triples, target, known, progress=False if quiet else None)
        spans = known.answers(target, layout(target).split(triples)[0]).spans
        # The true answer is among the known ones, and is a candidate all the same.
        options = tables.num_entities + 1 - (spans[:, 1] - spans[:, 0])
        results.append(Ranks(best, (best + worst).float() / 2, worst, options))
    return results


def _only_ranks(evaluator: Any) -> bool:
    """Whether it wants nothing of the scores but filtered ranks."""
    known = (RankBasedEvaluator.process_scores_, MacroRankBasedEvaluator.process_scores_)
    plain = getattr(evaluator.process_scores_, "__func__", None) in known and not any(map(is_foreign, known))
    return plain and evaluator.filtered and not evaluator.requires_positive_mask


def _slices_an_encoder(scorer: Scorer, slice_size: int | None) -> bool:
    """The fused rank encodes all entities at once, which is what such a slice size is there to prevent."""
    sliced = 0 < (slice_size or 0) < scorer.model.num_entities
    return sliced and not all(isinstance(each, Embedding) for each in scorer.entities)


def evaluate_on_device(self: Any, **arguments: Any) -> Any:
    model, device, targets = arguments["model"], arguments["device"], arguments["targets"]
    triples, true = arguments["mapped_triples"], arguments["all_pos_triples"]
    results = None
    with attempt("ranking"):
        require(_only_ranks(self), f"this {type(self).__name__} needs the scores")
        require(arguments.get("restrict_entities_to") is None, "restrict_entities_to is set")
        require(len(triples) and targets, "there is nothing to rank")
        scorer = Scorer(model.eval().to(device), self.mode)
        require(not _slices_an_encoder(scorer, arguments["slice_size"]), "slice_size is set for an encoder")
        quiet = bool(arguments["tqdm_kwargs"].get("disable"))
        try:
            results = ranks(scorer, triples, true, targets, quiet)
        # PyKEEN has its own answer to NaN scores, to ids out of range and to a full GPU.
        except (IndexError, ValueError, torch.OutOfMemoryError) as error:
            raise CannotConvert(str(error)) from None
    if results is None:
        return Evaluator._evaluate_on_device(self, **arguments)
    self.clear()
    self.num_entities = model.num_entities
    for target, result in zip(targets, results, strict=True):
        for rank_type, values in result.items():
            self.ranks[target, rank_type].append(values.cpu().numpy())
        self.num_candidates[target].append(result.number_of_options.cpu().numpy())
        if isinstance(self, MacroRankBasedEvaluator):
            self.keys[target].append(layout(target).split(triples)[0].cpu().numpy())
    return self.finalize()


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
