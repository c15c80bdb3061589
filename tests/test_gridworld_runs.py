"""gridworld.py with other people's maze files, run folders and mistakes."""

import csv
import errno
import io
import json
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from cli_helpers import capture_cli_error
from test_gridworld import MAZES, SMALL, make_random_maze

import gridworld as gw

FIXTURES = Path(__file__).parent / "fixtures"
SMOKE = ["train", "--preset", "smoke", "--seeds", 1, "--out", "run"]
EXAMPLE = ["G...#...G", "###.#.###", "G.......G", "####.####", "####S####"]


@pytest.fixture(autouse=True)
def use_one_thread_and_tmp_path(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)


def run_cli(capsys, *argv):
    gw.main([str(word) for word in argv])
    return capsys.readouterr().out


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


# ---- Maze files


@pytest.mark.parametrize("seed", range(12))
def test_read_maze_ignores_encoding_and_separators(seed):
    rng, rows = random.Random(seed), make_random_maze(seed)[0]
    separator = rng.choice(["", "", ",", ";", "\t"])
    blanks = ["", "  ", "\n", "\t", separator]
    lines = [separator.join(rng.choice([row, row.lower()])) + rng.choice(blanks) for row in rows]
    path = Path("my mazé.txt")
    encoding, newline = rng.choice(["utf-8", "utf-8-sig"]), rng.choice(["\n", "\r\n", "\r"])
    path.write_text("\n".join(["", *lines, 3 * separator]), encoding, newline=newline)
    assert gw.read_maze(str(path)) == rows


@pytest.mark.parametrize("name", ["spaced.txt", "indented.txt", "quoted.csv", "comma_space.csv"])
def test_read_maze_accepts_variants(name):
    assert gw.read_maze(MAZES / name) == EXAMPLE


@pytest.mark.parametrize(
    "name, cause",
    [
        ("space_floor.txt", "line 1 has an empty cell"),
        ("empty_floor.csv", "line 1 has an empty cell"),
        ("empty_row.csv", "line 2 has an empty cell"),
        ("title.txt", "no title"),
        ("staircase.txt", "line 2 has an empty cell or uneven indentation"),
    ],
)
def test_read_maze_names_cause_of_rejection(name, cause, capsys):
    assert cause in capture_cli_error(capsys, gw.main, "--maze", MAZES / name)


def test_read_maze_accepts_two_spaces_between_cells():
    assert gw.read_maze(MAZES / "two_spaces.txt") == ["G###G", ".....", "##S##"]


def test_read_maze_matches_reference_validator():
    rng, validities = random.Random(0), []
    for _ in range(400):
        width = rng.randint(1, 4)
        lengths = [width + (rng.random() < 0.05) for _ in range(rng.randint(1, 4))]
        rows = ["".join(rng.choices("#.SG?", [12, 12, 6, 6, 0.5], k=length)) for length in lengths]
        text, cells = "\n".join(rows), {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
        reached = {cell for cell, mark in cells.items() if mark == "S"}
        for _ in cells:
            beside = {(r + dr, c + dc) for r, c in reached for dr, dc in gw.FORWARD}
            reached |= {cell for cell in beside if cells.get(cell, "#") != "#"}
        goals = {cell for cell, mark in cells.items() if mark == "G"}
        valid = len(set(lengths)) == text.count("S") == 1 and "?" not in text and bool(goals) and goals <= reached
        Path("maze.txt").write_text(text)
        if valid:
            assert gw.read_maze("maze.txt") == rows
        else:
            with pytest.raises(gw.InputError, match="maze.txt"):
                gw.read_maze("maze.txt")
        validities.append(valid)
    assert 20 < sum(validities) < 380


def test_read_maze_rejects_utf_16(capsys):
    Path("maze.txt").write_text("S" + "." * 15 + "G", "utf-16")
    assert "UTF-8" in capture_cli_error(capsys, gw.main, "train", "--maze", "maze.txt")


def test_train_rejects_too_many_states(capsys):
    Path("maze.txt").write_text("\n".join(["S" + "G" * 10, *["." * 11] * 10]))
    assert "--seeds is at most" in capture_cli_error(
        capsys, gw.main, "train", "--maze", "maze.txt", "--seeds", 100, "--out", "run"
    )
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("S.G\n\n.x.", "line 3 has 'X'"),
        ("S.G\n..", "line 2 has 2 cells"),
        ("S.G\n.S.", "has 2 S"),
        ("G,,S,,G", "empty cell"),
        ("G S.G\n. ...", "empty cell"),
        ("S\tG\n\t\nG\t#", "line 2 has an empty cell"),
        ("S#G", "no path reaches row 1, column 3"),
        ("..G", "has 0 S"),
        ("S..", "0 G"),
        ("", "has 0 S"),
        ("S" + "G" * 11, "11 G"),
        ("S" + "." * 20 + "G", "a side exceeds 21"),
        ("S\n" + ".\n" * 20 + "G", "a side exceeds 21"),
        (
            "\n".join(["S" + "." * 20, *["#" * 20 + ".", "." * 21, "." + "#" * 20, "." * 21] * 3, "#" * 20 + "G"]),
            "time-out",
        ),
    ],
)
def test_read_maze_rejects_malformed_text(text, cause, capsys):
    Path("maze.txt").write_text(text)
    error = capture_cli_error(capsys, gw.main, "train", "--maze", "maze.txt", "--out", "run")
    assert "maze.txt" in error and cause in error
    assert not Path("run").exists()


