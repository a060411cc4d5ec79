"""The benchmark: one pytest-benchmark case per model, job and side."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench import limits, sampling
from bench.accuracy import TOLERANCE
from bench.jobs import JOBS, bind, clear_gradients
from bench.measure import PeakMemory
from bench.session import Session
from bench.sides import Expert, PyKEEN, Unsupported

# Our own side runs the whole job unless it would take this many budgets.
PATIENCE = 80


def test_speed(benchmark: BenchmarkFixture, run: Session, model: str, job_name: str, side_name: str) -> None:
    job, settings = JOBS[job_name], run.settings
    workload = run.workload(model, job.small_graph)
    triples, budget = workload.triples(job), settings.budget
    try:
        side = workload.side(side_name)
        if (side_name == "pykeen" and isinstance(side, PyKEEN)) or (
            side_name == "accelerated" and isinstance(side, PyKEEN) and job_name == "rank"
        ):
            plan = sampling.plan_pykeen(job, side, triples, budget)
        elif side_name == "expert" and isinstance(side, Expert):
            plan = sampling.plan_expert(job, side, triples, settings.tricks, budget)
        else:
            plan = sampling.fit(
                job, side, triples, budget, budget * (4 if side_name == "faiss" else PATIENCE)
            )
    except Unsupported as reason:
        pytest.skip(str(reason))
    except RuntimeError as reason:
        if side_name == "pykeen" and settings.dtype.endswith("16"):
            pytest.skip(f"PyKEEN fails in {settings.dtype}: {reason}")
        raise

    error = workload.error(job, side, at_most=len(plan.triples))
    assert error <= TOLERANCE[settings.dtype], f"{side_name} disagrees with float64"

    call = bind(job, side, plan.triples)
    benchmark.group = f"{job_name}: {model}"
    if plan.seconds > 8 * budget and side_name != "expert":
        # Nothing is left to compile, and a warm-up would only double a long wait.
        with PeakMemory(workload.device) as memory:
            benchmark.pedantic(call, rounds=1)
    else:
        if side_name in ("expert", "compiled"):
            call()
        clear_gradients(side)
        with PeakMemory(workload.device) as memory:
            call()
        rounds = min(1000, max(1 if plan.seconds > 2 * budget else 3, int(budget / plan.seconds)))
        benchmark.pedantic(call, rounds=rounds)
    clear_gradients(side)
    if benchmark.stats is None:
        return

    work, moved = workload.multiply_adds(job, triples), limits.traffic(job, workload.source)
    cell = {
        "model": model,
        "job": job_name,
        "side": side_name,
        "dim": workload.dim,
        "size": len(triples),
        "sample": len(plan.triples),
        "variant": plan.variant,
        "seconds": plan.scale(benchmark.stats.stats.min, len(triples)),
        "bytes": memory.bytes,
        "error": error,
        "compute_limit": 2 * work / run.limits.flops,
        "memory_limit": moved / run.limits.bandwidth,
    }
    benchmark.extra_info.update(cell)
    run.cells.append(cell)
