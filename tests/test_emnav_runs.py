"""emnav.py's commands and run directories."""

import csv
import importlib
import json
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import (
    RECIPES,
    TINY,
    edit_json,
    import_source,
    interrupt_training,
    map_features,
    run_cli_json,
    write_dataset,
)

import emnav
from emnav_suite import improved
from emnav_suite.__main__ import main as suite_main

SOURCE = Path(emnav.__file__).read_text(encoding="utf-8")
EDITED_SOURCE = SOURCE.replace("2.0 * (output.index == target) - 1", "1.0 * (output.index == target)")


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / "my données")


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    emnav.main([*TINY, "--data", write_dataset(directory / "data"), "--out", directory / "run"])
    return directory / "run"


@pytest.fixture
def run(original_run, tmp_path):
    """A finished run, whose data has the content of `data_directory`."""
    return shutil.copytree(original_run, tmp_path / "run")


@pytest.fixture
def train_argv(run, data_directory):
    return ["train", *TINY, "--data", data_directory, "--out", run]


def load_weights(run):
    return emnav.load(run / "checkpoint.pt")["agents"].values()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


# train


@pytest.mark.parametrize("dataset", ["r2r", "cvdn"])
def test_train_eval_show_and_score_agree(dataset, data_directory, tmp_path, capsys):
    run = tmp_path / "run"
    submission = tmp_path / "new" / "submission.json"
    options = ["--data", data_directory, "--dataset", dataset]
    trained = run_cli_json(capsys, "train", *TINY, *options, "--seed", 3, "--out", run)["val_unseen"]
    evaluated = run_cli_json(capsys, "eval", run, "--device", "cpu", "--trajectories", submission)
    assert not suite_main([*map(str, ["score", submission, *options, "--split", "val_unseen", "--json"])])
    scored = json.loads(capsys.readouterr().out)
    assert submission.read_text() == (run / "trajectories_val_unseen.json").read_text()
    assert all(scored[name] == pytest.approx(trained[name]) for name in ("TL", "NE", "SR", "SPL"))
    assert trained.keys() - evaluated.keys() <= {"last_localisation", "region_GP"}
    assert all(evaluated.get(name, value) == value for name, value in trained.items())
    assert ("adapted_GP" in evaluated) == (dataset == "cvdn")
    start = "known" if dataset == "r2r" else "unknown"
    assert evaluated.items() >= {"seed": 3, "start": start, "goal": "planner", "channel": "intact"}.items()

    dialog = run_cli_json(capsys, "show", run, "--episode", 21)["dialog"]
    assert dialog.startswith("Episode 21 in north, 10.0 m from the goal")
    assert dialog.splitlines()[-1].startswith("| 10 " if dataset == "r2r" else "| 20 ")


@pytest.mark.parametrize("recipe", RECIPES)
def test_train_resumes_an_interrupted_run_exactly(recipe, data_directory, tmp_path, capsys, monkeypatch):
    argv = ["train", *TINY, "--recipe", recipe, "--navigation-updates", 3, "--data", data_directory, "--out"]
    run = tmp_path / "interrupted"
    expected = run_cli_json(capsys, *argv, tmp_path / "whole")
    update_counter = interrupt_training(monkeypatch, 5)
    with pytest.raises(SystemExit, match="130"):
        run_cli_json(capsys, *argv, run)
    assert "UNFINISHED, after 5 of 9 updates" in run_cli_json(capsys, "eval", run)["run"]
    resumed = run_cli_json(capsys, *argv, run)
    assert resumed | {"seconds": 0} == expected | {"seconds": 0}
    assert all(map(torch.equal, load_weights(tmp_path / "whole"), load_weights(run)))
    assert run_cli_json(capsys, *argv, run) == resumed | {"stored": True}
    assert (run / "log.csv").read_bytes() == (tmp_path / "whole" / "log.csv").read_bytes()
    assert next(update_counter) == 9 + 1  # no update was repeated


