"""Fixtures that the suite's tests share."""

import shutil

import pytest


@pytest.fixture(scope="session")
def stored_results(tmp_path_factory):
    """Our recipe's default R2R and CVDN runs with their traces, and Table 3's controls of the first. Read-only."""
    from emnav_suite.commands.run_all import parse_selection
    from emnav_suite.runner.planner import JobPlanner
    from emnav_suite.runner.worker import run_job

    planner = JobPlanner(tmp_path_factory.mktemp("results"), "smoke", "improved")
    for experiment in parse_selection(["figures", "table3:L=12"]).values():
        planner.add_experiment(experiment)
    for job in planner.jobs.values():
        run_job(job, "cpu")
    return planner.output_directory


@pytest.fixture(scope="session")
def stored_r2r_run(stored_results):
    [run_directory] = stored_results.glob("emnav/r2r-*")
    return run_directory


@pytest.fixture
def results_copy(stored_results, tmp_path):
    return shutil.copytree(stored_results, tmp_path / "results")


@pytest.fixture
def skip_figure_files(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)
