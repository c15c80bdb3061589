"""emnav.py on other file systems, terminals and Python builds, and inside another program."""

import errno
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import TINY, run_cli_json, write_dataset

import emnav

SOURCE = Path(emnav.__file__).read_text(encoding="utf-8")


@pytest.fixture
def train_argv(tmp_path):
    return [*map(str, [*TINY, "--data", write_dataset(tmp_path / "data"), "--out", tmp_path / "走る"])]


def test_lock_directory_rejects_second_writer_until_the_first_is_killed(train_argv, capsys):
    code = "import sys, filelock\nwith filelock.FileLock(sys.argv[1] + '/.lock'):\n    print(flush=True)\n    input()"
    command = [sys.executable, "-c", code, train_argv[-1]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert "locked by another process" in capture_cli_error(capsys, emnav.main, *train_argv)
        writer.kill()
    assert "SR" in run_cli_json(capsys, *train_argv)["val_unseen"]


@pytest.mark.filterwarnings("ignore:.*flock")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lock_directory_excludes_writers_on_a_file_system_without_locks(error_number, train_argv, capsys, monkeypatch):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    with emnav.lock_directory(Path(train_argv[-1])):
        assert "lock" in capture_cli_error(capsys, emnav.main, *train_argv)
    assert "SR" in run_cli_json(capsys, *train_argv)["val_unseen"]


def test_script_trains_without_sqlite3_on_a_console_that_cannot_encode_its_path(train_argv, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['_sqlite3'] = None\n")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(tmp_path)}
    process = subprocess.run([sys.executable, emnav.__file__, *train_argv], capture_output=True, env=environment)
    assert process.returncode == 0 and b"Tourist says" in process.stdout, process.stderr


@pytest.mark.parametrize("update_count", [0, 2])
def test_train_finishes_after_its_terminal_closes(update_count, train_argv, monkeypatch):
    controller, terminal = pytest.importorskip("pty").openpty()
    settings = emnav.configure(preset="smoke", length=2, width=16)
    data = emnav.load_data(train_argv[-3], settings)

    def close_terminal(_, done_count):
        if done_count == update_count:
            os.close(controller)

    stderr = open(terminal, "w", buffering=1)  # noqa: SIM115
    monkeypatch.setattr(sys, "stderr", stderr)
    close_terminal(None, 0)
    emnav.train(settings, data, train_argv[-1], callback=close_terminal)
    assert Path(train_argv[-1], "metrics.json").exists()
    with pytest.raises(OSError, match="Input/output error"), stderr:
        print("closed", file=stderr)


def test_main_restores_the_thread_count(train_argv, capsys, monkeypatch):
    thread_counts = []
    monkeypatch.setattr(emnav, "log_status", lambda *_: thread_counts.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        emnav.main([*train_argv, "--threads", 1])
        assert thread_counts == [1] and torch.get_num_threads() == 2
        with pytest.raises(SystemExit, match="2"):
            emnav.main([*train_argv, "--threads", 1, "--seed", 1])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_script_runs_nothing_in_a_cell_that_defines_file(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    namespaces = [{"__name__": "__main__", "__file__": "cell", "get_ipython": None} for _ in range(2)]
    for namespace in namespaces:
        exec(SOURCE, namespace)  # main would exit, on -f
    assert namespaces[0]["CODE_HASH"] != namespaces[1]["CODE_HASH"]  # with no source, no run is resumed


def test_script_runs_main_under_ipythons_run_magic(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["emnav.py", "train", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(emnav.__file__, {"get_ipython": None}, "__main__")
    assert "or half, fifth, soft" in " ".join(capsys.readouterr().out.split())
