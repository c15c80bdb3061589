"""Running jobs in parallel processes: limits, failures, signals, and other people's machines."""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest
import torch
from suite_helpers import ROOT, SMOKE, capture_json, capture_output

from emnav_suite.__main__ import main
from emnav_suite.runner import resources
from emnav_suite.runner.executor import run_jobs
from emnav_suite.runner.planner import Job
from emnav_suite.runs.spec import RunSpec

GIGABYTE = 1 << 30
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a shell, signals or a terminal")


@dataclass(eq=False)
class StubJob(Job):
    """Runs `source` in place of training, with the run directory as argv[1]."""

    source: str = ""

    def build_argv(self, device):
        return [sys.executable, "-S", "-c", f"import os, sys, time\n{self.source}", str(self.run_directory)]


def make_job(path, source, method="gridworld"):
    return StubJob(RunSpec(method, {"seed": 7}), path, source=source)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def measure_concurrency(tmp_path, methods, max_workers, device="cpu"):
    """Return the most jobs that ran at once: for each method, and then for all."""
    source = "start = time.time(); time.sleep(1); open(sys.argv[1], 'w').write(f'{start} {time.time()}')"
    jobs = [make_job(tmp_path / str(index), source, method) for index, method in enumerate(methods)]
    assert run_jobs(jobs, max_workers, device) == []
    spans = [(job.spec.method, *map(float, job.run_directory.read_text().split())) for job in jobs]
    return [
        max(sum(method in group and start <= moment < end for method, start, end in spans) for _, moment, _ in spans)
        for group in [*([method] for method in dict.fromkeys(methods)), methods]
    ]


def test_run_jobs_respects_max_workers(tmp_path):
    assert measure_concurrency(tmp_path, ["emnav"] * 3, max_workers=2) == [2, 2]


def test_run_jobs_limits_gpu_jobs_by_free_memory_and_lets_others_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * GIGABYTE, 80 * GIGABYTE))
    assert measure_concurrency(tmp_path, ["emnav", "emnav", "gridworld"], max_workers=3, device="cuda") == [1, 1, 2]


@pytest.mark.parametrize(
    ("host_gigabytes", "variables", "cgroup", "limits", "expected"),
    [
        (1, {}, "", {}, 1),
        (7, {}, "", {}, 3),
        (256, {}, "0::/", {"memory.max": "max"}, 64),
        (256, {"SLURM_MEM_PER_NODE": "4096"}, "", {}, 2),
        (256, {"SLURM_MEM_PER_NODE": "0"}, "", {}, 64),
        (256, {"SLURM_MEM_PER_CPU": "512"}, "", {}, 16),
        (256, {}, "0::/", {"memory.max": 6 * GIGABYTE}, 3),
        (256, {}, "0::/job/step", {"job/memory.max": 4 * GIGABYTE, "job/step/memory.max": "max"}, 2),
        (256, {}, "5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 * GIGABYTE}, 4),
    ],
)
def test_max_workers_follows_cores_and_memory_limits(
    host_gigabytes, variables, cgroup, limits, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host_gigabytes * GIGABYTE))
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    for name, content in (limits | {"cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert resources.get_max_workers() == expected


def test_run_jobs_names_a_failure_and_continues(tmp_path):
    jobs = [make_job(tmp_path / "a", "sys.exit('disk full')"), make_job(tmp_path / "b", "os.mkdir(sys.argv[1])")]
    ended = []
    assert run_jobs(jobs, 1, on_exit=ended.append) == ["python gridworld.py train --seed 7: disk full"]
    assert set(ended) == set(jobs)
    assert (tmp_path / "b").exists()


def test_run_jobs_works_outside_the_main_thread(tmp_path):
    results = []
    job = make_job(tmp_path / "a", "os.mkdir(sys.argv[1])")
    thread = threading.Thread(target=lambda: results.append(run_jobs([job], 1)))
    thread.start()
    thread.join()
    assert results == [[]]
    assert (tmp_path / "a").exists()


@posix_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_jobs_ends_its_processes_when_interrupted(signal_number, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    source = "print(os.getpid(), file=open(sys.argv[1], 'w'), flush=True); time.sleep(60)"

    def interrupt():
        wait_until(lambda: first.exists() and first.read_text())
        os.kill(os.getpid(), signal_number)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_jobs([make_job(first, source), make_job(second, source)], 1)
    assert not psutil.pid_exists(int(first.read_text()))
    assert not second.exists()


@posix_only
def test_all_writes_its_report_after_the_terminal_closes(tmp_path):
    """The job also finds its packages when they come through PYTHONPATH, as a cluster's modules provide them."""
    import pty

    controller, terminal = pty.openpty()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])}
    argv = [sys._base_executable, "-m", "emnav_suite", "--only", "silent", *SMOKE, "--out", tmp_path]
    with subprocess.Popen(argv, stdout=terminal, stderr=terminal, env=environment, cwd=tmp_path) as process:
        os.close(terminal)
        output = b""
        while b"[1/1]" not in output:
            output += os.read(controller, 4096)
        os.close(controller)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0
    assert "0 of 10" in (tmp_path / "report.md").read_text(encoding="utf-8")


@posix_only
def test_job_ends_when_its_command_is_killed_and_a_rerun_resumes(tmp_path, capsys):
    command = ["sweep", "--grid", "steps=300000", "--seeds", "1", "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "emnav_suite", *command], cwd=ROOT) as process:
        wait_until(lambda: any(tmp_path.rglob("checkpoint.pt")))
        [job] = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)
    assert not any(tmp_path.rglob("metrics.json"))
    assert main(command) == 0
    assert "Resuming" in capsys.readouterr().err


@posix_only
def test_listed_line_runs_in_a_shell_from_any_directory(tmp_path, capsys, monkeypatch):
    """Even from a directory whose own gridworld.py would be imported first."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my maze.txt").write_text("G.S.G")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "gridworld.py").write_text("raise SystemExit(9)")
    command = ["sweep", *SMOKE, "--seeds", 2, "--maze", "my maze.txt", "--out", "it's $here", "--list"]
    lines = capture_json(capsys, *command, "--json")
    assert len(lines) == 12
    assert shlex.split(lines[0])[0] == "env"
    subprocess.run(lines[0], shell=True, check=True, cwd=tmp_path / "elsewhere", capture_output=True)
    assert capture_output(capsys, *command).splitlines() == lines[1:]
