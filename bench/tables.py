"""Results as Markdown tables, each row judged against its targets."""

import itertools
import statistics
from collections.abc import Iterator

from bench.cases import CASES
from bench.covering import Point
from bench.jobs import JOBS, Job
from bench.results import Cell, Results
from bench.sides import SIDES

Row = dict[str, Cell]
"""The cells of one model and job, by side."""

NAMES = {"pykeen": "PyKEEN", "faiss": "FAISS", "graphed_expert": "graphed expert"}
PEERS = ("expert", "pykeen", "faiss")
SAMPLE_SIDES = ("ours", "expert", "pykeen")
NEAR_LIMIT = 0.8
NEAR_BANDWIDTH = 0.6
MEAN_TARGETS = {
    "rank": {"expert": 3, "pykeen": 100},
    **{job: {"pykeen": 20} for job in ("score_t", "score_h", "module_t", "module_h")},
}
LEGEND = (
    "Each side shows time, peak memory and relative error against float64. "
    "`*` marks a time scaled up from a sample; its memory is the sample's."
)
GPU_LEGEND = (
    "Times include the host's. `graphed` is ours, replayed from a CUDA graph. `kernels only` compares for "
    "how long the expert and we keep the GPU busy. The peak is that of `torch.mm` in the run's dtype."
)


def rows(results: Results, job: str) -> dict[str, Row]:
    cells = [cell for cell in results["cells"] if cell["job"] == job]
    found = {model: {cell["side"]: cell for cell in cells if cell["model"] == model} for model in CASES}
    return {model: row for model, row in found.items() if row}


def speedup(row: Row, peer: str, clock: str = "seconds") -> float | None:
    ours, theirs = (
        row.get(side, {}).get(clock) for side in ("graphed" if peer == "graphed_expert" else "ours", peer)
    )
    return theirs / ours if ours and theirs else None


def targets(job: Job, model: str, on_cpu: bool) -> dict[str, float]:
    if not on_cpu:
        return {"expert": 1, **({"pykeen": 10} if job.name == "rank" else {})}
    if job.name == "triples" and CASES[model].has_matrices:
        return {**job.targets, "pykeen": 50}
    return job.targets


def share_of_limit(cell: Cell) -> float:
    return max(cell["compute_limit"], cell["memory_limit"]) / cell["seconds"]


def verdict(job: Job, model: str, row: Row, on_cpu: bool) -> str:
    """On the CPU a target is its ratios or 80% of the limit, whichever is easier."""
    ours, form = row["ours"], CASES[model].form
    share = share_of_limit(ours)
    if on_cpu and job.name == "rank" and form == "dot" and share < NEAR_LIMIT:
        return "short (limit)"
    if (
        job.name == "one_query"
        and form in ("dot", "distance")
        and ours["memory_limit"]
        and share < NEAR_BANDWIDTH
    ):
        return "short (bandwidth)"
    goals = {peer: goal for peer, goal in targets(job, model, on_cpu).items() if peer in row}
    missed = [NAMES.get(peer, peer) for peer, goal in goals.items() if (speedup(row, peer) or 0) < goal]
    if goals and not missed:
        return "met"
    if on_cpu and share >= NEAR_LIMIT:
        return "met (limit)"
    return f"short ({', '.join(missed)})" if missed else ""


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def speedup_text(value: float | None) -> str:
    return "" if value is None else f"{_figure(value)}x"


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("us", 1e-6)) if seconds >= s or u == "us")
    return f"{_figure(seconds / size)} {unit}"


def _measurement(cell: Cell | None) -> str:
    if cell is None:
        return ""
    time = duration(cell["seconds"]) + "*" * (cell["sample"] < cell["size"])
    memory = "" if cell.get("bytes") is None else f" {cell['bytes'] / 1e6:,.0f} MB,"
    return f"{time},{memory} {cell['error']:.0e}".replace("e-0", "e-").replace("0e+00", "0")


def _goals(goals: dict[str, float], peers: list[str]) -> str:
    return " / ".join(f"{goals[peer]:g}x" if peer in goals else "-" for peer in peers)


