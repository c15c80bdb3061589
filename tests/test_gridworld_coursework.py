"""gridworld.py as students use it: copied, imported, pasted into a notebook, and changed as the exercises say."""

import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import gridworld as gw
from emnav_suite.analysis.protocol import analyze_protocol

MANUAL = (Path(__file__).parent.parent / "docs" / "gridworld.md").read_text(encoding="utf-8")
SOURCE = Path(gw.__file__).read_text(encoding="utf-8")
SMOKE = ["--preset", "smoke", "--seeds", "2"]


@pytest.fixture(autouse=True)
def use_one_thread_and_tmp_path(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)


def get_code_block(heading, language):
    """The first block of code in that language under a heading of the manual."""
    return re.search(f"```{language}\n(.*?)```", MANUAL.split(f"# {heading}\n")[1], re.DOTALL)[1]


def apply_exercise(heading):
    """A copy of the script with an exercise's diff applied, once it has run the exercise's command."""
    diff = get_code_block(heading, "diff").splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in diff if line[0] != sign) for sign in "+-")
    assert SOURCE.count(before) == 1
    script = types.ModuleType(gw.__name__)
    exec(SOURCE.replace(before, after), vars(script))
    script.main([*get_code_block(heading, "sh").split()[2:], "--seeds", 2, "--steps", 4096, "--out", "run"])
    return script


def test_script_runs_when_copied_alone():
    shutil.copy(gw.__file__, "copy_of_it.py")
    command = [sys.executable, "-I", "copy_of_it.py", "--preset", "smoke", "--seeds", "2", "--json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    episodes = json.loads((Path(json.loads(output)["run"]) / "episodes.json").read_text())
    assert [(e["seed"], e["goal"]) for e in episodes] == [(s, [r, c]) for s in (0, 1) for r in (0, 6) for c in (0, 6)]


def test_import_has_no_side_effects_and_example_runs():
    shutil.copy(gw.__file__, ".")
    state = "(torch.get_num_threads(), torch.get_rng_state().tolist(), float(torch.tensor(1e-39) * 2), os.listdir())"
    check = f"import os, torch; torch.set_num_threads(2); before = {state}; import gridworld; assert before == {state}"
    code = f"{check}; torch.set_num_threads(1)\n{get_code_block('From Python', 'python')}"
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "'messages': [" in done.stdout, done.stderr


def test_notebook_cell_runs_nothing_until_main(tmp_path):
    pytest.importorskip("ipykernel")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=tmp_path)

    def run_cell(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=300)["content"]
        assert reply["status"] == "ok", reply
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        assert "Training" not in run_cell(SOURCE) and not list(tmp_path.iterdir())
        assert "takes 100 steps" in run_cell(f"main({SMOKE})")
        assert "'messages': [" in run_cell(get_code_block("From Python", "python").split("\n", 1)[1])  # less its import
        assert "takes 20 steps" in run_cell(f"MAX_EPISODE_STEPS = 20; main({SMOKE})")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_cell_with_file_attribute_runs_nothing(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kernel", "-f", "kernel.json"])
    namespace = {"__name__": "__main__", "__file__": "cell"}
    exec(SOURCE, namespace)
    assert "main" in namespace and not list(Path().iterdir())


def test_exercise_a_penalty_per_message(monkeypatch):
    heading, rewards = "A new maze with a penalty per message", []
    Path("fork.txt").write_text(get_code_block(heading, "text"))
    script = apply_exercise(heading)

    def record_reward(settings, q_values, choice, reward, discount):
        rewards.append(reward)
        return q_values.sum((0, 2, 3))

    monkeypatch.setattr(script, "compute_q_lambda_loss", record_reward)
    rollout = script.Trainer(script.open_run("run")).train_step(0)[0]
    for reward in rewards:
        assert reward[rollout.outcome.requested].unique().tolist() == pytest.approx([-0.05])
        assert torch.equal(
            reward[~rollout.outcome.requested], rollout.outcome.terminated[~rollout.outcome.requested].float()
        )
    assert len(rewards) == 2


def test_exercise_a_wider_view():
    script = apply_exercise("A wider view for the listener")
    env = script.open_run("run").env
    assert script.format_image(env.views[env.view_index[0]]) == ["##.##", "##.##"]
    at_the_junction = env.states.index(((0, 0), (4, 3), 0))
    assert script.format_image(env.views[env.view_index[at_the_junction]]) == ["#####", "....."]
    facing_out = env.states.index(((0, 0), (3, 0), 3))
    assert script.format_image(env.views[env.view_index[facing_out]]) == ["#####", "#####"]
    episode = {"goal": (0, 0), "actions": ["up", "up", "up"], "messages": [0, 0, 0]}
    assert len(analyze_protocol(env, [episode])[0]["p(action | observation)"]) == 3  # no two views share a row
