"""Train a script at every point of a grid of its settings, and print a table with 95% intervals.

Any other flag of the script's `train`, such as --preset, --maze or --length, applies to every run.
With no --grid this is the gridworld paper's sweep of learning rates and sizes, with its recipe and 30M steps.
"""

import argparse
import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import emnav
from emnav_suite.analysis.statistics import compute_confidence_interval
from emnav_suite.arguments import add_job_arguments, parse_count
from emnav_suite.experiments import gridworld, navigation
from emnav_suite.experiments.table import PAPER, Column
from emnav_suite.io import log, write_text
from emnav_suite.report.markup import Block, format_latex
from emnav_suite.report.results import Row
from emnav_suite.report.text import UNTRAINED, escape_markdown, is_untrained, join_unique
from emnav_suite.runner.executor import print_job_lines, run_jobs
from emnav_suite.runner.planner import JobPlanner
from emnav_suite.runs.loading import Run, read_run
from emnav_suite.runs.scripts import load_script
from emnav_suite.runs.spec import RunSpec, parse_spec

NAVIGATION_SEED_COUNT = 3
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_job_arguments(parser)
    add("--script", type=Path, metavar="FILE", help="either script, edited or not (default: our gridworld.py)")
    add("--grid", action="extend", nargs="+", default=[], metavar="NAME=A,B", help="a setting and its values")
    add("--seeds", type=parse_count, metavar="N", help="at each point (default: 3 navigation runs, or 10 pairs)")
    add("--learning-rates", nargs="+", metavar="RATE", help="with no --grid (default: 1e-5 1e-6 1e-7)")
    add("--sizes", nargs="+", metavar="N", help="of the representation, with no --grid (default: 4 8 16 32)")
    add("--latex", type=Path, metavar="FILE.tex", help="also write the table as LaTeX")
    add("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs (default: runs)")
    parser.set_defaults(extra_args=[])


def parse_axis(base: RunSpec, text: str) -> list[tuple]:
    """Return the (name, value) pairs of NAME=A,B."""
    flag, _, values = text.partition("=")
    names = {name.strip("_"): name for name in base.settings}
    name = names.get(flag.replace("-", "_").strip("_"), "")
    emnav.check_input(name and values, f"--grid {text}: expected NAME=A,B, where NAME is one of {', '.join(names)}")
    emnav.check_input(name not in base.overrides, f"{flag} is set twice: by the sweep's grid, and by another option")
    kind = type(base.settings[name])
    with emnav.wrap_parse_errors(f"--grid {text}", f"expected {kind.__name__} values"):
        return [(name, BOOLEANS[value.lower()] if kind is bool else kind(value)) for value in values.split(",")]


def build_specs(args: argparse.Namespace) -> dict[str, RunSpec]:
    """Return each point's spec, by its row's label."""
    script = args.script and load_script(args.script)
    base = parse_spec(script.method if script else "gridworld", script, args.extra_args)
    overrides = dict(base.overrides)
    grid = args.grid
    if grid:
        emnav.check_input(not (args.learning_rates or args.sizes), "with --grid, give rates and sizes in --grid too")
    else:
        emnav.check_input(not base.paper.uses_houses, "a sweep of emnav.py needs --grid NAME=A,B")
        rates = args.learning_rates or ["1e-5,1e-6,1e-7"]
        grid = [f"learning-rate={','.join(rates)}", f"features={','.join(args.sizes or ['4,8,16,32'])}"]
        overrides = {"recipe": PAPER} | overrides
        overrides.setdefault("preset", "full" if overrides["recipe"] == PAPER else "quick")
    if not base.paper.uses_houses:
        emnav.check_input(not args.data, "--data is for emnav.py; the gridworld takes --maze")
        if args.seeds:
            overrides["seeds"] = args.seeds
    specs = {}
    for point in itertools.product(*(parse_axis(base, text) for text in grid)):
        values = dict(point)
        emnav.check_input(len(values) == len(point), "--grid names a setting twice")
        label = ", ".join(f"{name.strip('_')}={value}" for name, value in point)
        if not args.grid:
            label = "rate {learning_rate:g}, size {features}".format_map(values)
        values = overrides | values
        if "maze" in values and values["maze"] not in base.module.MAZES:
            values["maze"] = str(Path(values["maze"]).resolve())  # a listed job may start in another directory
        specs[label] = replace(base, overrides=values)
    return specs