def job_table(results: Results, job: Job) -> str:
    found, on_cpu = rows(results, job.name), results["setup"]["device"] == "cpu"
    sides = [side for side in SIDES if any(side in row for row in found.values())]
    peers = [side for side in sides if side in PEERS and "ours" in sides]
    ratios = {f"vs {NAMES.get(peer, peer)}": (peer, "seconds") for peer in peers}
    if not on_cpu and "expert" in peers:
        ratios["kernels only"] = ("expert", "busy")
    if "graphed_expert" in sides and "graphed" in sides:
        ratios["both graphed"] = ("graphed_expert", "seconds")
    lines = []
    for model, row in found.items():
        line = [
            model,
            *(_measurement(row.get(side)) for side in sides),
            *(speedup_text(speedup(row, *ratio)) for ratio in ratios.values()),
        ]
        if "ours" in row:
            goals = _goals(targets(job, model, on_cpu), peers)
            line += [f"{share_of_limit(row['ours']):.0%}", goals, verdict(job, model, row, on_cpu)]
        lines.append(line)
    if peers and len(found) > 1:
        means = {peer: mean_speedup(results, job.name, peer) for peer in peers}
        wanted = MEAN_TARGETS.get(job.name, {}) if on_cpu else {"expert": 2}
        met = [(means[peer] or 0) >= goal for peer, goal in wanted.items() if peer in means]
        judged = ["", _goals(dict(wanted), peers), "met" if all(met) else "short"] if met else [""] * 3
        shown = [speedup_text(mean_speedup(results, job.name, *ratio)) for ratio in ratios.values()]
        lines.append(["geometric mean", *[""] * len(sides), *shown, *judged])
    header = ["model", *(NAMES.get(side, side) for side in sides), *ratios]
    header += ["of limit", "target", "result"] if "ours" in sides else []
    return _pipe_table([header, *lines])


def _pipe_table(lines: list[list[str]]) -> str:
    columns = list(itertools.zip_longest(*lines, fillvalue=""))
    widths = [max(map(len, column)) for column in columns]
    header, *body = zip(*columns, strict=True)
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |"
        for line in (header, ["-" * width for width in widths], *body)
    )


def mean_speedup(results: Results, job: str, peer: str, clock: str = "seconds") -> float | None:
    ratios = [ratio for row in rows(results, job).values() if (ratio := speedup(row, peer, clock))]
    return statistics.geometric_mean(ratios) if ratios else None


def measured_jobs(results: Results) -> list[Job]:
    return [job for job in JOBS.values() if rows(results, job.name)]


def _versions(results: Results) -> str:
    return f"Versions: {', '.join(f'{name} {version}' for name, version in results['versions'].items())}."


def _sections(results: Results) -> Iterator[str]:
    setup, limits = results["setup"], results["limits"]
    yield (
        f"{setup['hardware']}: {limits['flops'] / 1e9:,.0f} GFLOP/s peak, "
        f"{limits['bandwidth'] / 1e9:,.0f} GB/s copy. Graph: {setup['graph']}, "
        f"{setup['entities']:,} entities, {setup['relations']:,} relations; {setup['dtype']}"
        + (f"; dimension {setup['dim']}" if setup["dim"] else "")
        + f". The expert may use: {', '.join(setup['expert']) or 'eager code only'}. "
        f"{_versions(results)}"
    )
    yield LEGEND if setup["device"] == "cpu" else f"{LEGEND} {GPU_LEGEND}"
    for job in measured_jobs(results):
        size = next(cell["size"] for cell in results["cells"] if cell["job"] == job.name)
        yield f"### {job.title}" + (f" (B = {size:,})" if size > 1 else "")
        yield job_table(results, job)


def sample_line(cell: Cell) -> list[str]:
    return [
        cell["model"],
        *(f"{cell[name]:,}" if isinstance(cell[name], int) else cell[name] for name in Point._fields),
        *(_measurement(cell.get(side)) for side in SAMPLE_SIDES),
        *(speedup_text(speedup(cell, peer)) for peer in SAMPLE_SIDES[1:]),
    ]


def _sample_sections(results: Results) -> Iterator[str]:
    cells = sorted(results["cells"], key=lambda cell: speedup(cell, "expert") or 0)
    yield f"{results['processor']}, on synthetic graphs with skewed ids. {_versions(results)}"
    yield "Each pair of the factors' values comes up, but for these:"
    yield "\n".join(f"- {reason}." for reason in results["left_out"])
    yield (
        "Each side shows time and relative error against float64, the lowest ratio over the expert first. "
        "`*` marks a time scaled up from a sample. PyKEEN is blank where it fails in bfloat16."
    )
    header = ["model", *Point._fields, "ours", "expert", "PyKEEN", "vs expert", "vs PyKEEN"]
    ratios = [list(filter(None, (speedup(cell, peer) for cell in cells))) for peer in SAMPLE_SIDES[1:]]
    means = [speedup_text(statistics.geometric_mean(some)) if some else "" for some in ratios]
    last = ["geometric mean", *[""] * (len(header) - 3), *means]
    yield _pipe_table([header, *map(sample_line, cells), last])


def is_sample(results: Results) -> bool:
    """Whether ``bench.sample`` made them: its cells have no setup in common."""
    return "setup" not in results


def markdown(results: Results) -> str:
    return "\n\n".join((_sample_sections if is_sample(results) else _sections)(results))
