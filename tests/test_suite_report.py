"""Which stored run stands in which row, and the report that is written from them."""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import redirect_stderr
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from cli_helpers import capture_cli_error
from suite_helpers import (
    FIXTURES,
    SMOKE,
    capture_json,
    get_option_values,
    list_jobs,
    parse_table,
    read_csv,
    read_metrics,
    write_seeds,
)

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.analysis import hand_coded
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.report.published import DOCS
from emnav_suite.report.results import Results
from emnav_suite.report.tables import Table


def format_table(directory, name):
    experiment = EXPERIMENTS[name]
    return Table(name, experiment, Results(directory).get_scores({name: experiment})).format_markdown()


def list_row_runs(results, recipe):
    return [run.directory.name for run in results.get_rows(EXPERIMENTS["table1"])["R2R", recipe].runs]


def read_report(directory):
    return (directory / "report.md").read_text(encoding="utf-8")


def test_earlier_networks_are_labelled_and_never_share_a_cell(tmp_path):
    old_metrics = read_metrics(FIXTURES / "emnav-format2-paper") | {"chosen": {"recipe": "paper", "preset": "smoke"}}
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "metrics.json").write_text(json.dumps(old_metrics))
    assert list_row_runs(Results(tmp_path), "paper") == ["old"]
    assert "R2R (earlier networks)" in format_table(tmp_path, "table1")
    settings = emnav.configure(preset="smoke", seed=1)
    emnav.train(settings, emnav.load_data(None, settings), tmp_path / "new")
    assert list_row_runs(Results(tmp_path), "paper") == ["new"]


def test_row_takes_current_code_or_else_the_newest_and_never_mixes_them(results_copy):
    [current] = results_copy.glob("emnav/r2r-*")
    data = {("r2r", "same"): (emnav.GENERATED, read_metrics(current)["digest"])}

    def add_run(name, code, seed, modified_at, **changes):
        metrics = read_metrics(current) | {"code": code, "model_code": code} | changes
        metrics["settings"]["seed"] = seed
        (results_copy / name).mkdir()
        (results_copy / name / "metrics.json").write_text(json.dumps(metrics))
        (results_copy / name / "suite.json").write_text(json.dumps({"code": code}))
        os.utime(results_copy / name / "metrics.json", (modified_at, modified_at))

    add_run("a", "older", 2, 10)
    add_run("b", "newer", 0, 20)
    add_run("c", "newer", 1, 4e9)
    add_run("d", "newer", 0, 30)
    add_run("e", "newer", 3, 40, digest="other houses")
    assert list_row_runs(Results(results_copy, data=data), "improved") == [current.name]
    shutil.rmtree(current)
    assert list_row_runs(Results(results_copy, data=data), "improved") == ["d", "c"]
    assert "R2R (other code)" in format_table(results_copy, "table1")


def test_report_labels_the_results_of_release_0_2(tmp_path, capsys, skip_figure_files):
    directory = shutil.copytree(FIXTURES / "results-0.2.0", tmp_path / "results")
    os.utime(directory / "emnav" / "no-entropy" / "metrics.json", (4e9, 4e9))  # the newest, but not the default run
    assert main(["report", "--out", directory]) == 0
    text = read_report(directory)
    navigation = read_metrics(*directory.glob("emnav/r2r-improved-*"))
    passive = read_metrics(*directory.glob("gridworld/tmaze-*"))
    cell = parse_table(text, "Table 3")["L=12 (earlier networks, release 0.2.0)", "movement TL", "improved"]
    assert cell == f"{navigation['movement']['TL']:.2f}"
    assert (
        parse_table(text, "Controls")["unknown, intact", "improved"] == f"{navigation['start_unknown']['intact']:.1f}"
    )
    assert parse_table(text, "Table 1")["unseen SR", "reproduced"]
    assert "1 from earlier networks, 2 from release 0.2.0" in text
    records = read_csv(directory / "results.csv")
    assert {record["code"] for record in records} == {"release 0.2.0", "earlier networks"}
    for measure, expected in (("reward", passive["scores"]["greedy"]["reward"]), ("asks", [])):
        assert [float(record["value"]) for record in records if record["measure"] == measure] == expected
    assert len(list_jobs(capsys, "--only", "table1", "--only", "passive", "--out", directory)) == 3


