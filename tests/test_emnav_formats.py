"""Runs that earlier releases of emnav.py stored: format 1 by commit 74584c9, 2 by 9f1aaca, and 3 by 437c96e."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import build_houses, run_cli_json, write_dataset

import emnav
from emnav_suite import improved
from emnav_suite.flags import format_cli_flags
from emnav_suite.runs import migrations

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_1_TRAJECTORIES = json.loads((FIXTURES / "emnav-format1-walks.json").read_text())


@pytest.mark.parametrize("name", ["format1", "format2-improved", "format2-paper", "format3"])
def test_stored_run_opens_whole_and_scores_as_it_did(name, capsys, tmp_path):
    run = shutil.copytree(FIXTURES / f"emnav-{name}", tmp_path / "run")
    stored = json.loads((run / "metrics.json").read_text())
    for split in emnav.VALIDATION:
        scores = run_cli_json(capsys, "eval", run, "--split", split, "--device", "cpu")
        scores["last_localisation"] = emnav.open_run(run).evaluate_localisation(split, 10)
        assert {key: scores[key] for key in stored[split]} == pytest.approx(stored[split])
    assert ("not today's --recipe paper" in scores["run"]) == (name == "format2-paper")
    assert "UNFINISHED" not in scores["run"]
    assert run_cli_json(capsys, "show", run, "--device", "cpu")["dialog"] == stored["example"]

    metrics = emnav.load(run / "metrics.json")
    assert (metrics["settings"] | metrics.get("retired", {})).items() >= stored["settings"].items()
    assert all(metrics[key] == stored[key] for key in stored.keys() - {"format", "settings"})
    assert emnav.load(run / "checkpoint.pt")["curves"] == stored["curves"]
    assert "another --out" in capture_cli_error(capsys, emnav.main, "--preset", "smoke", "--out", run)


def test_train_rejects_a_run_that_stores_no_code_hash(capsys, tmp_path):
    run = shutil.copytree(FIXTURES / "emnav-format3", tmp_path / "run")
    flags = format_cli_flags(emnav.load(run / "metrics.json")["chosen"])
    assert "from an earlier release" in capture_cli_error(capsys, emnav.main, *flags, "--out", run)


def test_format_1_run_opens_with_its_data_directory_but_rejects_a_training_house_in_val_unseen(tmp_path):
    directory = write_dataset(tmp_path / "data", width=64)
    checkpoint = torch.load(FIXTURES / "emnav-format1" / "checkpoint.pt")
    houses = emnav.build_houses(emnav.load_data(directory, emnav.Settings()), [checkpoint["whitening"]])
    house_means = {scan: house.views[0].mean((0, 1)) for scan, house in houses.items()}
    torch.save(checkpoint | {"folder": str(directory), "house_means": house_means}, tmp_path / "checkpoint.pt")
    assert emnav.open_run(tmp_path).houses.keys() == {"north", "south"}
    with pytest.raises(emnav.InputError, match="val_unseen house north"):
        emnav.open_run(tmp_path, write_dataset(tmp_path / "leaked", width=64, val_unseen="north"))


def test_unfinished_format_2_run_scores_as_it_did_and_is_not_overwritten(capsys, tmp_path):
    run = shutil.copytree(FIXTURES / "emnav-format2-unfinished", tmp_path / "run")
    expected = json.loads((run / "eval.json").read_text())
    scores = run_cli_json(capsys, "eval", run, "--device", "cpu")
    assert "UNFINISHED, after 100 of 127 updates" in scores["run"]
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    checkpoint = (run / "checkpoint.pt").read_bytes()
    assert "another --out" in capture_cli_error(
        capsys, emnav.main, "--recipe", "improved", "--preset", "smoke", "--out", run
    )
    assert (run / "checkpoint.pt").read_bytes() == checkpoint


def test_improved_recipe_repeats_the_learning_curve_of_format_2(capsys, tmp_path):
    """The first updates only, since rounding differs between machines and sampling amplifies it."""
    if torch.ones(2, 1000).multinomial(1, generator=torch.Generator().manual_seed(0)).tolist() != [[436], [863]]:
        pytest.skip("this build of torch draws other random numbers")
    stored = emnav.load(FIXTURES / "emnav-format2-improved" / "metrics.json")
    metrics = run_cli_json(capsys, *format_cli_flags(stored["chosen"]), "--device", "cpu", "--out", tmp_path)
    assert metrics["settings"] == stored["settings"] and metrics["chosen"] == stored["chosen"]
    for stage in ("linear localisation", "linear movement"):
        assert metrics["curves"][stage][:5] == pytest.approx(stored["curves"][stage][:5], abs=2)


def set_weights_from_names(agents):
    """Draw each weight from its name in format 1, as was done for FORMAT_1_TRAJECTORIES."""
    old_parts = {new: old for old, new in migrations.RENAMED_KEYS.items()}
    for key, weight in agents.named_parameters():
        name = ".".join(old_parts.get(part, part) for part in key.split("."))
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=weight.numel())
        scale = 0.01 if "embed_heard" in name else 0.1 if "embed" in name else 0.5
        weight.data = torch.tensor(values * scale + ("norms" in name), dtype=torch.float).view_as(weight)


@pytest.mark.parametrize("case", FORMAT_1_TRAJECTORIES)
def test_same_weights_give_the_trajectories_of_format_1(case, tmp_path):
    draws = torch.ones(2, 1000).multinomial(1, generator=torch.Generator().manual_seed(0))
    if "never" in case and draws.tolist() != [[436], [863]]:
        pytest.skip("these trajectories are random, and this build of torch draws other numbers")
    stored = FORMAT_1_TRAJECTORIES[case]
    (tmp_path / "metrics.json").write_text(json.dumps({"format": 1, "settings": stored["settings"]}))
    settings = improved.Settings(**emnav.load(tmp_path / "metrics.json")["settings"])
    agents = improved.Agents(settings)
    set_weights_from_names(agents)
    data = emnav.load_data(None, settings)
    evaluator = emnav.Evaluator(agents, data, build_houses(data), settings)
    for start, expected in stored["walks"].items():
        _, trajectories = evaluator.evaluate_navigation(data.episodes["val_unseen"][:12], start)
        assert [" ".join(viewpoint[1:] for viewpoint in path) for path, _ in trajectories.values()] == expected
