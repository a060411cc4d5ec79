"""The results file: the setup, the commands, and one line per measured cell."""

import contextlib
import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench.graphs import Graph
from bench.settings import Settings
from kge_kernels import cpu

Cell = dict[str, Any]
Results = dict[str, Any]

FOLDER = Path(__file__).parent / "results"


def path_of(name: str) -> Path:
    return Path(name) if name.endswith(".json") else FOLDER / f"{name}.json"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.machine()


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{processor()}, {threads} thread{'s' * (threads > 1)}, {cpu.instruction_set()}"


def setup(settings: Settings, graph: Graph) -> dict[str, Any]:
    """What must be equal for two runs to share a file."""
    return {
        "hardware": _hardware(torch.device(settings.device)),
        "device": torch.device(settings.device).type,
        "dtype": settings.dtype,
        "graph": graph.name,
        "entities": graph.num_entities,
        "relations": graph.num_relations,
        "dim": settings.dim,
        "batch": settings.batch,
        "expert": list(settings.tricks),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("kge_kernels", "torch", "triton", "pykeen", "opt_einsum", "faiss-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def load(path: Path) -> Results:
    return json.loads(path.read_text())


def save(path: Path, results: Results) -> None:
    """Add to the file: a cell that was measured again replaces the old one."""
    if path.exists():
        old = load(path)
        cells = {(cell["model"], cell["job"], cell["side"]): cell for cell in old["cells"] + results["cells"]}
        commands = list(dict.fromkeys(old["commands"] + results["commands"]))
        results = {**results, "commands": commands, "cells": list(cells.values())}
    write(path, results)


def _rounded(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _rounded(value) for key, value in x.items()}
    return float(f"{x:.4g}") if isinstance(x, float) else x


def write(path: Path, results: Results) -> None:
    def line(cell: Cell) -> str:
        return json.dumps(_rounded(cell), separators=(",", ":"))

    header = [
        f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in results.items() if key != "cells"
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "{\n" + "".join(header) + '"cells": [\n' + ",\n".join(map(line, results["cells"])) + "\n]}\n"
    )