@pytest.mark.parametrize("recipe", RECIPES)
def test_train_logs_each_update_and_counts_the_parameters(recipe, data_directory, tmp_path, capsys):
    metrics = run_cli_json(capsys, *TINY, "--recipe", recipe, "--data", data_directory, "--out", tmp_path)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [row["stage"] for row in rows] == ["localisation"] * 3 + ["movement"] * 3 + ["navigation"]
    last = {name: float(value) for name, value in rows[-1].items() if name != "stage"}
    losses = [last[f"{name}_loss"] for name in ("tourist", "guide", "location", "move")]
    assert last["loss"] == pytest.approx(sum(losses), abs=1e-3)
    assert 0 < last["tourist_entropy"] < math.log(26) and 0 < last["guide_entropy"] < math.log(26)
    assert last["location_reward"] < 0 and metrics["curves"]["navigation"] == [round(last["move_accuracy"], 1)]
    assert metrics["parameter_count"] == sum(weight.numel() for weight in emnav.open_run(tmp_path).agents.parameters())


def test_train_rejects_a_run_with_other_settings_or_data(train_argv, data_directory, capsys):
    assert run_cli_json(capsys, *train_argv)["stored"]  # the same data, in another directory
    assert "other settings: {'seed': 0}" in capture_cli_error(capsys, emnav.main, *train_argv, "--seed", 1)
    map_features(data_directory, lambda _, views: -views)
    assert "other data" in capture_cli_error(capsys, emnav.main, *train_argv)


@pytest.mark.parametrize("name", ["metrics.json", "trajectories_val_seen.json"])
def test_train_recreates_a_deleted_file_from_the_checkpoint(name, run, train_argv, capsys):
    expected = (run / name).read_text()
    (run / name).unlink()
    run_cli_json(capsys, *train_argv)
    assert (run / name).read_text() == expected


def test_load_names_the_fix_for_a_corrupt_run(run, train_argv, capsys):
    metrics = (run / "metrics.json").read_text()
    for content in ("{}", "[]", "", metrics[:-9]):
        (run / "metrics.json").write_text(content)
        assert "delete it" in capture_cli_error(capsys, emnav.main, *train_argv)
    (run / "metrics.json").write_text(metrics.replace('"format": 3', '"format": 4'))
    assert "later emnav.py" in capture_cli_error(capsys, emnav.main, *train_argv)
    (run / "metrics.json").write_text(metrics)
    (run / "checkpoint.pt").write_bytes((run / "checkpoint.pt").read_bytes()[:-1001])
    assert "checkpoint.pt: missing, cut off" in capture_cli_error(capsys, emnav.main, "eval", run)
    (run / "checkpoint.pt").unlink()
    assert "another --out" in capture_cli_error(capsys, emnav.main, *train_argv)
    assert (run / "metrics.json").read_text() == metrics


def test_train_accepts_string_paths_and_numpy_numbers(data_directory, tmp_path, monkeypatch):
    rate = np.logspace(-3, -2, 2)[0]
    settings = emnav.configure(preset="smoke", length=np.int64(2), pretraining_rate=rate, zero_init=np.True_)
    data = emnav.load_data(str(data_directory), settings)
    first = emnav.run_folder(str(tmp_path), settings, data)
    metrics = emnav.train(settings, data, str(first))
    assert emnav.open_run(str(first), str(data_directory)).agents.settings == settings
    monkeypatch.setattr(emnav, "compute_trajectory_metrics", lambda *_: {"SR": -1.0})
    second = emnav.run_folder(tmp_path, settings, data)
    assert second != first and emnav.train(settings, data, second)["val_unseen"]["SR"] == -1
    assert emnav.train(settings, data, first) == metrics | {"stored": True}


