"""Time a fixed sample of cells that covers each pair of job, interface, size, threads, ISA and dtype."""

import argparse
import datetime
import gc
import itertools
import multiprocessing
import os
import shlex
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from bench import covering, graphs, planning, results, tables
from bench.accuracy import TOLERANCE
from bench.cases import CASES
from bench.covering import Point
from bench.expert.tricks import TRICKS
from bench.jobs import JOBS, MODULE_JOBS, bind, clear_gradients
from bench.measure import seconds
from bench.results import Cell
from bench.settings import Settings
from bench.sides import Unsupported
from bench.workload import Workload

AVX2 = {
    "KGE_KERNELS_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def measure(model: str, point: Point, budget: float, tricks: tuple[str, ...] = tuple(TRICKS)) -> Cell:
    """Ours through the point's interface, the expert and PyKEEN. A side that cannot run is left out."""
    settings = Settings(dtype=point.dtype, dim=point.dim, batch=point.queries, budget=budget, tricks=tricks)
    workload = Workload(CASES[model], graphs.synthetic(point.entities, point.relations), settings)
    job = (MODULE_JOBS if point.interface == "module" else JOBS)[point.job]
    triples, cell = workload.triples(job), {"model": model, **point._asdict()}
    ours = "ours" if point.interface in ("model", "module") else point.interface
    for name, side_name in (("ours", ours), ("expert", "expert"), ("pykeen", "pykeen")):
        side = workload.side(side_name)
        try:
            plan = planning.choose(job, side, triples, settings)
        except Unsupported:
            continue
        error = workload.error(job, side, at_most=len(plan.triples))
        call = bind(job, side, plan.triples)
        best = min(seconds(call), seconds(call, enough=budget))
        clear_gradients(side)
        cell[name] = {
            "seconds": plan.scale(best, len(triples)),
            "size": len(triples),
            "sample": len(plan.triples),
            "error": error,
        }
    return cell


def _in_worker(model: str, point: Point, budget: float) -> Cell:
    torch.set_num_threads(point.threads)
    warnings.filterwarnings("ignore", "convert does not carry over")
    gc.collect()
    return measure(model, point, budget)


def _measure_all(cells: list[tuple[str, Point]], budget: float) -> list[Cell]:
    """Libraries choose their instruction set once, and Inductor's cached code fixes that and the threads."""
    measured = []
    for (isa, threads), group in itertools.groupby(cells, lambda cell: (cell[1].isa, cell[1].threads)):
        environment = {"TORCHINDUCTOR_CACHE_DIR": os.path.join(cache_dir(), f"{isa}-{threads}")}
        with (
            mock.patch.dict(os.environ, environment | (AVX2 if isa == "avx2" else {})),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker,
        ):
            for model, point in group:
                measured.append(worker.submit(_in_worker, model, point, budget).result())
                print(*tables.sample_line(measured[-1]), sep=" | ", file=sys.stderr, flush=True)
    return measured


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sample", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES), help="only their cells")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds of timed calls per side")
    parser.add_argument("--save", metavar="NAME", help="write bench/results/NAME.json, or a .json path")
    options = parser.parse_args(arguments)
    if not options.budget > 0:
        parser.error(f"--budget must be positive, got {options.budget}")
    cells = _measure_all([cell for cell in covering.cells() if cell[0] in options.models], options.budget)
    measured = {
        "processor": results.processor(),
        "date": datetime.date.today().isoformat(),
        "versions": results.versions(),
        "commands": [f"{parser.prog} {shlex.join(sys.argv[1:] if arguments is None else arguments)}".strip()],
        "left_out": list(covering.LEFT_OUT),
        "cells": cells,
    }
    print(tables.markdown(measured))
    if options.save:
        results.write(results.path_of(options.save), measured)
    wrong = [
        f"{side} on {cell['model']}'s {cell['job']}"
        for cell in cells
        for side in tables.SAMPLE_SIDES
        if side in cell and not cell[side]["error"] <= TOLERANCE[cell["dtype"]]
    ]
    if wrong:
        sys.exit(f"These disagree with float64: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