def test_report_with_missing_runs_has_the_rest_beside_the_paper_values(results_copy, monkeypatch):
    monkeypatch.setattr(emnav, "load_data", None)
    (results_copy / "broken").mkdir()
    (results_copy / "broken" / "metrics.json").write_text("{}")
    assert main(["report", "--out", results_copy]) == 0
    text = read_report(results_copy)
    linked = re.findall(r"!\[.*\]\(figures/(.*)\.png\)", text)
    names = [*(f"figure-{number}" for number in ("3a", "3b", 4, 5, 6, 7)), "language", "episode", "learning"]
    assert set(linked) == {f"navigation-{name}" for name in names}
    assert set(linked) == {path.stem for path in (results_copy / "figures").iterdir()}
    assert all((results_copy / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in linked)
    for phrase in ("--download", "Untrained", "GP after the move", "layers 1; batch 20, then 10", "Unreadable"):
        assert phrase in text
    assert "Not run (25 of 26)" in text
    for phrase in ("# The claims", "Departures, undone", "today's"):
        assert phrase not in text
    assert (results_copy / re.search(r"published verdicts]\((.*)\)", text)[1]).resolve() == DOCS / "results.md"

    [run_directory] = results_copy.glob("emnav/r2r-*")
    length = read_metrics(run_directory)["val_unseen"]["TL"]
    table1 = parse_table(text, "Table 1")
    table3 = parse_table(text, "Table 3")
    assert table1["unseen TL", "improved"] == f"{length:.2f}"
    assert table1["unseen SR", "reported"] == "77"
    assert table3["L=1 (failed or not run)", "movement SR", "reported"] == "81.87"
    assert table3["L=1 (failed or not run)", "movement SR", "improved"] == ""
    assert f"unseen TL & 12.22 & {length:.2f} " in (results_copy / "latex" / "table1.tex").read_text(encoding="utf-8")

    records = {(record["table"], record["measure"]): record for record in read_csv(results_copy / "results.csv")}
    expected = {"row": "R2R", "recipe": "improved", "seed": "0", "code": "current", "release": emnav.VERSION}
    assert records["table1", "unseen TL"].items() >= (expected | {"value": repr(length)}).items()
    by_hops = np.load(run_directory / "traces.npz")["by_hops"]
    expected = np.mean([by_hops[:, 0, hops - 1] for hops in (8, 9, 10)])
    assert float(records["language", "SR, 8 to 10 hops"]["value"]) == pytest.approx(expected)


def test_report_judges_a_claim_whose_long_rows_are_default_runs(stored_r2r_run, tmp_path, skip_figure_files):
    for dialog, success_rates in ("always", [90, 91, 92, 93, 94]), ("never", [5, 6, 7, 8, 9]):
        changes = {"chosen": {"dialog": dialog}, "settings": asdict(emnav.configure(dialog=dialog))}
        changes.update(data="Matterport3D houses, caption features", model_code=emnav.CODE_HASH)
        for run in write_seeds(stored_r2r_run, tmp_path / dialog, success_rates, **changes):
            controls = {"untrained val_unseen": {"scores": {"SR": 6}}}
            (run / "suite.json").write_text(json.dumps({"code": emnav.CODE_HASH, "controls": controls}))
    assert main(["report", "--out", tmp_path]) == 0
    claims = parse_table(read_report(tmp_path).replace("# The claims", "## The claims"), "The claims")
    assert claims["The agents learn to navigate unseen houses", "verdict"] == "reproduced"
    assert claims["The agents learn to navigate unseen houses", "reproduced"] == "85.0 [82.7, 87.3]"


def test_report_never_replaces_a_good_report_with_an_empty_one(results_copy, capsys):
    (results_copy / "report.md").write_text("good")
    assert "full preset" in capture_cli_error(capsys, main, "report", "--out", results_copy, "--preset", "full")
    shutil.rmtree(results_copy / "emnav")
    assert "No report was written" in capture_cli_error(capsys, main, "report", "--out", results_copy)
    assert read_report(results_copy) == "good"


def test_report_continues_when_a_maze_file_has_moved(tmp_path, capsys, skip_figure_files):
    maze = tmp_path / "maze.txt"
    maze.write_text("G.S.G")
    gridworld.train(gridworld.Settings(preset="smoke", seeds=2, maze=maze), tmp_path / "own-maze")
    gridworld.train(gridworld.Settings(preset="smoke"), tmp_path / "passive")
    maze.unlink()
    records = capture_json(capsys, "report", "--out", tmp_path, "--json")["results"]
    assert {record["run"] for record in records} == {"./passive"}
    assert main(["messages", tmp_path / "own-maze", "--out", tmp_path / "messages.csv"]) == 0


@pytest.mark.parametrize("houses", ["Matterport3D houses (5 of 72)", "Matterport3D houses (a subset: 9 episodes)"])
def test_table_labels_a_subset_and_omits_the_paper_values(houses, stored_r2r_run, tmp_path):
    write_seeds(stored_r2r_run, tmp_path, [50], data=f"{houses}, caption features")
    text = format_table(tmp_path, "table1")
    assert f"{houses}, caption features" in text
    assert parse_table(text, "Table 1")["unseen SR", "improved"] == "50.0"
    assert "| reported" not in text
    assert "HAMT" not in text


def test_table_caption_says_that_cvdn_trained_on_r2r_houses(stored_results, tmp_path):
    label = "Matterport3D houses, caption features; trained on R2R's houses"
    write_seeds(*stored_results.glob("emnav/cvdn-*"), tmp_path, [50], data=label)
    assert label in format_table(tmp_path, "table2")


def test_all_prints_each_table_as_it_completes_and_continues_after_a_failure(tmp_path, capsys, skip_figure_files):
    directory = tmp_path / "it's here"
    command = ["--only", "hand-coded:unlimited", "--only", "passive", "--only", "silent", "--out", directory]
    failing_run = Path(*get_option_values("--out", list_jobs(capsys, *command)[1]))
    failing_run.parent.mkdir(parents=True)
    failing_run.write_text("a file where the run's directory should be")
    with redirect_stderr(sys.stdout):
        assert main([*command, *SMOKE, "--jobs", 1]) == 1
    text = capsys.readouterr().out
    assert text.index("## Is a learned") < text.index("FAILED: python gridworld.py train") < text.index("## Gridworld")
    assert parse_table(text, "Gridworld")["silent", "optimal", "improved"] == "0 of 10"
    assert len(list_jobs(capsys, *command)) == 1
    for phrase in ("Failed: python gridworld.py train", "passive (failed or not run)", "needs 30M"):
        assert phrase in read_report(directory)

    records = capture_json(capsys, "--only", "silent", "--out", directory, *SMOKE, "--json")["results"]
    assert [record["seed"] for record in records if record["measure"] == "reward"] == list(range(10))


def test_hand_coded_row_command_reproduces_its_row(tmp_path, capsys):
    """With the same views. With different ones, two training houses leave the canonical axes undetermined."""
    [job] = list_jobs(capsys, "--only", "hand-coded:hand-coded, L=3", "--out", tmp_path)
    assert main(job) == 0
    assert main(["report", "--out", tmp_path]) == 0
    text = read_report(tmp_path)
    capsys.readouterr()
    hand_coded.main(shlex.split(re.search(r"hand-coded, L=3 +\| `(.*)`", text)[1])[3:])
    expected = json.loads(capsys.readouterr().out)["unknown-intact"]["SR"]
    assert parse_table(text, "Is a learned language")["hand-coded, L=3", "SR, start unknown"] == f"{expected:.1f}"
    assert len(list_jobs(capsys, "--only", "hand-coded", "--out", tmp_path)) == 3