def format_cell(values: list[float], column: Column) -> str:
    if column.show and values:
        return column.show(values)
    if values[1:]:
        return compute_confidence_interval(values).format(column.digits)
    return "".join(f"{value:.{column.digits}f}" for value in values)


def describe_best_pair(runs: dict[str, Run]) -> str:
    """The paper's way of reporting: the best pair of the whole grid, and the mean at that pair's settings."""
    rewards = {label: run.metrics["scores"]["epsilon_greedy"]["reward"] for label, run in runs.items()}
    label = max(rewards, key=lambda label: max(rewards[label]))
    best = rewards[label]
    return f"Best pair: {max(best):.2f} at {label}, where the mean is {fmean(best):.2f} (eps-greedy)."


def build_table(rows: dict[str, Row]) -> tuple[str, Block]:
    """Return the caption and the cells."""
    specs = [row.spec for row in rows.values()]
    runs = [run for row in rows.values() for run in row.runs]
    shared = dict(item for item in specs[0].overrides.items() if all(item in spec.overrides.items() for spec in specs))
    uses_houses = specs[0].paper.uses_houses
    columns = {
        measure: column
        for measure, column in (navigation.SWEEP_COLUMNS if uses_houses else gridworld.COLUMNS).items()
        if column.shown and any(row.get_values(column) for row in rows.values())
    }
    cells = [[label, *(format_cell(row.get_values(c), c) for c in columns.values())] for label, row in rows.items()]
    seed_counts = join_unique(row.runs[0].settings.get("seeds", len(row.runs)) for row in rows.values())
    data = join_unique(run.data_label for run in runs)
    caption = f"{replace(specs[0], overrides=shared)}; {data}. Means of {seed_counts} seeds, with 95% intervals."
    if not uses_houses:
        caption += " " + describe_best_pair({label: row.runs[0] for label, row in rows.items()})
    if is_untrained(runs):
        caption += " " + UNTRAINED
    return caption, Block(["", *columns], cells)


def run(args: argparse.Namespace) -> int:
    planner = JobPlanner(args.out, data_directory=args.data)
    specs = build_specs(args)
    jobs = {}
    for label, spec in specs.items():
        seed_count = (args.seeds or NAVIGATION_SEED_COUNT) if spec.paper.uses_houses else 1
        seeds = range(spec.settings["seed"], spec.settings["seed"] + seed_count)
        jobs[label] = [planner.add_job(replace(spec, overrides=spec.overrides | {"seed": seed})) for seed in seeds]
    missing_jobs = [job for job in planner.jobs.values() if not job.is_done]
    if args.list:
        print_job_lines(missing_jobs, args.device, args.json)
        return 0

    failures = run_jobs(missing_jobs, args.jobs, str(emnav.choose_device(args.device)))
    rows = {
        label: Row(spec, runs)
        for label, spec in specs.items()
        if (runs := [read_run(job.run_directory) for job in jobs[label] if job.is_trained])
    }
    if args.json:
        records = {}
        for label, row in rows.items():
            for run in row.runs:
                key = f"{label}, seed {run.settings['seed']}" if row.spec.paper.uses_houses else label
                records[key] = run.metrics | {"run": str(run.directory)}
        print(json.dumps(records))
    if rows:
        caption, block = build_table(rows)
        if args.latex:
            write_text(args.latex, format_latex("The sweep", caption, [block]))
        if not args.json:
            log(f"## The sweep\n\n{escape_markdown(caption)}\n\n{block.format_markdown()}", sys.stdout)
    return 1 if failures else 0
