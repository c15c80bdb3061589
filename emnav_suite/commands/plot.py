"""Draw runs' learning curves, with a band over seeds, and for a single run also an episode on its map."""

import argparse
import csv
import itertools
import math
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from emnav import check_input, wrap_parse_errors
from emnav_suite.analysis.traces import trace_example_episode
from emnav_suite.report import examples, gridworld_figures
from emnav_suite.report.plotting import add_legend, align_curves, make_figure, plot_seeds, write_figure
from emnav_suite.runs.loading import Run, read_run
from emnav_suite.runs.scripts import load_script, load_script_for_run

PANELS_PER_ROW = 4
POINT_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="finished runs of one paper")
    add("--out", type=Path, required=True, metavar="FILE", help="a .png, .pdf or .svg file")
    add("--column", action="append", metavar="NAME", help="of log.csv; may be repeated (default: all)")
    add(
        "--script",
        type=Path,
        metavar="FILE",
        help="the edited script that trained a run: it names the series and replays the episode",
    )
    add("--data", type=Path, metavar="DIR", help="for a navigation episode, if the data has moved")


def read_log(path: Path) -> dict:
    """Return {column: {x: value}}. x is environment steps if they are logged, or else the update, over all stages.

    Consecutive rows of a stage are averaged into about POINT_COUNT points, since a batch's noise would hide the band.
    """
    curves: dict = defaultdict(dict)
    problem = "expected a comma-separated header with `stage`, then rows of numbers"
    with path.open(encoding="utf-8-sig", newline="") as file, wrap_parse_errors(path, problem):
        rows = [row for row in csv.DictReader(file, skipinitialspace=True) if row["stage"]]
        window = math.ceil(len(rows) / POINT_COUNT)
        row_count = 0
        for _, stage_rows in itertools.groupby(rows, lambda row: row["stage"]):
            for batch in itertools.batched(stage_rows, window):
                row_count += len(batch)
                x = float(batch[-1].get("steps", row_count))
                for name in batch[0]:
                    if name not in ("stage", "update", "steps", ""):  # a cell is empty if its stage lacks the column
                        curves[name][x] = fmean(float(row[name] or "nan") for row in batch)
    return curves


def load_curves(run: Run) -> dict:
    """Return {column: [each seed's {x: value}]}."""
    path = run.directory / "log.csv"
    curves = {name: [curve] for name, curve in read_log(path).items()} if path.exists() else {}
    stored = run.metrics["curves"]
    if run.spec.paper.uses_houses:
        return curves or {"accuracy": [dict(enumerate(itertools.chain(*stored.values()), 1))]}
    # log.csv has only the mean over pairs, so the stored curves take precedence.
    by_pair = {"greedy_reward": stored["greedy"]["reward"]} | stored["training"]
    for name, values in by_pair.items():
        curves[name] = [dict(zip(stored["steps"], pair, strict=True)) for pair in np.transpose(values)]
    return curves


def group_runs(runs: list[Run], script_names: dict) -> list:
    """Return (label, runs) for each set of runs that differ only in seed. A label omits what all sets share."""
    groups: dict = defaultdict(dict)
    for run in runs:
        identity = run.settings | {"seed": None}, run.code, run.provenance, run.data_digest
        groups[repr(identity)][run.settings["seed"]] = run
    tags = []
    for run, *_ in map(dict.values, groups.values()):
        code = run.metrics.get("code")
        script = f"code {code}" if run.is_edited else run.provenance
        overrides = [f"{name}={value}" for name, value in run.spec.overrides.items() if name != "seed"]
        tags.append([script_names.get(code, script), *overrides, f"{run.data_label} {run.data_digest or '':.6}"])
    shared = set(tags[0]).intersection(*tags) | {""}
    labels = [", ".join(tag for tag in each if tag not in shared) or "baseline" for each in tags]
    return [(label, [*group.values()]) for label, group in zip(labels, groups.values(), strict=True)]


def plot_episode(figure: Any, run: Run, args: argparse.Namespace) -> None:
    script = load_script_for_run(run, args.script)
    if run.spec.paper.uses_houses:
        examples.plot_episode(figure, trace_example_episode(script.open_run(run.directory, args.data)))
    else:
        pairs = script.open_run(run.directory)
        episodes = [episode for episode in script.transcribe(pairs) if episode["seed"] == run.metrics["best_seed"]]
        gridworld_figures.plot_episode(figure, pairs.env, episodes[-1])


def run(args: argparse.Namespace) -> None:
    check_input(args.out.suffix.lower() in (".png", ".pdf", ".svg"), f"--out {args.out}: expected .png, .pdf or .svg")
    runs = [*map(read_run, args.runs)]
    methods = {each.spec.method for each in runs}
    check_input(methods in ({"emnav"}, {"gridworld"}), f"expected trained runs of one paper, got {sorted(methods)}")
    script_names = {each.metrics.get("code"): each.spec.script.name for each in runs if each.spec.script}
    if args.script:
        script_names[load_script(args.script).code_hash] = args.script.stem
    curves = {each: load_curves(each) for each in runs}
    available = [*dict.fromkeys(itertools.chain(*curves.values()))]
    columns = args.column or available
    check_input(set(columns) <= set(available), f"--column must be one of {', '.join(available)}")

    row_count = math.ceil(len(columns) / PANELS_PER_ROW)
    column_count = math.ceil(len(columns) / row_count)
    curves_height = 2.3 * row_count + 1.5
    if len(runs) == 1:
        figure = make_figure(12, curves_height + 7)
        curves_figure, episode_figure = figure.subfigures(2, height_ratios=[curves_height, 7])
        plot_episode(episode_figure, runs[0], args)
    else:
        figure = curves_figure = make_figure(column_count + 8, curves_height)
    groups = group_runs(runs, script_names)
    x_label = "update, over all stages" if "emnav" in methods else "environment steps"
    for position, column in enumerate(columns, 1):
        axes = curves_figure.add_subplot(row_count, column_count, position, title=column, xlabel=x_label)
        for index, (label, group) in enumerate(groups):
            x, seeds = align_curves([curve for each in group for curve in curves[each].get(column, [{}])])
            plot_seeds(axes, x, seeds, index, textwrap.fill(label, 55))
    if len(groups) > 1:
        add_legend(curves_figure, axes)
    write_figure(figure, [args.out], runs, "Line and band: mean ± SEM over seeds.")
    print(f"The figure is {args.out}", file=sys.stderr)
