"""What a job's process does: train one run, and make its evaluations."""

import math
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import emnav
from emnav_suite.analysis.controls import CONTROLS, SPLIT, evaluate_subset
from emnav_suite.analysis.traces import record_traces
from emnav_suite.io import open_atomically
from emnav_suite.runner.planner import Job
from emnav_suite.runs import loading
from emnav_suite.runs.papers import NAVIGATION
from emnav_suite.runs.spec import RunSpec, format_flags

CURVE_POINTS = 10
NULL_STEPS = 400_000  # enough for an episode to time out between two points of a curve
PARENT_POLL_SECONDS = 0.2


def exit_with_parent(parent_pid: int) -> None:
    """A command that gets SIGKILL cannot end its jobs, and they would keep their locks."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def record_success_rate(run_directory: Path, total: int, evaluator: emnav.Evaluator, update_count: int) -> None:
    """Each update seeds torch again, so evaluating between updates changes no weight."""
    if update_count in (1, total) or update_count % math.ceil(total / CURVE_POINTS) == 0:
        metadata = loading.read_suite_metadata(run_directory)
        metadata["learning"][str(update_count)] = evaluate_subset(SPLIT, evaluator)["SR"]
        loading.write_suite_metadata(run_directory, metadata)


def train_run(job: Job, device: str) -> None:
    spec = job.spec
    module = spec.module
    directory = job.run_directory
    overrides = spec.get_minimal_overrides()
    with emnav.lock_directory(directory):
        metadata = loading.read_suite_metadata(directory)
        metadata.update(code=spec.code, data=job.data_digest, controls={})
        if spec.script:
            metadata.update(script=spec.script.name, overrides=overrides)
        loading.write_suite_metadata(directory, metadata)
    if spec.paper is not NAVIGATION:
        paths = {"out": directory} | ({"data": job.data_directory} if job.data_directory else {})
        module.main(format_flags(overrides | paths))
        return
    settings = spec.configure()
    data = module.load_data(job.data_directory, settings)
    train = partial(module.train, settings, data, directory, module.choose_device(device))
    if overrides.keys() <= {"recipe", "preset", "seed"} and SPLIT in data.episodes:  # a default run
        total = sum(len(stage.configs) for stage in module.get_model(settings.recipe).get_stages(settings))
        train = partial(train, callback=partial(record_success_rate, directory, total))
    train()


def evaluate_untrained_pairs(spec: RunSpec) -> dict:
    """Run the same pairs at a learning rate of 0, so that the null has learning curves too."""
    with TemporaryDirectory() as directory:
        steps = min(NULL_STEPS, spec.settings["steps"])
        spec.module.main(format_flags(spec.overrides | {"learning_rate": 0, "steps": steps, "out": directory}))
        return loading.read_run(Path(directory)).scores["scores"]


def evaluate_run(job: Job, names: list[str]) -> None:
    directory = job.run_directory
    evaluator: Any = job.spec.paper is NAVIGATION and job.spec.module.open_run(directory, job.data_directory)
    for name in names:
        code = loading.get_evaluation_hash(name)
        if name == loading.TRACES:
            arrays: dict = record_traces(evaluator)
            with open_atomically(directory / "traces.npz") as file:
                np.savez(file, code=code, **arrays)
            continue
        if name == loading.PROTOCOLS:
            scores: dict = loading.analyze_episodes(job.spec.module, loading.read_run(directory)) | {"episodes": []}
        elif name == loading.UNTRAINED_PAIRS:
            scores = evaluate_untrained_pairs(job.spec)
        else:
            scores = CONTROLS[name](evaluator)
        metadata = loading.read_suite_metadata(directory)
        metadata["controls"][name] = {"code": code, "scores": scores}
        loading.write_suite_metadata(directory, metadata)


def run_job(job: Job, device: str) -> None:
    names = job.missing_evaluations
    if not job.is_trained:
        train_run(job, device)
        names = sorted(job.evaluations)
    if names:
        with emnav.lock_directory(job.run_directory):
            evaluate_run(job, names)
