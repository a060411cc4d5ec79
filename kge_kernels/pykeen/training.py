"""The settings of a PyKEEN model that only training sees. What has no counterpart is listed in ``lost``."""

from typing import Any

from pykeen import regularizers

from ..models import EntityEmbeddingModel
from .inspection import same_effect

_REGULARIZERS = {regularizers.LpRegularizer: "lp", regularizers.PowerSumRegularizer: "powersum"}


def dropout_arguments(model: Any, outline: EntityEmbeddingModel, lost: list[str]) -> dict[str, float]:
    arguments = {}
    for kind in ("entity", "relation"):
        tables = [outline.tables[name] for name in getattr(outline, f"{kind}_table_names")]
        rates = [r.dropout.p if r.dropout else 0.0 for r in getattr(model, f"{kind}_representations")]
        rate = max(rates, default=0.0)
        if rate < 1 and rates == [rate if table.dropout else 0.0 for table in tables]:
            arguments[f"{kind}_dropout"] = rate
        else:
            lost.append(f"the dropout rates {rates} of the {kind} representations")
    return arguments


def penalty_arguments(model: Any, representations: dict[str, Any], lost: list[str]) -> dict[str, Any]:
    """Ours is one regulariser with one weight, on any of the tables and the interaction's parameters."""
    used = [(name, r.regularizer) for name, r in representations.items() if r.regularizer is not None]
    # On a representation, this flag penalises only the first of a step's lookups.
    fits = not any(regularizer.apply_only_once for _, regularizer in used)
    names = {id(p): name for name, p in model.interaction.named_parameters(prefix="interaction")}
    used += [(names.get(id(p), ""), r) for r in model.weight_regularizers for p in r.tracked_parameters]
    used = [(name, r) for name, r in used if not isinstance(r, regularizers.NoRegularizer)]
    if not used:
        return {"regularizer": None}
    if fits and all(name and type(r) in _REGULARIZERS and r.dim == -1 and _fits_p(r.p) for name, r in used):
        settings = {(_REGULARIZERS[type(r)], float(r.weight), r.p, r.normalize) for _, r in used}
        if len(settings) == 1:
            regularizer, weight, p, normalize = settings.pop()
            kwargs = {"p": p, "normalize": normalize, "on": [name for name, _ in used]}
            return {"regularizer": regularizer, "regularizer_weight": weight, "regularizer_kwargs": kwargs}
    kinds = " and ".join(sorted({type(r).__name__ for _, r in used}))
    lost.append(f"its use of {kinds} (penalty is our default)")
    return {}


def _fits_p(p: Any) -> bool:
    return isinstance(p, int | float) and 1 <= p < float("inf")


def compare_constraints(representations: dict[str, Any], ours: EntityEmbeddingModel, lost: list[str]) -> None:
    differing = [
        name
        for name, r in representations.items()
        if r._embeddings.weight.requires_grad
        and not same_effect(r, r.constrainer, ours.tables[name].constraint)
    ]
    if differing:
        lost.append(f"what constrains {' and '.join(differing)} (post_parameter_update applies ours)")
