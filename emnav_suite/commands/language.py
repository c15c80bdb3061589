"""Measure what a run's symbols mean and whether anyone listens, beside the same values for untrained agents."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from emnav import check_input, format_markdown_table
from emnav_suite.analysis.controls import evaluate_untrained
from emnav_suite.analysis.speakers import measure_gridworld, measure_navigation
from emnav_suite.report.text import UNTRAINED, describe_runs, is_untrained
from emnav_suite.runs.loading import read_run
from emnav_suite.runs.scripts import load_script_for_run

NAVIGATION_ATTRIBUTES = "the quartiles of the first 8 principal components of the panorama, or of the Guide's move"
GRIDWORLD_ATTRIBUTES = "the optimal action, the goal, and the listener's row, column and heading"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run of either script")
    add("--script", type=Path, metavar="FILE", help="the edited script that trained the run")
    add("--data", type=Path, metavar="DIR", help="for navigation, if the data has moved")
    add("--json", action="store_true", help="print the means and each speaker's values as one JSON line")


def average_speakers(conditions: dict, speakers: list) -> dict:
    """Return {metric: {condition: mean}} from {condition: {speaker: metrics}}. A mean omits NaN, and may be None."""
    means: dict = defaultdict(dict)
    for condition, metrics in conditions.items():
        for name in metrics[speakers[0]]:
            values = [metrics[speaker][name] for speaker in speakers if math.isfinite(metrics[speaker][name])]
            means[name][condition] = fmean(values) if values else None
    return means


def run(args: argparse.Namespace) -> None:
    stored_run = read_run(args.run)
    check_input(stored_run.spec.method != "hand-coded", f"{args.run}: a hand-coded channel has no learned language")
    script = load_script_for_run(stored_run, args.script)
    if stored_run.spec.method == "gridworld":
        attributes = GRIDWORLD_ATTRIBUTES
        pairs = script.open_run(args.run)
        trained = measure_gridworld(pairs, pairs)
        untrained = measure_gridworld(type(pairs)(pairs.settings, stored_run.metrics["maze"]), pairs)
    else:
        attributes = NAVIGATION_ATTRIBUTES
        evaluator = script.open_run(args.run, args.data)
        trained = measure_navigation(evaluator)
        untrained = evaluate_untrained(measure_navigation, evaluator)
    check_input(trained, f"{args.run}: no message passes between its agents")

    conditions = {"trained": trained, "untrained": untrained}
    means = average_speakers(conditions, [*trained])
    speakers = {speaker: average_speakers(conditions, [speaker]) for speaker in trained}
    if args.json:
        print(json.dumps(means | {"speakers": speakers, "attributes": attributes}))
        return
    rows = [
        [speaker, *(" / ".join("-" if x is None else f"{x:.3f}" for x in cell.values()) for cell in row.values())]
        for speaker, row in (speakers | {"mean": means}).items()
    ]
    header = ["trained / untrained", "topsim", "posdis", "bosdis", "entropy (bits)", "listening", "accuracy drop"]
    print(describe_runs([stored_run]), format_markdown_table(header, rows), f"Attributes: {attributes}.", sep="\n\n")
    if is_untrained([stored_run]):
        print(UNTRAINED)
