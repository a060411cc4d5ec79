"""A side's error against float64."""

import torch
from torch import Tensor

from bench.jobs import Job, bind, clear_gradients
from bench.sides import Side

# Loose enough for a rank or the sign of a difference to flip by rounding; a wrong formula errs far more.
TOLERANCE = {"float64": 1e-6, "float32": 2e-3, "bfloat16": 0.3, "float16": 0.1}


def outcome(job: Job, side: Side, triples: Tensor) -> list[Tensor]:
    """The job's result and, after training, the size of each entity's gradient, whatever the layout."""
    result = bind(job, side, triples)()
    if isinstance(result, list):
        # A module's gradients have one layout on all sides.
        return [
            (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().double().cpu()
            for x in result
        ]
    results = [torch.as_tensor(result, dtype=torch.float64).detach().cpu()]
    if job.trains:
        gradients = [
            p.grad
            for p in side.parameters
            if p.grad is not None and p.shape[:1] == (side.source.num_entities,)
        ]
        squares = [grad.reshape(len(grad), -1).norm(dim=1).double().square() for grad in gradients]
        results.append(torch.stack(squares).sum(0).sqrt().cpu())
        clear_gradients(side)
    return results


def relative_error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative error, in the Euclidean norm."""
    errors = []
    for result, truth in zip(results, expected, strict=True):
        if result.shape != truth.shape:
            raise AssertionError(
                f"expected a result of shape {tuple(truth.shape)}, got {tuple(result.shape)}"
            )
        errors.append((result - truth).norm() / truth.norm())
    return float(torch.stack(errors).max())
