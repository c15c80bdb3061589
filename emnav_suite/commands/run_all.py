"""Run whichever experiments of both papers are missing, print each table as it completes, and write the report.

The same command resumes. A failed run is named and the others go on; the exit status is then 1.
"""

import argparse
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import emnav
from emnav_suite.arguments import add_job_arguments, parse_count
from emnav_suite.claims.papers import CELLS
from emnav_suite.claims.verdict import SAMPLE_COUNT
from emnav_suite.data.download import download_data
from emnav_suite.experiments import DEFAULT_EXPERIMENTS, EXTRA_EXPERIMENTS, gridworld, navigation
from emnav_suite.experiments.table import PAPER, RECIPES, Experiment
from emnav_suite.io import log
from emnav_suite.report.document import select_experiments, write_report
from emnav_suite.report.results import Results
from emnav_suite.report.tables import SOURCE_LABELS, Table
from emnav_suite.runner.executor import print_job_lines, run_jobs
from emnav_suite.runner.planner import Job, JobPlanner
from emnav_suite.runs.scripts import load_script
from emnav_suite.runs.spec import Script

DEFAULTS = navigation.EXPERIMENTS | {"figures": navigation.FIGURES} | DEFAULT_EXPERIMENTS
SELECTABLE = DEFAULTS | EXTRA_EXPERIMENTS
# A gridworld row needs no table's name before it.
ROW_ALIASES = {
    row: f"{name}:{row}"
    for name, experiment in (gridworld.EXPERIMENTS | gridworld.EXTRA_EXPERIMENTS).items()
    for row in experiment.rows
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_job_arguments(parser)
    add("--preset", choices=("smoke", "quick", "full"), default="quick", help="untrained, short, or the papers' sizes")
    add("--recipe", choices=RECIPES, default="", help="default: both, but ours alone in a gridworld short of full")
    add("--script", type=Path, action="append", default=[], metavar="FILE", help="an edited script: one more column")
    add("--generated", dest="data", action="store_const", const=None, help="undo an earlier --data")
    add("--download", action="store_true", help="first fetch what DIR, or else data/, lacks")
    add("--accept-terms", action="store_true", help="accept Matterport's terms without being asked")
    add("--seeds", type=parse_count, default=1, metavar="N", help="of each navigation run; the gridworld has ten pairs")
    add("--extras", action="store_true", help=f"add {', '.join(EXTRA_EXPERIMENTS)}")
    names = ", ".join(SELECTABLE)
    add("--only", action="append", default=[], metavar="NAME[:ROW]", help=f"{names} or claims; may be repeated")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="for the runs and the report")


def parse_selection(selectors: list[str]) -> dict[str, Experiment]:
    """Return the tables that --only names, each with just its selected rows."""
    rows: dict[str, dict] = {}
    for selector in selectors:
        name, _, row = ROW_ALIASES.get(selector, selector).partition(":")
        emnav.check_input(name in SELECTABLE, f"--only {selector}: expected one of {', '.join(SELECTABLE)}, claims")
        all_rows = SELECTABLE[name].rows
        emnav.check_input(not row or row in all_rows, f"--only {selector}: the rows of {name} are {[*all_rows]}")
        rows.setdefault(name, {}).update({row: all_rows[row]} if row else all_rows)
    return {name: SELECTABLE[name]._replace(rows=rows[name]) for name in rows}


def load_scripts(paths: list[Path], experiments: dict[str, Experiment]) -> list[Script]:
    """Refuse a script that would get no column of its own."""
    column_names = {*SOURCE_LABELS, *SOURCE_LABELS.values()}
    methods = {experiment.method for experiment in experiments.values()}
    scripts = {path: load_script(path) for path in paths}
    for path, (name, method, *_) in scripts.items():
        emnav.check_input(name not in column_names, f"{path}: a column is already named {name}; rename the file")
        emnav.check_input(method in methods, f"{path}: --only selects no table of {method}.py")
        column_names.add(name)
    return list(scripts.values())


def add_claims(planner: JobPlanner) -> None:
    """Plan just what the verdicts rest on: the paper's recipe, and each measure with its null, for every seed."""
    claim_planner = replace(planner, recipe=PAPER, seed_count=SAMPLE_COUNT, scripts=())  # shares the jobs
    for name, row, measure in CELLS:
        experiment = parse_selection([f"{name}:{row}"])[name]
        column = experiment.all_columns[measure]._replace(shown=True)
        claim_planner.add_experiment(experiment._replace(columns={measure: column}))


def run(args: argparse.Namespace) -> int:
    selectors = [selector for selector in args.only or DEFAULTS if selector != "claims"]
    experiments = parse_selection([*selectors, *EXTRA_EXPERIMENTS] if args.extras else selectors)
    scripts = load_scripts(args.script, experiments)
    if args.download:
        args.data = args.data or Path("data")
        download_data(args.data, args.accept_terms)
    planner = JobPlanner(args.out, args.preset, args.recipe, args.seeds, args.data, scripts)
    jobs_by_table = {name: planner.add_experiment(experiment) for name, experiment in experiments.items()}
    if "claims" in args.only:
        add_claims(planner)
    missing_jobs = [job for job in planner.jobs.values() if not job.is_done]
    notes = list(dict.fromkeys(planner.notes))
    for note in notes:
        log(note)
    if args.list:
        print_job_lines(missing_jobs, args.device, args.json)
        return 0

    device = str(emnav.choose_device(args.device))
    args.out.mkdir(parents=True, exist_ok=True)
    load_results = partial(Results, args.out, args.preset, args.recipe, planner.data, scripts)
    # The jobs that each table still waits for.
    pending = {
        name: jobs.intersection(missing_jobs)
        for name, jobs in jobs_by_table.items()
        if jobs and experiments[name].columns and not args.json
    }

    def print_complete_tables(ended_job: Job | None = None) -> None:
        for name in list(pending):
            pending[name] -= {ended_job}
            if not pending[name]:
                del pending[name]
                scores = load_results().get_scores({name: experiments[name]})
                log(Table(name, experiments[name], scores).format_markdown() + "\n", sys.stdout)

    print_complete_tables()
    houses = f"Houses: {args.data or 'generated, not Matterport3D'}. " if planner.data else ""
    progress = f"{len(missing_jobs)} of {len(planner.jobs)} runs to do."
    log(f"{houses}Recipe: {args.recipe or 'both'}. Preset: {args.preset}. {progress}")
    failures = run_jobs(missing_jobs, args.jobs, device, print_complete_tables)

    results = load_results()
    if any(job.is_trained for job in planner.jobs.values()):
        write_report(results, notes + [f"Failed: {failure}" for failure in failures])
    for failure in failures:
        log(f"FAILED: {failure}")
    if args.json:
        scores = results.get_scores(select_experiments(results) if "claims" in args.only else experiments)
        print(json.dumps({"results": scores.to_records(), "failed": failures}))
    return 1 if failures else 0
