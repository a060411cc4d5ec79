"""The parts of ``make gpu-check`` and of the benchmark that only a card would reach otherwise."""

import sys

import pytest

from bench import session, sides
from bench.planning import Plan
from bench.settings import Settings
from tests.support import gpu_check


def test_a_run_goes_on_where_the_last_one_stopped(tmp_path, monkeypatch):
    def steps(self):
        for name, rest in [
            ("good", ""),
            ("bad", "exit(1)"),
            ("slow", "os.path.exists('go') or time.sleep(60)"),
        ]:
            code = f"import os, time; os.chdir({str(tmp_path)!r}); open('ran', 'a').write('{name} '); {rest}"
            yield name, [sys.executable, "-S", "-c", code]

    monkeypatch.setattr(gpu_check.Check, "kernels", steps)
    options = ["--rehearse", "--stages", "kernels", "--folder", str(tmp_path)]
    assert "slow: out of time" in gpu_check.main([*options, "--minutes", "0.05"])
    (tmp_path / "go").touch()
    assert gpu_check.main(options) == 1
    assert (tmp_path / "ran").read_text().split() == ["good", "bad", "slow", "bad", "slow"]


def test_sides_take_turns_and_the_profiler_comes_last(monkeypatch):
    run, events = session.Session(Settings(device="cuda")), []
    monkeypatch.setattr(session, "seconds", lambda call, enough: call() or 1e-3)
    monkeypatch.setattr(session, "busy_seconds", lambda call: events.append("profile") or 1e-4)
    monkeypatch.setattr(session, "clear_gradients", id)
    for job in ("a", "b"):
        for side in ("ours", "expert"):
            run.start("model", job)
            cell = {"model": "model", "job": job, "side": side, "seconds": 3e-3, "size": 1}
            run.add(cell, None, Plan([0], 3e-3), lambda name=f"{side} {job}": events.append(name))
    run.finish()
    turns = [f"{side} {job}" for job in "ab" for side in ["ours", "expert"] * session.ROUNDS]
    assert events[: len(turns)] == turns
    assert [(cell["seconds"], cell["busy"]) for cell in run.cells] == [(1e-3, 1e-4)] * 4


def test_the_graphed_expert_gives_up_only_what_waits(monkeypatch):
    expert = object.__new__(sides.GraphedExpert)
    monkeypatch.setattr(sides, "waits", lambda call: call())
    expert.tricks = {"sharing", "compile"}
    expert.warm_up(lambda: False)
    assert expert.tricks == {"sharing", "compile"}
    expert.warm_up(lambda: "sharing" in expert.tricks)
    assert expert.tricks == {"compile"}
    with pytest.raises(sides.Unsupported):
        expert.warm_up(lambda: True)
