"""Which runs `all` plans, what identifies a run, and what a job makes."""

import base64
import errno
import inspect
import itertools
import json
import os
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import capture_cli_error
from suite_helpers import IMPROVED, PAPER, capture_output, get_option_values, list_jobs, write_script

import emnav
import gridworld
from emnav_suite import improved
from emnav_suite.__main__ import main
from emnav_suite.analysis import controls
from emnav_suite.commands.run_all import SELECTABLE
from emnav_suite.runs.loading import read_run, read_suite_metadata
from emnav_suite.runs.papers import get_code_hash
from emnav_suite.runs.spec import format_flags, get_specs, parse_spec


@pytest.fixture
def edit_module(monkeypatch):
    """Make the suite see one of its modules with text appended."""
    getsource = inspect.getsource

    def append_text(module, text):
        monkeypatch.setattr(inspect, "getsource", lambda each: getsource(each) + (text if each is module else ""))
        get_code_hash.cache_clear()

    yield append_text
    get_code_hash.cache_clear()


def write_features(data_directory, seed):
    rng = np.random.default_rng(seed)
    with (data_directory / "features.tsv").open("w") as file:
        for viewpoint in "abcdef":
            views = base64.b64encode(rng.normal(size=(36, 8)).astype("<f4").tobytes()).decode()
            print("house", viewpoint, 640, 480, 60, views, sep="\t", file=file)


