"""emnav.py as students use it: copied, imported, pasted into a notebook, and changed as the exercises say."""

import csv
import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from navigation_helpers import import_source, make_true_mask, train_in_memory

import emnav

DOCS = Path(__file__).parent.parent / "docs"
SOURCE = Path(emnav.__file__).read_text(encoding="utf-8")
SMOKE = ["--preset", "smoke", "--device", "cpu", "--length", "3", "--generated-houses", "2"]
[EXAMPLE] = re.findall(r"```python\n(.*?)```", (DOCS / "usage.md").read_text(encoding="utf-8"), re.DOTALL)


def test_script_runs_when_copied_alone(tmp_path):
    shutil.copy(emnav.__file__, tmp_path)
    process = subprocess.run([sys.executable, "-I", "emnav.py", *SMOKE], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and re.search(r"Training on cpu: [\d,]+ parameters", process.stderr), process.stderr
    assert "not Matterport3D" in process.stdout and "Tourist says" in process.stdout
    [metrics] = tmp_path.glob("runs/*/metrics.json")
    assert json.loads(metrics.read_text())["data"] == emnav.GENERATED


def test_lone_copy_names_what_to_install_for_our_recipe_and_old_runs(tmp_path):
    shutil.copy(emnav.__file__, tmp_path)
    for argv in (["--recipe", "improved"], ["eval", Path(__file__).parent / "fixtures" / "emnav-format2-improved"]):
        process = subprocess.run(
            [sys.executable, "-I", "emnav.py", *argv], cwd=tmp_path, capture_output=True, text=True
        )
        [line] = process.stderr.splitlines()
        assert process.returncode == 2 and "pip install ." in line


def test_import_has_no_side_effect_and_the_usage_example_runs(tmp_path):
    shutil.copy(emnav.__file__, tmp_path)
    state = "(torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(), os.listdir())"
    check = f"import os, torch\nbefore = {state}\nimport emnav\nassert before == {state}\n"
    process = subprocess.run(
        [sys.executable, "-B", "-c", check + EXAMPLE], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0 and "Tourist says" in process.stdout, process.stderr


def test_script_in_a_notebook_runs_only_when_called_and_hashes_its_cell(tmp_path):
    pytest.importorskip("ipykernel")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=tmp_path)

    def run_cell(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=300)["content"]
        assert reply["status"] == "ok", reply
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        assert "Training" not in run_cell(SOURCE) and not list(tmp_path.iterdir())
        assert run_cell("print(CODE_HASH)").strip() == emnav.CODE_HASH
        assert "Tourist says" in run_cell(f"main({SMOKE})")
        assert "Tourist says" in run_cell(EXAMPLE.split("\n", 1)[1])  # less its import
        run_cell("def compute_trajectory_metrics(*args): return {'patched': 1.0}")
        assert "patched" in run_cell(f"main({SMOKE})")
        run_cell(SOURCE + "IS_EDITED = True")
        assert run_cell("print(CODE_HASH)").strip() == emnav.hash_source(SOURCE + "IS_EDITED = True\n")
        shutil.copy(emnav.__file__, tmp_path)
        assert "{train,eval,show}" in run_cell("%run -i emnav.py --help")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


EXERCISES = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (DOCS / "exercises.md").read_text(encoding="utf-8")))


@pytest.fixture
def import_script(tmp_path):
    return functools.partial(import_source, path=tmp_path / "edited.py")


def apply_exercise(title):
    """Return the script with the diffs under one heading of the exercises."""
    source = SOURCE
    for diff in re.findall(r"```diff\n(.*?)```", EXERCISES[title], re.DOTALL):
        lines = diff.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


def train_from_shared_weights(script, **overrides):
    """Return the trained weights. Each starts from its name, so that only training can make two scripts differ."""

    class Agents(script.Agents):
        def __init__(self, settings):
            super().__init__(settings)
            for name, weight in self.named_parameters():
                weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(len(name)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script, "Agents", Agents)
        evaluator, _ = train_in_memory(script, preset="smoke", generated_houses=2, length=3, **overrides)
    return dict(evaluator.agents.named_parameters())


@pytest.mark.parametrize("title", EXERCISES)
def test_exercise_changes_the_trained_weights(title, import_script):
    expected = train_from_shared_weights(emnav)
    unchanged = train_from_shared_weights(import_script(SOURCE))
    overrides = {"dialog": "third"} if "strategy" in title else {}
    edited = train_from_shared_weights(import_script(apply_exercise(title)), **overrides)
    for name in ("guide.dial_dec.output_head", "tourist.dial_dec.output_head"):
        assert torch.equal(unchanged[name], expected[name])
        assert edited[name].isfinite().all() and not torch.allclose(edited[name], expected[name], atol=1e-5)


def test_gumbel_softmax_trains_a_speaker_with_no_reinforce_gradient(import_script):
    script = import_script(apply_exercise("Gumbel-softmax for REINFORCE"))
    evaluator, updates = train_in_memory(script, generated_houses=3, localisation_updates=0, navigation_updates=0)
    assert sum(log["move_accuracy"] for *_, log in updates[-20:]) / 20 > 70
    decoder = evaluator.agents.guide.dial_dec.train()
    message = decoder({"route": torch.randn(2, 6, 64)}, make_true_mask(2))
    assert not message.log_prob.requires_grad and torch.equal(decoder.relaxed.argmax(2), message.symbols)


def test_gru_speaker_is_trained_on_the_message_that_it_sampled(import_script):
    script = import_script(apply_exercise("A GRU speaker"))
    torch.manual_seed(0)
    decoder = script.DialDec(script.Settings(length=3, vocab=2, width=8, head_scale=1))
    message = decoder({"route": torch.randn(1, 6, 8).expand(20_000, -1, -1)}, make_true_mask(20_000))
    _, inverse, counts = message.symbols.unique(dim=0, return_inverse=True, return_counts=True)
    assert torch.allclose(message.log_prob.exp(), counts[inverse] / 20_000, atol=0.015)


def test_new_strategy_talks_every_third_turn(import_script, tmp_path, capsys):
    script = import_script(apply_exercise("A new dialog strategy"))
    script.main([*SMOKE, "--dialog", "third", "--out", tmp_path / "run", "--json"])
    assert 30 < json.loads(capsys.readouterr().out)["val_unseen"]["dialog_frequency"] < 50


def test_noisy_channel_changes_a_fifth_of_the_symbols(import_script, capsys):
    script = import_script(apply_exercise("A noisy channel"))
    received = script.CHANNELS["noisy"](emnav.GUIDE, torch.zeros(1000, 12, dtype=torch.long), 26)
    assert (received > 0).float().mean() == pytest.approx(0.2 * 25 / 26, abs=0.02) and received.max() == 25
    script.main(["eval", Path(__file__).parent / "fixtures" / "emnav-format1", "--channel", "noisy", "--json"])
    assert json.loads(capsys.readouterr().out)["channel"] == "noisy"


def test_one_added_line_becomes_a_column_of_the_log(import_script, tmp_path):
    anchor = "        mask = step.dialog_mask\n"
    script = import_script(SOURCE.replace(anchor, anchor + '        log["talking"].append(100.0 * mask)\n'))
    script.main([*SMOKE, "--out", tmp_path / "run"])
    rows = csv.DictReader((tmp_path / "run" / "log.csv").read_text().splitlines())
    assert [float(row["talking"]) for row in rows] == [100] * 7
