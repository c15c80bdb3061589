"""The `compare` command."""

import json
import shutil
from dataclasses import asdict

import pytest
from cli_helpers import capture_cli_error
from suite_helpers import FIXTURES, capture_json, capture_output, read_metrics, write_seeds

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.report.published import DOCS
from emnav_suite.report.scores import read_scores


def train_maze(maze, text, **overrides):
    maze.parent.mkdir(exist_ok=True)
    maze.write_text(text)
    gridworld.train(gridworld.Settings(preset="smoke", seeds=2, maze=maze, **overrides), maze.parent / "run")
    return maze.parent / "run"


def test_compare_gives_labelled_sides_and_a_welch_interval(stored_r2r_run, tmp_path, capsys):
    metrics = read_metrics(stored_r2r_run)
    changes = {"settings": metrics["settings"] | {"length": 3}, "chosen": metrics["chosen"] | {"length": 3}}
    yours = write_seeds(stored_r2r_run, tmp_path / "yours", [60, 61, 62], **changes)
    other = write_seeds(stored_r2r_run, tmp_path / "other", [50, 51, 52])
    result = capture_json(capsys, "compare", *yours, "--against", *other, "--json", "--latex", tmp_path / "table.tex")
    half_width = 2.776 * (2 / 3) ** 0.5  # t at 4 degrees of freedom
    assert result["measures"]["val_unseen SR"]["difference"] == 10
    assert result["measures"]["val_unseen SR"]["interval"] == pytest.approx(
        [10 - half_width, 10 + half_width], abs=1e-3
    )
    assert result["yours"]["run"] == "emnav.py --recipe improved --preset smoke --length 3 (untrained)"
    assert result["against"]["run"] == "emnav.py --recipe improved --preset smoke (untrained)"
    latex = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert r"val\_unseen SR & 61.00 $\pm$ 0.58 (3) & 51.00 $\pm$ 0.58 (3) & 10.00 {[}7.73, 12.27]" in latex
    assert "length 3 (untrained) & emnav.py" in latex
    assert "needs two seeds" in capture_output(capsys, "compare", yours[0], "--against", *other)


def test_compare_measures_movement_and_localisation_of_a_run_outside_the_suite(stored_r2r_run, tmp_path, capsys):
    run = shutil.copytree(stored_r2r_run, tmp_path / "run", ignore=shutil.ignore_patterns("suite.json"))
    emnav.main(["eval", run, "--start", "tracked", "--json"])
    expected = json.loads(capsys.readouterr().out)
    measures = capture_json(capsys, "compare", run, "--json")["measures"]
    assert measures["movement SR"]["yours"] == [expected["SR"]]
    assert measures["val_unseen localisation"]["yours"] == [expected["localisation"]]


def test_compare_takes_the_published_row_of_the_same_task_and_recipe(stored_r2r_run, tmp_path, capsys):
    overrides = {"recipe": "paper", "length": 3, "width": 32}
    runs = write_seeds(
        stored_r2r_run, tmp_path, [60, 61], chosen=overrides, settings=asdict(emnav.configure(**overrides))
    )
    expected = read_scores(DOCS / "results.csv").get_values("method", "L=3", "SR", "paper")
    measures = capture_json(capsys, "compare", *runs, "--json")["measures"]
    assert measures["val_unseen SR"]["against"] == list(expected.values())
    assert "different data" in capture_output(capsys, "compare", *runs)


def test_compare_labels_the_earlier_networks(stored_r2r_run, capsys):
    text = capture_output(capsys, "compare", FIXTURES / "emnav-format2-paper", "--against", stored_r2r_run)
    assert text.count("(earlier networks)") == 1


def test_compare_refuses_sides_that_give_no_meaningful_difference(stored_results, stored_r2r_run, tmp_path, capsys):
    r2r = stored_r2r_run
    [cvdn] = stored_results.glob("emnav/cvdn-*")
    copy = shutil.copytree(r2r, tmp_path / "copy")
    [subset] = write_seeds(r2r, tmp_path / "subset", [1], data="Matterport3D houses (5 of 72), caption features")
    [_, other_code] = write_seeds(r2r, tmp_path / "code", [1, 2], code="0123456789")
    [_, other_data] = write_seeds(r2r, tmp_path / "data", [1, 2], digest="other houses")
    cases = [
        ((r2r, cvdn), "in dataset"),
        ((r2r, other_code), "in code"),
        ((r2r, r2r), "same seed"),
        ((tmp_path,), "metrics.json"),
        ((r2r, "--against", r2r), "the same run"),
        ((r2r, "--against", copy), "the same run"),
        ((cvdn, "--against", r2r), "different tasks"),
        ((r2r, "--against", FIXTURES / "gridworld-format1"), "different tasks"),
        ((r2r, "--against", other_data), "differs in content"),
        ((subset,), "subset"),
    ]
    for argv, cause in cases:
        assert cause in capture_cli_error(capsys, main, "compare", *argv)


def test_compare_identifies_a_maze_by_its_content(tmp_path, capsys):
    first = train_maze(tmp_path / "a" / "tmaze.txt", "G.S.G")
    same_name = train_maze(tmp_path / "b" / "tmaze.txt", "G..SG")
    same_content = train_maze(tmp_path / "c" / "other.txt", "G.S.G", vocab=3)
    copy = train_maze(tmp_path / "d" / "copy.txt", "G.S.G")
    assert "differs in content" in capture_cli_error(capsys, main, "compare", first, "--against", same_name)
    assert "the same run" in capture_cli_error(capsys, main, "compare", first, "--against", copy)
    assert "different data" not in capture_output(capsys, "compare", first, "--against", same_content)
    assert "different data" in capture_output(capsys, "compare", first)
    measures = capture_json(capsys, "compare", first, "--against", same_content, "--json")["measures"]
    assert "greedy reward" in measures
    assert not any("goal 0" in name for name in measures)  # a symbol is no score
