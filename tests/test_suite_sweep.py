"""The `sweep` command."""

import shlex
from types import SimpleNamespace

import pytest
import scipy.stats
from cli_helpers import capture_cli_error
from suite_helpers import (
    ROOT,
    SMOKE,
    add_setting,
    capture_json,
    capture_output,
    get_option_values,
    parse_table,
    read_metrics,
    run_in_process,
    write_script,
)

from emnav_suite.__main__ import main
from emnav_suite.commands.sweep import describe_best_pair


def format_interval(values, digits):
    low, high = scipy.stats.t.interval(0.95, len(values) - 1, sum(values) / len(values), scipy.stats.sem(values))
    return f"{sum(values) / len(values):.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def test_sweep_without_a_grid_is_the_paper_sweep_at_30m_steps(capsys, tmp_path):
    jobs = list(map(shlex.split, capture_output(capsys, "sweep", "--out", tmp_path, "--list").splitlines()))
    options = "--recipe", "--preset", "--learning-rate", "--features"
    assert [[value for option in options for value in get_option_values(option, job)] for job in jobs] == [
        ["paper", "full", rate, size] for rate in ("1e-05", "1e-06", "1e-07") for size in ("4", "8", "16", "32")
    ]
    command = "sweep", "--learning-rates", 1e-5, "--sizes", 4, "--seeds", 2, "--out", tmp_path
    text = run_in_process(capsys, *command)
    assert parse_table(text, "The sweep")["rate 1e-05, size 4", "optimal"] == "0 of 2"
    assert "Untrained" in text
    assert list(capture_json(capsys, *command, *SMOKE, "--json")) == ["rate 1e-05, size 4"]


def test_sweep_crosses_any_settings_of_an_edited_gridworld(capsys, tmp_path):
    script = write_script(tmp_path / "idea.py", "gridworld.py", add_setting("bonus: float = 0.0"))
    command = "sweep", "--script", script, "--grid", "bonus=0,0.5", "whiten=true,False", "--grid", "lambda=0.5"
    command += "--seeds", 3, "--vocab", 4, "--out", tmp_path / "runs"
    cells = parse_table(run_in_process(capsys, *command), "The sweep")
    records = capture_json(capsys, *command, *SMOKE, "--json")
    settings = [
        [each["settings"][name] for name in ("bonus", "whiten", "lambda_", "vocab")] for each in records.values()
    ]
    assert settings == [[0, True, 0.5, 4], [0, False, 0.5, 4], [0.5, True, 0.5, 4], [0.5, False, 0.5, 4]]
    rewards = records["bonus=0.5, whiten=False, lambda=0.5"]["scores"]["epsilon_greedy"]["reward"]
    assert cells["bonus=0.5, whiten=False, lambda=0.5", "eps-greedy reward"] == format_interval(rewards, 2)


def test_sweep_of_navigation_gives_intervals_over_seeds(capsys, tmp_path):
    command = "sweep", "--script", ROOT / "emnav.py", "--grid", "length=2", "--seeds", 2, "--width", 16
    text = run_in_process(capsys, *command, "--out", tmp_path, "--latex", tmp_path / "sweep.tex")
    runs = list(map(read_metrics, sorted(tmp_path.glob("emnav/*"))))
    assert [(run["settings"]["seed"], run["settings"]["length"]) for run in runs] == [(0, 2), (1, 2)]
    expected = format_interval([run["val_unseen"]["GP"] for run in runs], 2)
    assert parse_table(text, "The sweep")["length=2", "unseen GP"] == expected
    assert expected.replace("[", "{[}") in (tmp_path / "sweep.tex").read_text(encoding="utf-8")


def test_best_pair_is_reported_with_the_mean_at_its_settings():
    rewards = {"small": [0.9, 0.1], "large": [0.8, 0.8]}
    runs = {
        name: SimpleNamespace(metrics={"scores": {"epsilon_greedy": {"reward": rewards[name]}}}) for name in rewards
    }
    assert "0.90 at small, where the mean is 0.50" in describe_best_pair(runs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--sizes 0", "--features"),
        ("--features 4", "twice"),
        ("--grid vocab=2 vocab=3", "twice"),
        ("--grid vocab=2 --vocab 3", "twice"),
        ("--grid vocab=2 --sizes 4", "--grid"),
        ("--grid speed=2", "expected NAME=A,B"),
        ("--grid vocab", "expected NAME=A,B"),
        ("--grid vocab=2,x", "expected int"),
        ("--grid memory=maybe", "expected bool"),
        ("--grid vocab=2,999", "999"),
        ("--grid vocab=2 --speed 1", "--speed"),
        ("--grid vocab=2 --data data", "--data"),
        (f"--script {shlex.quote(str(ROOT / 'emnav.py'))}", "needs --grid"),
    ],
)
def test_sweep_refuses_bad_input_before_training(options, cause, capsys, tmp_path):
    assert cause in capture_cli_error(capsys, main, "sweep", *shlex.split(options), *SMOKE, "--out", tmp_path)
    assert not list(tmp_path.iterdir())
