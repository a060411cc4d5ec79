"""The benchmark's options, its cases and its closing table."""

import argparse
import dataclasses
import datetime
import itertools
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch

from bench import results, tables
from bench.accuracy import TOLERANCE
from bench.cases import CASES, CORE
from bench.expert.tricks import TRICKS
from bench.jobs import JOBS
from bench.session import Session
from bench.settings import Settings
from bench.sides import SIDES

SESSION = pytest.StashKey[Session]()


def _names(choices: Iterable[str], groups: Mapping[str, list[str]]) -> Callable[[str], list[str]]:
    """Parse names between commas, in any case."""
    known = {name.lower(): [name] for name in choices} | {"all": list(choices), **groups}

    def parse(text: str) -> list[str]:
        for word in text.split(","):
            if word.lower() not in known:
                raise argparse.ArgumentTypeError(f"unknown name {word!r}; choose from {', '.join(known)}")
        return list(dict.fromkeys(name for word in text.split(",") for name in known[word.lower()]))

    return parse


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return kind(text)

    return positive_number


def pytest_addoption(parser: pytest.Parser) -> None:
    add, count = parser.getgroup("kge_kernels benchmark").addoption, _positive(int)
    add(
        "--models",
        type=_names(CASES, {"core": CORE}),
        default="core",
        help=f"core, all, or of {', '.join(CASES)}",
    )
    add(
        "--jobs",
        type=_names(JOBS, {}),
        default="rank,triples,candidates",
        help=f"all, or of {', '.join(JOBS)}",
    )
    add("--sides", type=_names(SIDES, {}), default="ours,expert,pykeen,faiss", help=f"of {', '.join(SIDES)}")
    add("--device", default="cpu")
    add("--dtype", default="float32", choices=list(TOLERANCE))
    add("--threads", type=count, help="default: PyTorch's")
    add("--data", metavar="FOLDER", help="holds train, valid and test .txt[.gz]; default: a synthetic graph")
    add("--entities", type=count, help="of the synthetic graph; default: 14,541")
    add("--relations", type=count, help="of the synthetic graph; default: 237")
    add("--dim", type=count, help="default: each model's base size")
    add("--batch", type=count, help="triples per call; default: each job's own")
    add("--budget", type=_positive(float), help="seconds of timed calls per cell; default: 0.25")
    explained = "; ".join(f"{name}: {text}" for name, text in TRICKS.items())
    add("--expert", type=_names(TRICKS, {"none": []}), default="all", help=f"what it may use. {explained}")
    add(
        "--save",
        metavar="NAME",
        help="write or add to bench/results/NAME.json, or to a path that ends in .json",
    )


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Settings)}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    session = config.stash[SESSION] = Session(Settings(**chosen, tricks=tuple(sorted(options.expert))))
    if options.help:
        return
    if options.data and (options.entities or options.relations):
        raise pytest.UsageError("--entities and --relations size the synthetic graph: leave out --data")
    if options.threads:
        torch.set_num_threads(options.threads)
    # Convolutions on a GPU would otherwise be TF32, unlike everything else.
    torch.backends.cudnn.allow_tf32 = False
    try:
        torch.empty(0, device=options.device)
        setup = results.setup(session.settings, session.graph)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"--device {options.device}, --data {options.data}: {error}") from error
    path = results.path_of(options.save) if options.save else None
    if path and path.exists() and (old := results.load(path)["setup"]) != setup:
        raise pytest.UsageError(
            f"{path} was measured on {old}, not {setup}: delete it or choose another name"
        )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = metafunc.config.option
    sides = dict.fromkeys([*options.sides, *["graphed_expert"] * ("graphed" in options.sides)])
    cells = itertools.product(options.models, options.jobs, sides)
    wanted = [(model, job, side) for model, job, side in cells if side != "faiss" or job == "topk"]
    metafunc.parametrize(("model", "job_name", "side_name"), wanted)


@pytest.fixture
def run(request: pytest.FixtureRequest) -> Session:
    return request.config.stash[SESSION]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    session = config.stash[SESSION]
    if not session.cells:
        return
    session.finish()
    arguments = [word for word in config.invocation_params.args if word != str(Path(__file__).parent)]
    command = shlex.join(["python", "-m", "bench", *arguments])
    if session.settings.data:
        # The folder's place on this computer means nothing to a reader.
        command = command.replace(shlex.quote(session.settings.data), session.graph.name)
    measured = {
        "setup": results.setup(session.settings, session.graph),
        "date": datetime.date.today().isoformat(),
        "versions": results.versions(),
        "commands": [command],
        "limits": dataclasses.asdict(session.limits),
        "cells": session.cells,
    }
    terminalreporter.write_line(f"\n{tables.markdown(measured)}\n")
    if config.option.save:
        results.save(results.path_of(config.option.save), measured)
