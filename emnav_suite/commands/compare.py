"""Set your runs beside our published ones, or beside others of yours, with a 95% interval for each difference.

A RUN is a run's directory. Give one for each seed of one setting; a gridworld run already holds ten pairs.
"""

import argparse
import itertools
import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from emnav import check_input
from emnav_suite.analysis.controls import CONTROLS, SPLIT
from emnav_suite.analysis.statistics import compute_confidence_interval, format_mean_and_error
from emnav_suite.experiments import EXPERIMENTS, gridworld
from emnav_suite.experiments.table import Column
from emnav_suite.io import log, write_text
from emnav_suite.report.markup import Block, format_latex
from emnav_suite.report.published import DOCS
from emnav_suite.report.scores import read_scores
from emnav_suite.report.tables import format_difference
from emnav_suite.report.text import UNTRAINED, escape_markdown, is_subset, is_untrained
from emnav_suite.runs.data import compute_maze_digest
from emnav_suite.runs.loading import Run, read_run
from emnav_suite.runs.papers import INPUT_ERRORS, NAVIGATION
from emnav_suite.runs.scripts import load_script, load_script_for_run
from emnav_suite.runs.spec import RunSpec, get_specs

MOVEMENT = "movement SR"
TASK_SETTINGS = {"views", "dialog", "length", "vocab", "variable_length", "view", "memory", "channel"}


def get_measure_name(column: Column) -> str:
    """The one-turn control is the script's own localisation score."""
    return " ".join(column.keys).removeprefix("scores ").replace("one-turn", SPLIT)


COLUMNS = [
    column
    for experiment in EXPERIMENTS.values()
    for column in experiment.columns.values()
    if not column.best and column.show is not gridworld.format_symbols  # symbols have no mean
]


class Side(NamedTuple):
    label: str
    data_label: str
    data_digest: str | None  # None if it is not known
    task: str  # the paper, and for navigation the dataset
    published_values: dict[str, list[float]] = {}  # by measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN")
    add("--against", type=Path, nargs="+", default=[], metavar="RUN", help="default: our nearest published row")
    add("--script", type=Path, action="append", default=[], metavar="FILE", help="an edited script that trained a side")
    add("--data", type=Path, metavar="DIR", help="if the data has moved")
    add("--latex", type=Path, metavar="FILE.tex", help="also write the table as LaTeX")
    add("--json", action="store_true", help="print the result as one JSON line")


def get_identity(run: Run) -> dict:
    """A maze counts by its content, and not by its path."""
    return run.settings | {"maze": None, "data": run.data_digest, "code": (run.code, run.metrics.get("model"))}


def read_seeds(directories: list[Path]) -> list[Run]:
    """Refuse runs that are not different seeds of one setting, one code and one set of data."""
    runs: dict[int, Run] = {}
    for run in map(read_run, directories):
        twin = runs.setdefault(run.settings["seed"], run)
        first = next(iter(runs.values()))
        expected = get_identity(first) | {"seed": run.settings["seed"]}
        names = [name for name, value in get_identity(run).items() if value != expected.get(name)]
        hint = "give the seeds of one setting, and those of another after --against"
        check_input(not names, f"{run.directory}: differs from {first.directory} in {', '.join(names[:3])}; {hint}")
        check_input(twin is run, f"{run.directory}: has the same seed as {twin.directory}, and would count twice")
    return list(runs.values())


def format_label(spec: RunSpec) -> str:
    command = str(replace(spec, overrides=spec.overrides | {"seed": 0}))
    return command.removeprefix("python ").replace(".py train", ".py")


def find_script(run: Run, paths: list[Path]) -> Path | None:
    return next((path for path in paths if load_script(path).code_hash == run.metrics.get("code")), None)


def build_side(runs: list[Run], script_paths: list[Path]) -> Side:
    run = runs[0]
    label = format_label(run.spec)
    if path := find_script(run, script_paths):
        label = format_label(replace(run.spec, script=load_script(path)))
    elif run.provenance:
        label += f" ({run.provenance})"
    if is_untrained(runs):
        label += " (untrained)"
    return Side(label, run.data_label, run.data_digest, run.settings.get("dataset", "gridworld"))


def measure_runs(runs: list[Run], args: argparse.Namespace) -> dict[str, list[float]]:
    """A run that has not stored the movement control is replayed, which needs its code and its data."""
    try:
        for run in runs:
            if run.spec.paper is NAVIGATION and SPLIT in run.metrics and "movement" not in run.metrics:
                evaluator = load_script_for_run(run, find_script(run, args.script)).open_run(run.directory, args.data)
                is_same_data = evaluator.data.digest == run.metrics.get("digest")
                check_input(is_same_data, f"{run.directory}: its data has changed")
                run.metrics["movement"] = CONTROLS["movement"](evaluator)
    except INPUT_ERRORS as error:
        log(f"Movement is left out. {error}")
    return {
        get_measure_name(column): [value for run in runs for value in run.get_values(column).values()]
        for column in COLUMNS
        if all(run.get_values(column) for run in runs)
    }