@pytest.fixture
def corridor(tmp_path):
    """A data directory with one house, R2R's train and val-seen episodes alone, and one feature file."""
    directory = tmp_path / "data"
    graph = [
        {
            "image_id": viewpoint,
            "included": True,
            "pose": [1, 0, 0, 4 * index, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1],
            "unobstructed": [abs(index - other) == 1 for other in range(6)],
        }
        for index, viewpoint in enumerate("abcdef")
    ]
    episodes = [{"scan": "house", "path_id": 1, "heading": 0, "path": list("abcde")}]
    files = {
        "connectivity/house_connectivity.json": graph,
        "r2r/R2R_train.json": episodes,
        "r2r/R2R_val_seen.json": episodes,
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    write_features(directory, seed=0)
    return directory


def test_row_command_and_job_flags_give_the_row_settings():
    for experiment, recipe in itertools.product(SELECTABLE.values(), ("", "improved", "paper")):
        for spec in get_specs(experiment, "full", recipe, seed=2).values():
            assert parse_spec(spec.method, None, format_flags(spec.overrides)).settings == spec.settings
            argv = shlex.split(str(spec))[2:]
            if spec.module is emnav:
                assert asdict(emnav.configure(**emnav.parse_args(argv).overrides)) == spec.settings
            if spec.module is gridworld:
                flags = vars(gridworld.parse_args(argv))
                overrides = {name: flags[name] for name in flags.keys() & spec.settings}
                assert asdict(gridworld.Settings(**overrides)) == spec.settings


def test_table_has_no_run_in_two_rows():
    for experiment in SELECTABLE.values():
        rows = [repr(spec.settings) for spec in get_specs(experiment, "quick").values()]
        assert len(set(rows)) == len(rows), experiment.title


def test_planner_evaluates_only_the_controls_that_a_row_shows(capsys, tmp_path):
    jobs = list_jobs(capsys, "--only", "table1", "--out", tmp_path)
    assert [get_option_values("--evaluate", job) for job in jobs] == [[], []]
    jobs = list_jobs(capsys, "--only", "table1", "--only", "table4", "--seeds", 2, "--out", tmp_path)
    # 2 recipes, 2 seeds and 6 rows; the default run is in both tables.
    assert [get_option_values("--evaluate", job) for job in jobs] == [["movement"]] * (2 * 2 * 6)
    assert not list(tmp_path.iterdir())


def test_only_selects_rows_of_any_table(capsys, tmp_path):
    jobs = list_jobs(capsys, "--only", "table3:L=3", "--only", "table3:L=6", *PAPER, "--out", tmp_path)
    assert [get_option_values("--length", job) for job in jobs] == [["3"], ["6"]]
    [job] = list_jobs(capsys, "--only", "gridworld:active", "--out", tmp_path)
    assert list_jobs(capsys, "--only", "active", "--out", tmp_path) == [job]
    assert "'L=12'" in capture_cli_error(capsys, main, "--only", "table3:L=7")


def test_planner_runs_the_gridworld_paper_recipe_only_at_full_length(capsys, tmp_path):
    def list_recipes(*options):
        lines = capture_output(capsys, "--only", "passive", *options, "--out", tmp_path, "--list").splitlines()
        jobs = map(shlex.split, lines)
        return [(*get_option_values("--recipe", job), *get_option_values("--preset", job)) for job in jobs]

    assert list_recipes() == [("improved", "quick")]
    assert list_recipes(*PAPER) == [("paper", "full")]
    assert list_recipes("--preset", "full") == [("paper", "full"), ("improved", "full")]


def test_only_claims_plans_the_paper_recipe_with_five_seeds(capsys, tmp_path):
    jobs = list_jobs(capsys, "--only", "claims", "--out", tmp_path)
    assert all(get_option_values("--recipe", job) == ["paper"] for job in jobs)
    assert [sum(job[1] == method for job in jobs) for method in ("emnav", "gridworld")] == [14 * 5, 8]
    assert all(any(name.startswith("untrained ") for name in get_option_values("--evaluate", job)) for job in jobs)


def test_default_tables_evaluate_no_null(capsys, tmp_path):
    assert "untrained" not in repr(list_jobs(capsys, "--out", tmp_path / "results")).replace(str(tmp_path), "")


def test_paper_recipe_leaves_out_rows_of_the_improved_recipe(capsys, tmp_path):
    jobs = list_jobs(capsys, *PAPER, "--extras", "--out", tmp_path)
    assert all(get_option_values("--recipe", job) == ["paper"] for job in jobs)
    assert sum("--frozen-speakers" in job for job in jobs) == 1


@pytest.mark.parametrize("recipe", ["paper", "improved"])
def test_job_trains_the_same_weights_as_the_script(recipe, capsys, tmp_path):
    [job] = list_jobs(capsys, "--only", "table1", "--recipe", recipe, "--out", tmp_path)
    assert main(job) == 0
    settings = emnav.configure(recipe=recipe, preset="smoke")
    emnav.train(settings, emnav.load_data(None, settings), tmp_path / "alone")
    runs = Path(*get_option_values("--out", job)), tmp_path / "alone"
    assert read_suite_metadata(runs[0])["learning"]  # evaluated between updates
    torch.testing.assert_close(*(emnav.load(run / "checkpoint.pt")["agents"] for run in runs), rtol=0, atol=0)
    assert [read_run(run).provenance for run in runs] == ["", ""]


def test_learning_curve_ends_at_the_final_success_rate(stored_r2r_run):
    evaluator = emnav.open_run(stored_r2r_run)
    curve = read_suite_metadata(stored_r2r_run)["learning"]
    assert list(curve) == list("1234567")
    assert curve["7"] == evaluator.evaluate_navigation(evaluator.data.episodes["val_unseen"][::4], "known")[0]["SR"]


def test_stored_controls_equal_the_eval_command(stored_r2r_run, capsys):
    metrics = read_run(stored_r2r_run).metrics
    emnav.main(["eval", stored_r2r_run, "--start", "tracked", "--json"])
    expected = json.loads(capsys.readouterr().out)
    assert metrics["movement"]["TL"] == expected["TL"] != metrics["val_unseen"]["TL"]
    assert metrics["one-turn"]["localisation"] == expected["localisation"]
    four_turns = emnav.open_run(stored_r2r_run).evaluate_localisation("val_unseen", 4)
    assert metrics["four-turns"]["localisation"] == four_turns


def test_job_repeats_a_lost_or_outdated_evaluation_without_training(results_copy, capsys, edit_module, monkeypatch):
    monkeypatch.setattr(emnav, "train", None)
    command = "--only", "figures", "--only", "table3:L=12", *IMPROVED, "--out", results_copy
    assert list_jobs(capsys, *command) == []
    [traces] = results_copy.glob("emnav/cvdn-*/traces.npz")
    traces.write_bytes(traces.read_bytes()[:100])
    [job] = list_jobs(capsys, *command)
    assert main(job) == 0
    assert list_jobs(capsys, *command) == []
    edit_module(controls, "CHANGED = True\n")
    assert len(list_jobs(capsys, *command)) == 1


@pytest.mark.parametrize(("text", "job_count"), [("# A comment.\n\n", 0), ("ROUTE_LENGTH = 5\n", 2)])
def test_planner_retrains_after_an_edit_to_code_but_not_to_comments(text, job_count, results_copy, capsys, edit_module):
    edit_module(improved, text)
    jobs = list_jobs(capsys, "--only", "figures", *IMPROVED, "--out", results_copy)
    assert len(jobs) == job_count
    assert not any(Path(*get_option_values("--out", job)).exists() for job in jobs)
    assert {read_run(run).provenance for run in results_copy.glob("emnav/*")} == {"other code" if jobs else ""}


def test_listed_job_refuses_changed_code(capsys, tmp_path):
    script = write_script(tmp_path / "idea.py", "gridworld.py")
    _, job = list_jobs(capsys, "--only", "passive", "--script", script, "--out", tmp_path / "results")
    write_script(script, "gridworld.py", ("MAX_EPISODE_STEPS = 100", "MAX_EPISODE_STEPS = 90"))
    assert "idea.py has changed since" in capture_cli_error(capsys, main, *job)
    assert not (tmp_path / "results").exists()


def test_listed_job_refuses_changed_features_until_they_are_restored(corridor, capsys, tmp_path):
    command = "--only", "table1", *PAPER, "--data", corridor, "--out", tmp_path / "results"
    [job] = list_jobs(capsys, *command)
    write_features(corridor, seed=1)
    assert main(job) == 2
    assert f"{corridor} has changed since" in capsys.readouterr().err
    assert not (tmp_path / "results").exists()
    write_features(corridor, seed=0)
    assert main(job) == 0
    assert list_jobs(capsys, *command) == []


def test_listed_job_refuses_a_changed_maze(capsys, tmp_path):
    maze = tmp_path / "maze.txt"
    maze.write_text("G.S.G")
    [job] = list_jobs(capsys, "sweep", "--grid", "vocab=3", "--maze", maze, "--out", tmp_path / "runs")
    maze.write_text("G..SG")
    assert "maze.txt has changed since" in capture_cli_error(capsys, main, *job)


def test_run_directory_depends_on_the_data_content_and_not_its_path(corridor, capsys, tmp_path):
    def list_directories(data_directory):
        jobs = list_jobs(capsys, "--only", "table1", "--data", data_directory, "--out", tmp_path)
        return {Path(*get_option_values("--out", job)) for job in jobs}

    moved = shutil.copytree(corridor, tmp_path / "moved")
    assert list_directories(moved) == list_directories(corridor)
    write_features(moved, seed=1)
    assert not list_directories(moved) & list_directories(corridor)


def test_all_leaves_out_a_table_without_data_in_one_line(corridor, capsys, tmp_path):
    for name, hint in (("views", "data captions"), ("table2", "no CVDN episodes")):
        assert main(["--only", name, "--data", corridor, "--out", tmp_path / "results"]) == 0
        assert sum("left out" in line and hint in line for line in capsys.readouterr().err.splitlines()) == 1
    jobs = [job for job in list_jobs(capsys, "--data", corridor, "--out", tmp_path) if job[1] == "emnav"]
    assert jobs
    assert not any({"--evaluate", "cvdn", "different"} & set(job) for job in jobs)


@pytest.mark.skipif(os.name != "posix", reason="needs fcntl")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_job_and_report_work_without_file_locks(error_number, capsys, tmp_path, monkeypatch, skip_figure_files):
    def refuse_lock(*args):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", refuse_lock)
    [job] = list_jobs(capsys, "--only", "passive", "--out", tmp_path)
    assert main(job) == 0
    assert main(["report", "--out", tmp_path]) == 0
    assert "| passive" in (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "command",
    ["--seeds 0", "--jobs x", "--preset huge", "--only table9", "--data absent", "--script absent.py", "--fast", "al"],
)
def test_all_refuses_bad_input_before_writing(command, capsys, tmp_path):
    assert capture_cli_error(capsys, main, *command.split(), "--out", tmp_path).startswith("emnav-suite: ")
    assert not list(tmp_path.iterdir())