# ---- Run folders


def test_train_resumes_exactly_after_interrupt(monkeypatch):
    settings = gw.Settings(**SMALL, memory=True, channel="active")
    whole = gw.train(settings, Path("whole"))
    update, numbers = gw.Trainer.train_step, []

    def interrupted_once(trainer, index):
        numbers.append(index)
        if len(numbers) == 5:
            raise KeyboardInterrupt
        return update(trainer, index)

    monkeypatch.setattr(gw.Trainer, "train_step", interrupted_once)
    flags = [word for name, value in SMALL.items() for word in (gw.format_flag(name), value)]
    with pytest.raises(SystemExit, match="130"):
        gw.main([*flags, "--memory", "--channel", "active", "--out", "parts"])
    assert gw.train(settings, Path("parts")) | {"seconds": 0} == whole | {"seconds": 0}
    gw.train(settings, Path("parts"))
    assert numbers == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    weights = [torch.load(f"{name}/checkpoint.pt", weights_only=True)["weights"] for name in ("whole", "parts")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert Path("parts/log.csv").read_text() == Path("whole/log.csv").read_text()


def count_evaluations(checkpoint):
    return len(gw.load(checkpoint)["history"]) if checkpoint.exists() else 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_train_locks_directory_and_resumes_after_kill(capsys):
    command = ["train", "--seeds", "2", "--envs", "8", "--steps", "6400", "--channel", "active", "--json", "--out"]
    checkpoint = Path("parts/checkpoint.pt").absolute()
    with subprocess.Popen([sys.executable, gw.__file__, *command, "parts"]) as process:
        while process.poll() is None and count_evaluations(checkpoint) < 3:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
        try:
            assert "locked by another process" in capture_cli_error(capsys, gw.main, *command, "parts")
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    parts, whole = (
        json.loads(run_cli(capsys, *command, name)) | {"seconds": 0, "run": ""} for name in ("parts", "whole")
    )
    assert parts == whole


def test_failed_write_keeps_checkpoint(capsys):
    resource = pytest.importorskip("resource")
    run_cli(capsys, *SMOKE)
    Path("run/metrics.json").unlink()
    checkpoint = gw.load("run/checkpoint.pt")
    gw.save_atomically(Path("run/checkpoint.pt"), checkpoint | {"history": checkpoint["history"][:1]})
    before, limits = read_files("run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # stops a write part-way, as a full disk does
    try:
        with pytest.raises(SystemExit, match="^2$"):
            gw.main(SMOKE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint.pt: cannot be written; is the disk full?" in capsys.readouterr().err.splitlines()[-1]
    assert read_files("run").items() >= before.items()


@pytest.mark.parametrize(
    "name, speaker_q, listener_q",  # as release 0.2.0 computes them, at the last pair's ninth step to the last goal
    [
        ("format1", [0.7588, -0.6979, -1.457, -1.8524, -1.0934], [-1.7484, -2.6051, 0.6131, -1.8488, -1.0119]),
        ("format1-lstm", [0.7887, -0.8897, -0.6329, -1.5759, -1.8842], [-1.761, -2.9602, 0.7746, -1.8861, -0.937]),
    ],
)
def test_format_1_run_opens_whole_and_scores_as_stored(name, speaker_q, listener_q, capsys):
    directory = shutil.copytree(FIXTURES / f"gridworld-{name}", Path("old"))
    original, metrics = json.loads((directory / "metrics.json").read_text()), gw.load(directory / "metrics.json")
    assert (
        metrics["source_format"] == 1
        and (metrics["settings"] | metrics["retired"]).items() > original["settings"].items()
    )
    assert all(metrics[key] == original[key] for key in original.keys() - {"settings", "gridworld_format"})
    pairs = gw.open_run(directory)
    rollout = gw.evaluate(pairs)
    assert list(gw.transcribe(pairs)) == gw.load(directory / "episodes.json")
    assert gw.average_episode_metrics(gw.sum_episode_metrics(pairs.env, rollout)) == original["scores"]["greedy"]
    assert rollout.speaker_q[8, -1, 3].tolist() == pytest.approx(speaker_q, abs=2e-4)
    assert rollout.listener_q[8, -1, 3].tolist() == pytest.approx(listener_q, abs=2e-4)
    assert "takes 11 steps for goal [6, 6]" in run_cli(capsys, "show", directory)
    with pytest.raises(gw.InputError, match="holds a run with code None, not"):
        gw.train(pairs.settings, directory)


def test_train_rejects_directory_of_other_settings(capsys):
    Path("maze.txt").write_text("G.S.G")
    command = [*SMOKE, "--maze", "maze.txt"]
    run_cli(capsys, *command)
    for _ in ("finished", "unfinished"):
        before = read_files("run")
        assert "with memory False, not True; vocab 5, not 3;" in capture_cli_error(
            capsys, gw.main, *command, "--memory", "--vocab", 3
        )
        Path("maze.txt").write_text("GS..G")
        assert "maze ['G.S.G'], not ['GS..G']" in capture_cli_error(capsys, gw.main, *command)
        assert before == read_files("run")
        Path("maze.txt").write_text("G.S.G")
        Path("run/metrics.json").unlink(missing_ok=True)


def test_open_run_needs_no_maze_file(capsys):
    Path("maze.txt").write_text("G.S.G")
    run_cli(capsys, *SMOKE, "--maze", "maze.txt")
    Path("maze.txt").unlink()
    assert gw.open_run("run").env.goals == [(0, 0), (0, 4)]
    assert json.loads(run_cli(capsys, "show", "run", "--goal", 0, "--json"))["episode"]["goal"] == [0, 0]
    assert "no pair 1" in capture_cli_error(capsys, gw.main, "show", "run", "--pair", 1)
    assert "goal 2" in capture_cli_error(capsys, gw.main, "show", "run", "--goal", 2)


@pytest.mark.parametrize("name", ["metrics.json", "episodes.json", "checkpoint.pt", "log.csv"])
def test_train_recreates_missing_file(name, capsys):
    run_cli(capsys, *SMOKE)
    shown, scores = run_cli(capsys, "show", "run"), gw.load("run/metrics.json")["scores"]
    Path("run", name).unlink()
    if name == "metrics.json":
        assert "metrics.json: missing. The run's own `train`" in capture_cli_error(capsys, gw.main, "show", "run")
    else:
        assert run_cli(capsys, "show", "run") == shown
    assert json.loads(run_cli(capsys, *SMOKE, "--json"))["scores"] == scores
    assert Path("run", name).stat().st_size and run_cli(capsys, "show", "run") == shown


@pytest.mark.parametrize("damage", [b"", b"{}", b"[1]", b'{"gridworld_format": 2, "sett', b'{"gridworld_format": 2}'])
def test_load_names_and_keeps_damaged_file(damage, capsys):
    run_cli(capsys, *SMOKE)
    whole = read_files("run")
    for name, command in (("metrics.json", SMOKE), ("checkpoint.pt", SMOKE), ("episodes.json", ["show", "run"])):
        Path("run", name).write_bytes(damage)
        assert (
            f"{name}: damaged" in capture_cli_error(capsys, gw.main, *command)
            and Path("run", name).read_bytes() == damage
        )
        Path("run", name).write_bytes(whole[name])


def test_load_rejects_later_format():
    metrics = gw.train(gw.Settings(**SMALL), "run")
    Path("run/metrics.json").write_text(json.dumps(metrics | {"gridworld_format": gw.FORMAT + 1}))
    with pytest.raises(gw.InputError, match="of a later release"):
        gw.load("run/metrics.json")


def test_main_starts_new_run_after_finished_one(capsys, monkeypatch):
    command = ["--preset", "smoke", "--seeds", 1, "--json"]
    first = json.loads(run_cli(capsys, *command))
    monkeypatch.setattr(gw, "MAX_EPISODE_STEPS", 20)
    second = json.loads(run_cli(capsys, *command))
    assert not first["stored"] and not second["stored"] and second["run"] != first["run"]
    assert max(len(episode["actions"]) for episode in gw.load(Path(second["run"], "episodes.json"))) == 20
    gw.main([*command, "--out", first["run"]])
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout) == first | {"stored": True} and "Nothing was trained" in stderr


def test_run_folder_reuses_only_matching_unfinished_run():
    directory = gw.run_folder("runs", settings := gw.Settings(**SMALL))
    gw.train(settings, directory)
    assert gw.run_folder("runs", settings) != directory
    (directory / "metrics.json").unlink()
    assert gw.run_folder("runs", settings) == directory != gw.run_folder("runs", gw.Settings(**SMALL, seed=1))


def test_settings_convert_paths_and_numpy_numbers():
    Path("maze.txt").write_text("G.S.G")
    overrides = {"learning_rate": np.logspace(-3, -2, 2)[0], "seeds": np.int64(1), "steps": 1e3, "memory": np.True_}
    gw.train(gw.Settings(maze=Path("maze.txt"), view=np.str_("none"), **overrides), "run")
    stored = torch.load("run/checkpoint.pt", weights_only=True)["settings"]
    assert stored.items() >= {"learning_rate": 0.001, "seeds": 1, "steps": 1000, "memory": True, "view": "none"}.items()


def test_log_has_a_row_per_update_with_losses_and_entropy():
    settings = gw.Settings(**SMALL)
    gw.train(settings, "run")
    rows = list(csv.DictReader(Path("run/log.csv").read_text().splitlines()))
    assert [(int(row["update"]), int(row["steps"])) for row in rows] == [(n, 256 * n) for n in range(1, 9)]
    pairs = gw.AgentPairs(settings, gw.MAZES["tmaze"])
    rollout, _ = gw.collect_rollout(pairs, gw.start_episodes(pairs, 8), 32, settings.epsilon, 0)
    entropies = [scipy.stats.entropy(messages.flatten().bincount()) for messages in rollout.message.unbind(1)]
    assert float(rows[0]["speaker_entropy"]) == pytest.approx(np.mean(entropies), rel=1e-4)
    for name, losses in gw.agent_losses(pairs, rollout, 0).items():
        assert float(rows[0][name]) == pytest.approx(losses.mean().item(), rel=1e-4)


def import_copy(source):
    Path("copy.py").write_bytes(source.encode())
    return runpy.run_path("copy.py")


def test_only_the_same_code_resumes_a_run():
    source = Path(gw.__file__).read_text(encoding="utf-8")
    settings = gw.Settings(**SMALL)
    directory = gw.run_folder("runs", settings)
    gw.train(settings, directory)
    (directory / "metrics.json").unlink()
    commented = import_copy(source.replace("\nFILTERS", "\n# A comment.\n\nFILTERS").replace("\n", "\r\n"))
    assert commented["run_folder"]("runs", settings) == directory
    edited = import_copy(source.replace("outcome.terminated.float()", "-outcome.terminated.float()"))
    assert edited["run_folder"]("runs", settings) != directory
    with pytest.raises(edited["InputError"], match=f"code {gw.CODE_HASH}, not {edited['CODE_HASH']}"):
        edited["train"](settings, directory)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_train_works_without_file_locks(error_number, monkeypatch):
    def fail(*args):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail)
    with warnings.catch_warnings(action="ignore"):
        assert not gw.train(gw.Settings(**SMALL), "run")["stored"]


# ---- Commands


@pytest.mark.parametrize("is_flushing", [False, True])
def test_main_restores_thread_count_and_denormal_mode(is_flushing, capsys):
    torch.set_num_threads(2)
    is_flushing = torch.set_flush_denormal(is_flushing) and is_flushing
    try:
        run_cli(capsys, *SMOKE)
        capture_cli_error(capsys, gw.main, "--seeds", 0)
        assert torch.get_num_threads() == 2
        assert (float("1e-310") * 0.5 == 0) == is_flushing
    finally:
        torch.set_flush_denormal(False)


def test_help_describes_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        gw.main(["train", "--help"])
    assert capsys.readouterr().out.count(" # ") >= len(gw.Settings.__annotations__)


@pytest.mark.parametrize("overrides", [{"seeds": 2.5}, {"seeds": "2"}, {"memory": "no"}, {"recipe": "Paper"}])
def test_settings_reject_lossy_conversion(overrides):
    with pytest.raises(gw.InputError, match=f"--{next(iter(overrides))}"):
        gw.Settings(**overrides)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("train --maze absent.txt", "absent.txt"),
        ("train --seeds 0", "--seeds"),
        ("train --vocab 1", "outside (2, 16)"),
        ("train --vocab 17", "outside (2, 16)"),
        ("train --gamma nan", "--gamma"),
        ("train --learning-rate -1", "--learning-rate"),
        ("train --view full", "--view"),
        ("show absent", "absent"),
        ("show", "run"),
        ("tables", "tables"),
    ],
)
def test_main_rejects_bad_argument_in_one_line(command, cause, capsys):
    assert cause in capture_cli_error(capsys, gw.main, *command.split())