def test_save_atomically_keeps_the_old_file_on_a_full_disk(tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "checkpoint.pt"
    emnav.save_atomically(path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(emnav.InputError, match="checkpoint.pt: cannot be written"):
            emnav.save_atomically(path, torch.zeros(100_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(path) == [1] and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("save_interval", [-1, 30])
def test_train_stops_at_a_nan_and_never_saves_it(save_interval, data_directory, tmp_path, capsys, monkeypatch):
    compute_reward = emnav.compute_reward
    scales = iter([1, 1, math.nan])
    monkeypatch.setattr(emnav, "compute_reward", lambda *args: compute_reward(*args) * next(scales, 1))
    monkeypatch.setattr(emnav, "SAVE_INTERVAL_SECONDS", save_interval)
    with pytest.raises(SystemExit, match="2"):
        emnav.main([*TINY, "--data", data_directory, "--out", tmp_path])
    assert "non-finite gradient norm at stage=localisation, update=3" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path))


@pytest.mark.parametrize(
    "arguments",
    [
        "--device cuda",
        "--length 65",
        "--rho nan",
        "--recipe best",
        "--layers two",
        "--books 1",
        "--device gpu",
        "tables",
    ],
)
def test_main_rejects_an_invalid_option_in_one_line(arguments, capsys):
    if arguments == "--device cuda" and torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert arguments.split()[0] in capture_cli_error(capsys, emnav.main, *arguments.split())


# Code identity


def test_code_hash_ignores_comments_blank_lines_and_line_endings(tmp_path):
    commented = SOURCE.replace("\nVIEW_ANGLE = tau / 12\n", "\n\n# a note\nVIEW_ANGLE = tau / 12  # 30 degrees\n")
    assert commented != SOURCE and re.fullmatch("[0-9a-f]{10}", emnav.CODE_HASH)
    assert import_source(commented.replace("\n", "\r\n").rstrip(), tmp_path / "copy.py").CODE_HASH == emnav.CODE_HASH


def test_hash_source_counts_indentation_and_strings():
    sources = ["if a:\n    b\nc\n", "if a:\n    b\n    c\n", "a = '# b'\n", "a = '# c'\n", "a, b\n", "a\nb\n", "ab\n"]
    assert len(set(map(emnav.hash_source, sources))) == len(sources)


def test_code_hash_changes_on_reload_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "reloaded_emnav.py").write_text(SOURCE, encoding="utf-8")
    script = importlib.import_module("reloaded_emnav")
    (tmp_path / "reloaded_emnav.py").write_text(EDITED_SOURCE, encoding="utf-8")
    assert script.CODE_HASH == emnav.CODE_HASH  # the imported code is still the old code
    assert importlib.reload(script).CODE_HASH == emnav.hash_source(EDITED_SOURCE) != emnav.CODE_HASH


def test_train_does_not_resume_with_an_edited_script(data_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = [*TINY, "--data", data_directory]
    interrupt_training(monkeypatch, 2)
    with pytest.raises(SystemExit, match="130"):
        emnav.main(argv)
    [interrupted] = tmp_path.glob("runs/*")
    files = read_files(interrupted)
    script = import_source(EDITED_SOURCE, tmp_path / "edited.py")
    assert "other code" in capture_cli_error(capsys, script.main, *argv, "--out", interrupted)
    script.main(argv)
    [new_run] = set(tmp_path.glob("runs/*")) - {interrupted}
    assert read_files(interrupted) == files
    assert emnav.load(interrupted / "checkpoint.pt")["code"] == emnav.CODE_HASH
    assert {emnav.load(new_run / name)["code"] for name in ("metrics.json", "checkpoint.pt")} == {script.CODE_HASH}
    assert "other code" in capture_cli_error(capsys, emnav.main, *argv, "--out", new_run)  # nor is it a stored result


def test_eval_labels_a_run_of_other_code_and_rejects_its_added_settings(data_directory, tmp_path, capsys):
    run = tmp_path / "edited"
    script = import_source(EDITED_SOURCE, tmp_path / "edited.py")
    script.main([*TINY, "--data", data_directory, "--out", run])
    assert "OTHER CODE" not in script.open_run(run).data.description
    assert "TRAINED BY OTHER CODE" in run_cli_json(capsys, "eval", run)["run"]
    checkpoint = emnav.load(run / "checkpoint.pt")
    checkpoint["settings"]["entropy_bonus"] = 0.1
    torch.save(checkpoint, run / "checkpoint.pt")
    assert "another script" in capture_cli_error(capsys, emnav.main, "eval", run)


def test_train_checks_improved_py_for_that_recipe_only(train_argv, data_directory, tmp_path, capsys, monkeypatch):
    argv = [*TINY, "--recipe", "improved", "--data", data_directory, "--out", tmp_path / "improved"]
    metrics = run_cli_json(capsys, *argv)
    assert metrics["code"] == emnav.CODE_HASH and Path(improved.__file__).read_text(encoding="utf-8") == improved.SOURCE
    settings = improved.Settings(**metrics["settings"])
    data = emnav.load_data(data_directory, settings)
    old_directory = emnav.run_folder(tmp_path, settings, data)
    monkeypatch.setattr(improved, "SOURCE", improved.SOURCE + "BELIEF_EPSILON = 0.5\n")
    assert "other code" in capture_cli_error(capsys, emnav.main, *argv)
    assert emnav.run_folder(tmp_path, settings, data) != old_directory
    assert run_cli_json(capsys, *train_argv)["stored"]


# eval and show


def test_eval_uses_its_channel_and_its_turn_count(capsys, tmp_path):
    run = Path(__file__).parent / "fixtures" / "emnav-format2-improved"
    argv = ["eval", run, "--split", "val_seen", "--trajectories", tmp_path / "out.json"]
    assert run_cli_json(capsys, *argv)["SR"] > 90
    muted = run_cli_json(capsys, *argv, "--channel", "mute-guide", "--turns", 13)
    assert muted["SR"] < 40 and muted["turns"] == 13
    assert {len(entry["trajectory"]) for entry in json.loads((tmp_path / "out.json").read_text())} == {14}


def test_eval_needs_data_option_after_the_data_has_moved(data_directory, tmp_path, capsys):
    run = tmp_path / "run"
    expected = run_cli_json(capsys, *TINY, "--data", data_directory, "--out", run)["val_unseen"]["NE"]
    moved = data_directory.rename(tmp_path / "moved")
    assert "--data" in capture_cli_error(capsys, emnav.main, "eval", run)
    assert run_cli_json(capsys, "eval", run, "--data", moved)["NE"] == expected


@pytest.mark.parametrize(("hop_count", "turns"), [(15, 10), (15, 14), (11, 10), (7, 6)])
def test_eval_rejects_routes_longer_than_the_turns(hop_count, turns, run, tmp_path, capsys):
    argv = ["eval", run, "--data", write_dataset(tmp_path / "long", hop_count), "--turns"]
    line = capture_cli_error(capsys, emnav.main, *argv, turns)
    assert f"{hop_count} hops" in line and "--turns" in line
    assert run_cli_json(capsys, *argv, hop_count)["turns"] == hop_count


def test_eval_scores_routes_of_official_length_with_any_turn_count(run, tmp_path, capsys):
    assert run_cli_json(capsys, "eval", run, "--data", write_dataset(tmp_path / "six", 6), "--turns", 2)["TL"] <= 4


def test_train_rejects_long_routes_before_training_but_not_a_distant_goal_region(tmp_path, capsys):
    run = tmp_path / "run"
    line = capture_cli_error(capsys, emnav.main, *TINY, "--data", write_dataset(tmp_path / "long", 15), "--out", run)
    assert "--turns" in line and not run.exists()
    options = ["--data", write_dataset(tmp_path / "short"), "--dataset", "cvdn", "--turns", 6]  # the region is 17 hops
    assert "region_GP" in run_cli_json(capsys, *TINY, *options, "--out", run)["val_unseen"]


@pytest.mark.parametrize("scan", ["north", "renamed"])
def test_eval_rejects_a_training_house_in_val_unseen(scan, run, tmp_path, capsys):
    directory = write_dataset(tmp_path / "leaked", train=None, val_seen=None, val_unseen="north")
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        path.with_name(path.name.replace("north", scan)).write_text(path.read_text().replace('"north"', f'"{scan}"'))
    path = directory / "features.tsv"
    path.write_text(path.read_text().replace("north\t", scan + "\t"))
    with pytest.raises(emnav.InputError, match=f"val_unseen house {scan} is in the run's training data"):
        emnav.open_run(run, directory, same_features=True)


def test_eval_accepts_a_subset_of_the_runs_episodes(run, data_directory, capsys):
    expected = emnav.load(run / "metrics.json")["val_unseen"]["localisation"]
    edit_json(data_directory / "r2r/R2R_val_unseen.json", list.pop)
    assert run_cli_json(capsys, "eval", run, "--data", data_directory)["localisation"] == expected


def test_open_run_assumes_any_known_house_was_trained_on_if_none_are_stored(run, data_directory):
    checkpoint = emnav.load(run / "checkpoint.pt")
    del checkpoint["training_scans"]
    torch.save(checkpoint, run / "checkpoint.pt")
    assert emnav.open_run(run, data_directory).houses.keys() == {"north", "south"}
    with pytest.raises(emnav.InputError, match="val_unseen house north"):
        emnav.open_run(run, write_dataset(data_directory, val_unseen="north"))


def test_eval_scores_new_houses_only_if_their_features_are_shown_or_declared_to_match(run, tmp_path, capsys):
    shown = write_dataset(tmp_path / "shown", val_unseen="east")
    expected = run_cli_json(capsys, "eval", run, "--data", shown)["NE"]

    argv = ["eval", run, "--data", write_dataset(tmp_path / "new", train="west", val_seen="west", val_unseen="east")]
    assert "--same-features" in capture_cli_error(capsys, emnav.main, *argv)
    assert "--same-features" in capture_cli_error(capsys, emnav.main, "show", *argv[1:])
    assert run_cli_json(capsys, *argv, "--same-features")["NE"] == expected

    map_features(shown, lambda _, views: views[:, ::-1])  # another kind, with the same width and distribution
    line = capture_cli_error(capsys, emnav.main, "eval", run, "--data", shown, "--same-features")
    assert "other features for north" in line
    map_features(tmp_path / "new", lambda _, views: views[:, :3])
    assert "feature dimension is 3, expected 24" in capture_cli_error(capsys, emnav.main, *argv, "--same-features")


def test_eval_trajectories_replaces_no_file_of_a_run_or_of_the_data(run, data_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(run)
    files = read_files(tmp_path)
    argv = ["eval", run, "--data", data_directory, "--turns", 1, "--trajectories"]
    for target in (*(path for path in files if files[path]), "metrics.json", ".", run / "metrics.json" / "out.json"):
        capture_cli_error(capsys, emnav.main, *argv, target)
    assert read_files(tmp_path) == files

    (run / "mine.json").touch()  # as mktemp leaves it
    for split, first_id in [("val_unseen", "10_0"), ("val_seen", "20_0")]:
        run_cli_json(capsys, *argv, "mine.json", "--split", split)
        assert json.loads((run / "mine.json").read_text())[0]["instr_id"] == first_id


def test_episode_ids_may_be_floats_or_contain_underscores(run, data_directory, tmp_path, capsys):
    def set_ids(episodes):
        for episode, id in zip(episodes, [4332.0, "hall", "hall_1"], strict=True):
            episode["path_id"] = id

    edit_json(data_directory / "r2r/R2R_val_unseen.json", set_ids)
    options = [run, "--data", data_directory, "--turns", 1]
    run_cli_json(capsys, "eval", *options, "--trajectories", tmp_path / "out.json")
    ids = [entry["instr_id"] for entry in json.loads((tmp_path / "out.json").read_text())]
    assert ids[::3] == ["4332_0", "hall_0", "hall_1_0"]

    argv = ["show", run, "--data", data_directory, "--episode"]
    expected_ids = {"4332": 4332.0, "4332.0": 4332.0, "4332_2": 4332.0, "hall": "hall"}
    expected_ids |= {"hall_1": "hall_1", "hall_1_0": "hall_1"}
    for argument, expected in expected_ids.items():
        assert run_cli_json(capsys, *argv, argument)["dialog"].startswith(f"Episode {expected} in")
    assert "no such validation episode" in capture_cli_error(capsys, emnav.main, *argv, "hall_way")
