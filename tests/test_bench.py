"""The `bench` command."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cli_helpers import capture_cli_error
from suite_helpers import capture_json

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.commands import bench
from emnav_suite.data.layout import get_graph_path

CORRIDOR = Path(__file__).parent / "cases" / "corridor"
NAVIGATION = ["bench", "emnav", "--data", CORRIDOR, "--scan", "hall", "--device", "cpu", "--updates", 1]


@pytest.fixture
def fake_clock(monkeypatch):
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=iter([5.0, 7.0]).__next__))


def test_launches_are_the_operators_that_compute_in_both_passes():
    weight = torch.ones(2, 3, requires_grad=True)
    launches = bench.count_launches(lambda: weight.view(3, 2).T[0].exp().sum().item())
    assert launches == {"exp": 1, "sum": 1}
    assert bench.count_launches(lambda: weight.exp().sum().backward())["mul"] == 1  # the gradient of exp


def test_baseline_gets_the_same_house_layers_and_threads(capsys, fake_clock, tmp_path):
    baseline = tmp_path / "baseline.py"
    expected = [str(get_graph_path(CORRIDOR, "hall")), "--layers", "2", "--device", "cpu", "1"]
    check = f"assert [*sys.argv[1:], os.environ['OMP_NUM_THREADS']] == {expected}"
    baseline.write_text(f"""import os, sys\n{check}\nprint('{{"episodes_per_second": 5}}')""")
    assert capture_json(capsys, *NAVIGATION, "--layers", 2, "--threads", 1, "--baseline", baseline)["ratio"] == 25 / 5


@pytest.mark.parametrize("recipe", ["paper", "improved"])
def test_navigation_is_timed_in_episodes(capsys, fake_clock, recipe):
    result = capture_json(capsys, *NAVIGATION, "--recipe", recipe)
    assert result["episodes_per_second"] == emnav.Settings().navigation_batch / 2
    assert sum(result["commonest"].values()) < result["launches_per_update"]


@pytest.mark.parametrize("options", [[], ["--memory"]])
def test_gridworld_is_timed_in_steps_of_every_pair(capsys, fake_clock, options):
    result = capture_json(capsys, "bench", "gridworld", "--seeds", 2, "--updates", 3, *options)
    settings = gridworld.Settings()
    assert result == {"steps_per_second": 3 * 2 * settings.envs * settings.rollout / 2}
    assert float("1e-310") * 0.5 > 0  # denormals are not left flushed


def test_bench_refuses_what_it_cannot_time(capsys, tmp_path):
    assert "attic_connectivity.json" in capture_cli_error(capsys, main, *NAVIGATION, "--scan", "attic")
    assert "--updates" in capture_cli_error(capsys, main, *NAVIGATION, "--updates", 0)
    assert "--layers" in capture_cli_error(capsys, main, *NAVIGATION, "--layers", -1)
    assert "train nothing" in capture_cli_error(capsys, main, *NAVIGATION, "--dialog", "never")
    graph = get_graph_path(tmp_path, "hall")
    graph.parent.mkdir()
    graph.write_text(get_graph_path(CORRIDOR, "hall").read_text().replace('"included": true', '"included": false', 1))
    assert "hops apart" in capture_cli_error(capsys, main, *NAVIGATION, "--data", tmp_path)
