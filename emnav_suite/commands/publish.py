"""Add a results directory's scores to docs/results.csv, and generate the docs' tables from that."""

import argparse
from pathlib import Path

from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.report.published import DOCS, publish_scores
from emnav_suite.report.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="holds the runs")
    add("--docs", type=Path, default=DOCS, metavar="DIR", help="has results.md")
    add("--only", action="append", choices=EXPERIMENTS, metavar="NAME", help="a table; may be repeated")


def run(args: argparse.Namespace) -> None:
    publish_scores(Results(args.out, "quick"), args.only or EXPERIMENTS, args.docs)
