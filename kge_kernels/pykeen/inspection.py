"""Whether a PyKEEN object still computes what its class is known to."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pykeen.models import ERModel, InductiveERModel, InductiveNodePieceGNN, Model
from torch import Tensor, nn

from ..definitions.internals import has_global_hooks

#: Every method on the way from ids to an LCWA loss, in models, representations, interactions and losses.
_SCORING = (
    "__call__",
    "forward",
    "_plain_forward",
    "_real_forward_all",
    "forward_vertically_stacked",
    "_get_representations",
    "_get_entity_representations_from_inductive_mode",
    "_prepare_batch",
    "_prepare_inverse_batch",
    "head_indices",
    "tail_indices",
    "score",
    "predict",
    "score_h_inverse",
    "boxe_kg_arity_position_score",
    "compute_box",
    "point_to_box_distance",
    "product_normalize",
    "process_lcwa_scores",
    "negative_loss_term_unreduced",
    "process_batch",
    "get_loader",
    "get_collator",
    *(f"{verb}_{target}" for verb in ("score", "predict") for target in ("hrt", "h", "r", "t")),
)
#: Our methods that an instance may carry in place of PyKEEN's, since they give the same scores.
EQUIVALENTS: set[Callable[..., Any]] = set()


class CannotConvert(Exception):
    """Says which part of a model has no counterpart."""


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise CannotConvert(f"the kernels do not take the interaction's settings: {error}") from None


def check_pykeen_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a PyKEEN model, got {type(model).__name__}")


def is_foreign(function: Any) -> bool:
    """Whether someone else wrote this function, which was found where PyKEEN has one."""
    # Not its __module__, which functools.wraps copies. PyKEEN uses torch's decorators.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(("pykeen.", "kge_kernels.", "torch."))


@functools.cache
def _methods_of_pykeen(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if base.__module__.startswith("pykeen.")]
    found = {name: x for base in bases for name, x in vars(base).items() if name in _SCORING}
    return [name for name, x in found.items() if not isinstance(x, property)]


def check_no_global_hooks() -> None:
    """They would act on the modules whose work the kernels do."""
    if has_global_hooks():
        raise CannotConvert("a hook is registered for all of torch's modules; remove it")


def check_unchanged(description: str, module: Any, known: type) -> None:
    """Raise unless ``module`` is a ``known`` that scores as that class does."""
    name = type(module).__name__
    if not isinstance(module, known):
        raise CannotConvert(f"{description} is a {name}, not a {known.__name__}")
    own, cls = vars(module), type(module)
    for method in _SCORING if cls is not known or not own.keys().isdisjoint(_SCORING) else ():
        replaced = method in own and getattr(own[method], "__func__", None) not in EQUIVALENTS
        if replaced or getattr(cls, method, None) is not getattr(known, method, None):
            raise CannotConvert(f"{description} ({name}) overrides {method}")
    for method in _methods_of_pykeen(known):
        if is_foreign(getattr(known, method)):
            raise CannotConvert(f"{known.__name__}.{method} was replaced")
    if isinstance(module, nn.Module) and (module._forward_hooks or module._forward_pre_hooks):
        raise CannotConvert(f"{description} ({name}) has a forward hook")
    if isinstance(module, nn.Module) and (module._backward_hooks or module._backward_pre_hooks):
        raise CannotConvert(f"{description} ({name}) has a backward hook")


def check_known_model(model: Any) -> None:
    known = next(
        (cls for cls in (InductiveNodePieceGNN, InductiveERModel) if isinstance(model, cls)), ERModel
    )
    check_unchanged("the model", model, known)


@contextmanager
def restoring(model: Any) -> Iterator[None]:
    """Undo what calls do to the attributes of its modules, such as modes and caches."""
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for state, before in states:
            state.update(before)
            for name in state.keys() - before.keys():
                del state[name]


def same_effect(
    representation: Any, theirs: Callable[[Tensor], Tensor] | None, ours: Callable[[Tensor], object] | None
) -> bool:
    """Whether PyKEEN's function of a representation's tensors does what ours does to flat rows, in place."""
    width = representation._embeddings.embedding_dim
    noise = torch.randn(7, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows = noise * torch.logspace(-3, 3, 7, dtype=torch.float64).unsqueeze(1)
    expected = rows.clone().view(7, *representation._shape)
    if theirs is not None and representation.is_complex:
        expected = torch.view_as_real(theirs(torch.view_as_complex(expected)))
    elif theirs is not None:
        expected = theirs(expected)
    if ours is not None:
        ours(rows)
    return expected.numel() == rows.numel() and torch.allclose(expected.reshape(7, width), rows)
