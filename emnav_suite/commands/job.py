"""Make one run and its extra evaluations. `all --list` prints these lines, so you need not write them."""

import argparse
import threading
from pathlib import Path

import torch

from emnav import check_input
from emnav_suite.analysis.controls import CONTROLS
from emnav_suite.runner.planner import Job
from emnav_suite.runner.worker import exit_with_parent, run_job
from emnav_suite.runs.data import compute_maze_digest, load_houses
from emnav_suite.runs.loading import PROTOCOLS, TRACES, UNTRAINED_PAIRS
from emnav_suite.runs.papers import PAPERS
from emnav_suite.runs.scripts import load_script
from emnav_suite.runs.spec import parse_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("method", choices=PAPERS, help="all other options are its settings")
    add("--script", type=Path, metavar="FILE")
    add("--out", type=Path, required=True, metavar="RUN")
    add("--code", required=True, metavar="HASH", help="of the code that the run was planned with")
    add("--data-digest", default="", metavar="HASH", help="of the houses or the maze that it was planned with")
    add("--evaluate", action="append", default=[], choices=[*CONTROLS, TRACES, PROTOCOLS, UNTRAINED_PAIRS])
    add("--data", type=Path, metavar="DIR")
    add("--device", default="auto")
    add("--parent", type=int, metavar="PID", help="exit when this process does")
    parser.set_defaults(extra_args=[])


def run(args: argparse.Namespace) -> None:
    if args.parent:
        threading.Thread(target=exit_with_parent, args=[args.parent], daemon=True).start()
    torch.set_num_threads(1)  # there is a job for each core
    spec = parse_spec(args.method, args.script and load_script(args.script), args.extra_args)
    message = "%s has changed since this job was planned; give `all` again"
    check_input(spec.code == args.code, message, f"the code of {args.script or args.method}")
    if not spec.paper.uses_houses:
        check_input(compute_maze_digest(spec) == args.data_digest, message, spec.settings["maze"])
    elif args.data:
        check_input(load_houses(spec, args.data).digest == args.data_digest, message, args.data)
    run_job(Job(spec, args.out, args.data_digest, args.data, set(args.evaluate)), args.device)
