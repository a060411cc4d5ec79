"""``make gpu-check``: all that needs a card, most important first. Run it again until nothing is left."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench import graphs, results, tables
from bench.cases import CASES
from bench.jobs import JOBS, bind
from bench.settings import Settings
from bench.workload import Workload

STAGES = ["kernels", "tiles", "bench", "ncu", "sanitize"]
GPU_JOBS = ["rank", "score_t", "score_h", "triples", "candidates", "topk", "loss", "one_query"]
_OURS = "^[a-z_]*_kernel$"
_NO_TESTS = 5


class Check:
    """Each stage yields its steps: a name and a command. ``folder`` keeps their results."""

    def __init__(self, options):
        self.folder, self.models, self.rehearsal = options.folder, options.models, options.rehearse
        self.on_card = not (options.rehearse or options.compile_for)
        self.only = ["-k", options.k] if options.k else []
        self.saved, self.tile_times = self.folder / "bench.json", self.folder / "tiles.jsonl"

    def _pytest(self, name, *arguments):
        marks = f"{'gpu' if self.on_card else 'interpreted'} and not exhaustive"
        resuming = ["-p", "tests.support.gpu_check_plugin", f"--passed={self.folder / name}.passed"]
        return [sys.executable, "-m", "pytest", "-q", "-m", marks, *resuming, *arguments]

    def _bench(self, model, jobs, sides, *arguments):
        sizes = (
            ["--device", "cuda"]
            if self.on_card
            else ["--entities", "40", "--dim", "20", "--batch", "8", "--expert", "none"]
        )
        return [
            sys.executable,
            "-m",
            "bench",
            *sizes,
            "--models",
            model,
            "--jobs",
            jobs,
            "--sides",
            sides,
            *arguments,
        ]

    def _under(self, *tool):
        """The tools need a card, so a rehearsal runs their commands alone."""
        return list(tool) if self.on_card else []

    def kernels(self):
        workers = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"] if self.on_card else []
        first = ["tests/gpu", "tests/ops"]
        yield "kernels", self._pytest("kernels", *workers, *self.only, *first)
        yield "models", self._pytest("models", *workers, *self.only, *[f"--ignore={path}" for path in first])

    def tiles(self):
        yield "tiles", self._pytest("tiles", "tests/gpu/time_tiles.py")
        lines = map(json.loads, self.tile_times.read_text().splitlines() if self.tile_times.exists() else ())
        times = sorted(lines, key=lambda line: line["seconds"])
        winners = [
            f"{own['kind']}: {best['tile']} takes {best['seconds'] / own['seconds']:.2f} of {own['tile']}\n"
            for own in times
            if own["current"] and (best := next(line for line in times if line["kind"] == own["kind"]))
        ]
        (self.folder / "winners.txt").write_text("".join(sorted(winners)))

    def bench(self):
        budget = "0.05" if self.on_card else "0.001"
        for model in self.models:
            options = "ours,expert,pykeen,graphed", "--budget", budget, "--save", str(self.saved)
            yield f"bench-{model}", self._bench(model, ",".join(GPU_JOBS), *options)

    def ncu(self):
        """The three cells whose kernels compare worst with the expert's."""
        measured, clock = (
            results.load(self.saved) if self.saved.exists() else {"cells": []},
            "busy" if self.on_card else "seconds",
        )
        cells = [
            (ratio, model, job)
            for job in GPU_JOBS
            for model, row in tables.rows(measured, job).items()
            if (ratio := tables.speedup(row, "expert", clock))
        ]
        for _, model, job in sorted(cells)[:3]:
            name = f"ncu-{model}-{job}"
            tool = self._under(
                "ncu",
                "--set",
                "full",
                "-k",
                f"regex:{_OURS}",
                "-c",
                "12",
                "-f",
                "-o",
                str(self.folder / name),
            )
            yield name, tool + self._bench(model, job, "ours", "--budget", "0.001", "--benchmark-disable")

    def sanitize(self):
        for tool in ("memcheck", "racecheck"):
            # Without torch's allocator, each tensor has bounds of its own.
            sanitizer = self._under(
                *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
                *("--error-exitcode", "1", "--kernel-name", f"regex={_OURS}"),
            )
            # The tool's verdict comes only at the end, so its steps are small and are never resumed.
            for i, chosen in enumerate(
                ["projection", "loss and not projection", "not loss and not projection"]
            ):
                tests = "tests/gpu/test_schedule.py", "tests/ops/test_propagate.py"
                expression = f"({chosen}) and ({self.only[1]})" if self.only else chosen
                (self.folder / f"{tool}.passed").unlink(missing_ok=True)
                yield f"{tool}-{i}", sanitizer + self._pytest(tool, "-k", expression, *tests)

    def run(self, name, command, seconds):
        """The exit code, or None if the time ran out."""
        environment = os.environ | {"KGE_KERNELS_TILE_TIMES": str(self.tile_times)}
        with (self.folder / f"{name}.log").open("a") as log:
            try:
                step = subprocess.Popen(
                    command, stdout=log, stderr=log, env=environment, start_new_session=True
                )
            except FileNotFoundError as error:
                print(error, file=log)
                return 127
        try:
            return step.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if step.poll() is None:
                os.killpg(step.pid, signal.SIGKILL)
                step.wait()


def compile_ahead(check, stages, architecture):
    """Fill Triton's cache. No kernel runs, so every result is garbage and nearly every test fails."""
    from tests.support.absent_card import compiling

    os.environ["KGE_KERNELS_COMPILE_FOR"] = str(architecture)
    for stage in {"kernels", "tiles"} & set(stages):
        for name, command in getattr(check, stage)():
            check.run(name, [*command, "--tb=no"], None)
    for model in check.models if "bench" in stages else ():
        workload = Workload(
            CASES[model], graphs.load(None, Settings.entities, Settings.relations), Settings()
        )
        for job in map(JOBS.get, GPU_JOBS):
            with compiling(architecture), contextlib.suppress(ValueError):
                bind(job, workload.side("ours"), workload.triples(job))()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES), help="of the benchmark")
    parser.add_argument("-k", metavar="EXPRESSION", help="only these tests, as for pytest")
    parser.add_argument("--minutes", type=float, default=9, help="after which this run stops")
    parser.add_argument("--folder", type=Path, help="for logs and results; delete it to start afresh")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a card: in the interpreter and on the CPU"
    )
    parser.add_argument(
        "--compile-for", type=int, metavar="90", help="without a card: only fill Triton's cache"
    )
    options = parser.parse_args(arguments)
    mode = "compile" if options.compile_for else "rehearsal" if options.rehearse else "check"
    if mode == "check" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --rehearse and --compile-for need none")
    options.folder = options.folder or Path("build", f"gpu-{mode}")
    options.folder.mkdir(parents=True, exist_ok=True)
    check, deadline, failed = Check(options), time.monotonic() + 60 * options.minutes, False
    if options.compile_for:
        return compile_ahead(check, options.stages, options.compile_for)
    for stage in options.stages:
        for name, command in getattr(check, stage)():
            if (done := check.folder / f"{name}.done").exists():
                continue
            code = check.run(name, command, max(0, deadline - time.monotonic()))
            if code is None:
                return f"{name}: out of time; run this again to go on"
            if code in (0, _NO_TESTS):
                done.touch()
            failed |= not done.exists()
            print(
                f"{name}: {'passed' if done.exists() else 'FAILED'}; see {check.folder / name}.log",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
