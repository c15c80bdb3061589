"""Run jobs in parallel, each in its own process, so that a crash stops no other. No shell is used."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from emnav_suite.io import log
from emnav_suite.runner.planner import Job
from emnav_suite.runner.resources import JOB_BYTES, get_max_workers
from emnav_suite.runs.papers import NAVIGATION

# A scheduler's SIGTERM counts as Ctrl-C. A closing terminal's SIGHUP is ignored, by the jobs too.
SIGNAL_HANDLERS: dict = dict.fromkeys(["SIGINT", "SIGTERM"], signal.default_int_handler) | {"SIGHUP": signal.SIG_IGN}


def get_job_environment() -> dict[str, str]:
    """A job imports the files that this process did. A cluster's modules provide packages through PYTHONPATH."""
    root = str(Path(__file__).parents[2])
    paths = {root, *map(os.path.abspath, os.environ.get("PYTHONPATH", root).split(os.pathsep))}
    ordered = dict.fromkeys(path for path in map(os.path.abspath, [*sys.path, root]) if path in paths)
    return {"PYTHONPATH": os.pathsep.join(ordered), "OMP_NUM_THREADS": "1"}


def print_job_lines(jobs: Sequence[Job], device: str, as_json: bool) -> None:
    prefix = ["env", *map("=".join, get_job_environment().items())]
    lines = [shlex.join(prefix + job.build_argv(device)) for job in jobs]
    for line in [json.dumps(lines)] if as_json else lines:
        print(line)


@contextmanager
def handle_signals() -> Iterator[None]:
    """Only the main thread may set handlers."""
    with ExitStack() as stack:
        for name, handler in SIGNAL_HANDLERS.items():
            if hasattr(signal, name) and threading.current_thread() is threading.main_thread():
                number = getattr(signal, name)
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def run_jobs(
    jobs: Sequence[Job], max_workers: int | None, device: str = "cpu", on_exit: Callable = lambda job: None
) -> list[str]:
    """Return a line for each job that failed. `on_exit` is called with each job that ends."""
    max_workers = max_workers or get_max_workers()
    gpu_workers = torch.cuda.mem_get_info(device)[0] // JOB_BYTES if device.startswith("cuda") else 0
    free_workers = threading.Semaphore(max_workers)  # shared by the CPU's queue and the GPU's
    start_lock = threading.Lock()
    is_stopping = False
    processes = []

    def run_job(job: Job, tag: str) -> str:
        """Return the cause of a failure, or an empty string."""
        with free_workers:
            with start_lock:
                if is_stopping:
                    return ""
                log(f"{tag} {job.spec}")
                start_time = time.monotonic()
                process = subprocess.Popen(
                    [*job.build_argv(device), "--parent", str(os.getpid())],
                    env=os.environ | get_job_environment() | {"PYTHONIOENCODING": "utf-8"},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,  # a pipe turns progress bars off
                )
                processes.append(process)
            last_line = ""
            with process:
                for line in process.stderr or ():
                    last_line = line.decode(errors="replace").rstrip()
                    log(f"{tag} {last_line}")
            status = process.returncode
            if status == 0:
                log(f"{tag} done in {time.monotonic() - start_time:.0f} s")
                return ""
            if status < 0:
                return f"ended by signal {-status}; if memory ran out, try fewer --jobs"
            return last_line or f"exit status {status}"

    failures = []
    with (
        handle_signals(),
        ThreadPoolExecutor(max_workers) as cpu_queue,
        ThreadPoolExecutor(max(1, gpu_workers)) as gpu_queue,
    ):
        try:
            futures = {}
            for index, job in enumerate(jobs, 1):
                queue = gpu_queue if device.startswith("cuda") and job.spec.paper is NAVIGATION else cpu_queue
                futures[queue.submit(run_job, job, f"[{index}/{len(jobs)}]")] = job
            for future in as_completed(futures):
                job = futures[future]
                if cause := future.result():
                    failures.append(f"{job.spec}: {cause}")
                    log(f"FAILED: {failures[-1]}")
                on_exit(job)
        finally:
            with start_lock:
                is_stopping = True
                for process in processes:
                    process.terminate()  # checkpoints are atomic, so the run resumes from its last one
    return failures
