"""Write report.md, results.csv, figures/ and latex/ from whichever runs are there. It needs no data."""

import argparse
import json
from pathlib import Path

from emnav_suite.experiments.table import RECIPES
from emnav_suite.report.document import write_report
from emnav_suite.report.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="holds the runs, and gets the report")
    add("--preset", choices=("smoke", "quick", "full"), help="default: the newest run's")
    add("--recipe", choices=RECIPES, default="", help="default: both")
    add("--json", action="store_true", help="print the values of results.csv as one JSON line")


def run(args: argparse.Namespace) -> None:
    scores = write_report(Results(args.out, args.preset, args.recipe))
    if args.json:
        print(json.dumps({"results": scores.to_records()}))