def test_main_reports_out_of_memory_and_reraises_bugs(capsys, monkeypatch):
    for allocate in (torch.empty, np.empty):
        monkeypatch.setattr(gw, "AgentPairs", lambda *given, allocate=allocate: allocate(2**58))
        assert "out of memory" in capture_cli_error(capsys, gw.main, *SMOKE)
    monkeypatch.setattr(gw, "AgentPairs", lambda *given: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        gw.main(SMOKE)


def test_main_prints_failure_to_learn_last(capsys):
    lines = run_cli(capsys, *SMOKE, "--maze", MAZES / "tmaze13.txt").splitlines()
    assert "have NOT learned" in lines[-1] and "--steps" in lines[-1] and len(lines) < 40
    gw.main([*SMOKE, "--maze", MAZES / "tmaze13.txt", "--json"])
    assert "NOT learned" in capsys.readouterr().err.splitlines()[-1]


def test_main_prints_no_warning_on_success_or_without_channel(capsys):
    Path("maze.txt").write_text("G\nS")
    assert "NOT" not in run_cli(capsys, "--maze", "maze.txt", "--seeds", 1, "--steps", 10000)
    assert "NOT" not in run_cli(capsys, *SMOKE, "--channel", "none")


@pytest.mark.parametrize("channel", ["passive", "active"])
def test_main_prints_overrides_and_asks_if_active(channel, capsys):
    stdout = run_cli(capsys, *SMOKE, "--channel", channel, "--recipe", "paper", "--advantage", 0.5)
    assert stdout.startswith("Recipe paper") and '"advantage": 0.5' in stdout.splitlines()[0]
    assert ("asks" in stdout) == (channel == "active")


def test_train_records_device_and_seconds(capsys, monkeypatch):
    monkeypatch.setattr(gw, "perf_counter", iter(range(0, 1000, 7)).__next__)
    metrics = gw.train(gw.Settings(**SMALL), "run")  # eight intervals of seven seconds
    assert capsys.readouterr().err == "Training run on the cpu\n"
    assert (metrics["device"], metrics["seconds"]) == ("cpu", 56)


def test_main_prints_to_ascii_console(monkeypatch):
    Path("迷路.txt").write_text("G.S.G")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    gw.main(["--preset", "smoke", "--seeds", 1, "--maze", "迷路.txt"])
    assert b"always faces up" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize("recipe", ["improved", "paper"])
def test_format_2_run_opens_whole_and_scores_as_stored(recipe):
    directory = FIXTURES / f"gridworld-format2-{recipe}"
    stored = json.loads((directory / "metrics.json").read_text())
    metrics = gw.load(directory / "metrics.json")
    assert metrics["settings"].items() >= stored.pop("settings").items()
    assert metrics["source_format"] == stored.pop("gridworld_format")
    assert metrics.items() >= stored.items()
    pairs = gw.open_run(directory)
    assert list(gw.transcribe(pairs)) == gw.load(directory / "episodes.json")
    assert (
        gw.average_episode_metrics(gw.sum_episode_metrics(pairs.env, gw.evaluate(pairs))) == stored["scores"]["greedy"]
    )


def test_unfinished_format_2_run_opens_whole_and_is_not_resumed_by_other_code():
    directory = shutil.copytree(FIXTURES / "gridworld-format2-unfinished", Path("unfinished"))
    stored = torch.load(directory / "checkpoint.pt", weights_only=True)
    loaded = gw.load(directory / "checkpoint.pt")
    for key in ("weights", "episodes", "history"):
        torch.testing.assert_close(loaded[key], stored[key], atol=0, rtol=0)
    pairs = gw.open_run(directory)
    greedy = gw.sum_episode_metrics(pairs.env, gw.evaluate(pairs))
    assert torch.equal(greedy, stored["history"][-1]["greedy"])
    with pytest.raises(gw.InputError, match="code None"):
        gw.train(pairs.settings, directory)