def find_published_side(run: Run) -> Side:
    """Return the published row that is nearest: first in its task, then in its recipe, and then in its flags."""
    message = "%s: its data is a subset, %s, so no published row is comparable; use --against"
    check_input(not is_subset(run.data_label), message, run.directory, run.data_label)

    def get_distance(spec: RunSpec) -> tuple:
        names = {name for name, value in spec.settings.items() if value != run.settings.get(name)}
        flag_count = sum(spec.overrides.get(name) != run.spec.overrides.get(name) for name in spec.settings)
        return spec.paper.task_setting in names, len(names & TASK_SETTINGS), "recipe" in names, flag_count

    published = read_scores(DOCS / "results.csv")
    specs = {
        (name, *key): spec
        for name, experiment in EXPERIMENTS.items()
        for key, spec in get_specs(experiment, "quick").items()
        if spec.method == run.spec.method and published.get_row(name, *key)
    }
    nearest = min(specs.values(), key=get_distance)
    scores = [
        score for key, spec in specs.items() if spec.settings == nearest.settings for score in published.get_row(*key)
    ]
    by_seed: dict[str, dict[int, float]] = {}
    for score in scores:
        if not (column := EXPERIMENTS[score.table].all_columns[score.measure]).best:
            by_seed.setdefault(get_measure_name(column), {})[score.seed] = score.value
    return Side(
        f"published {format_label(nearest)}",
        scores[0].data,
        None if nearest.paper.uses_houses else compute_maze_digest(nearest),
        nearest.settings.get("dataset", "gridworld"),
        {name: list(values.values()) for name, values in by_seed.items()},
    )


def check_comparable(yours: Side, other: Side) -> bool:
    """Return whether the sides have the same data. Refuse different data that would pass for the same."""
    check_input(yours.task == other.task, f"one side is of {yours.task} and the other of {other.task}: different tasks")
    has_same_name = Path(yours.data_label).name == Path(other.data_label).name
    if None in (yours.data_digest, other.data_digest):
        return has_same_name
    is_same = yours.data_digest == other.data_digest
    check_input(is_same or not has_same_name, f"the sides' data differs in content under one name: {yours.data_label}")
    return is_same


def format_side(values: list[float], digits: int) -> str:
    return f"{format_mean_and_error(values, digits)} ({len(values)})"


def run(args: argparse.Namespace) -> None:
    runs = read_seeds(args.runs)
    other_runs = read_seeds(args.against)
    for first, second in itertools.product(runs, other_runs):
        # Without a stored hash, only equal scores show that two runs are one.
        is_same = get_identity(first) == get_identity(second) and (first.code or first.metrics == second.metrics)
        check_input(not is_same, f"{first.directory} and {second.directory} are the same run")
    yours = build_side(runs, args.script)
    other = build_side(other_runs, args.script) if other_runs else find_published_side(runs[0])
    has_same_data = check_comparable(yours, other)
    other_values = measure_runs(other_runs, args) if other_runs else other.published_values
    your_values = measure_runs(runs, args)
    pairs = {
        name: (values, other_values[name])
        for name, values in your_values.items()
        if name in other_values and name != "seconds" and all(map(math.isfinite, values + other_values[name]))
    }
    check_input(pairs, f"{args.runs[0]}: has no measure in common with {other.label}")

    digits = {get_measure_name(column): max(2, column.digits) for column in COLUMNS}
    rows = []
    measures = {}
    for name, (values, baseline) in pairs.items():
        cells = [format_side(side, digits[name]) for side in (values, baseline)]
        rows.append([name, *cells, format_difference(values, baseline, digits[name])])
        interval = compute_confidence_interval(values, baseline)[1:] if values[1:] and baseline[1:] else None
        difference = fmean(values) - fmean(baseline)
        measures[name] = {"yours": values, "against": baseline, "difference": difference, "interval": interval}
    if MOVEMENT in your_values and MOVEMENT not in pairs:  # not every published row has it
        rows.append([MOVEMENT, format_side(your_values[MOVEMENT], 2), "not measured", ""])
        measures[MOVEMENT] = {"yours": your_values[MOVEMENT], "against": [], "difference": None, "interval": None}
    block = Block(["", yours.label, other.label, "difference, with its 95% interval"], rows)
    caption = f"Mean ± SEM (seeds). Data: {' against '.join(dict.fromkeys([yours.data_label, other.data_label]))}."
    if not any(measure["interval"] for measure in measures.values()):
        caption += " An interval needs two seeds or more on each side."
    if not has_same_data:
        caption += " The two sides used different data, so a difference does not show which method is better."
    if is_untrained(runs + other_runs):
        caption += f" {UNTRAINED}"
    if args.latex:
        write_text(args.latex, format_latex("A comparison", caption, [block]))
    if args.json:
        sides = {
            key: {"run": side.label, "data": side.data_label} for key, side in (("yours", yours), ("against", other))
        }
        print(json.dumps(sides | {"measures": measures}))
    else:
        print(block.format_markdown(), escape_markdown(caption), sep="\n\n")
