"""The benchmark: one pytest-benchmark case per model, job and side."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench import limits, planning
from bench.accuracy import TOLERANCE
from bench.jobs import JOBS, bind, clear_gradients
from bench.measure import PeakMemory, graphs_compiled
from bench.session import Session
from bench.sides import Unsupported


def test_speed(benchmark: BenchmarkFixture, run: Session, model: str, job_name: str, side_name: str) -> None:
    job, settings = JOBS[job_name], run.settings
    run.start(model, job_name)
    workload = run.workload(model, job.small_graph)
    triples, budget = workload.triples(job), settings.budget
    try:
        side = workload.side(side_name)
        plan = planning.choose(job, side, triples, settings)
    except Unsupported as reason:
        pytest.skip(str(reason))

    error = workload.error(job, side, at_most=len(plan.triples))
    assert error <= TOLERANCE[settings.dtype], f"{side_name} disagrees with float64"

    call = bind(job, side, plan.triples)
    benchmark.group = f"{job_name}: {model}"
    if plan.seconds > 8 * budget and side_name == "ours":
        # Planning has warmed it up, and another call would only double a long wait.
        with PeakMemory(workload.device) as memory:
            benchmark.pedantic(call, rounds=1)
    else:
        graphs = None
        while graphs != graphs_compiled():
            graphs = graphs_compiled()
            clear_gradients(side)
            with PeakMemory(workload.device) as memory:
                call()
        rounds = min(1000, max(3, int(budget / plan.seconds))) if plan.seconds < budget else 2
        benchmark.pedantic(call, rounds=rounds)
    clear_gradients(side)
    if benchmark.stats is None:
        return

    work, moved = workload.multiply_adds(job, triples), limits.traffic(job, workload.source)
    work += limits.layer_multiply_adds(workload.case, job, workload.dim, workload.graph.num_entities, triples)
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
    run.add(cell, side, plan, call)
