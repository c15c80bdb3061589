"""Run the suite's commands within the test's own process, and parse what they write."""

import csv
import itertools
import json
import shlex
from pathlib import Path

from emnav_suite.__main__ import main

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SMOKE = ("--preset", "smoke")
IMPROVED = ("--recipe", "improved")
PAPER = ("--recipe", "paper")


def capture_output(capsys, *argv):
    capsys.readouterr()
    assert main(argv) == 0
    return capsys.readouterr().out


def capture_json(capsys, *argv):
    return json.loads(capture_output(capsys, *argv))


def list_jobs(capsys, *argv):
    """Return a command's missing jobs at the smoke preset, each as the arguments of `main`."""
    lines = map(shlex.split, capture_output(capsys, *argv, *SMOKE, "--list").splitlines())
    return [line[line.index("job") :] for line in lines]


def run_in_process(capsys, *argv):
    """Run a command's jobs without the seconds that a new process takes, then the command. Returns its output."""
    for job in list_jobs(capsys, *argv):
        assert main(job) == 0
    return capture_output(capsys, *argv, *SMOKE)


def get_option_values(option, argv):
    return [argv[index + 1] for index, argument in enumerate(argv) if argument == option]


def parse_table(text, title):
    """Return the cells under a title by (row, heading), or by (row, heading, subheading)."""
    cells = {}
    section = text.split(f"## {title}")[1].split("\n#")[0]
    for block in (block for block in section.split("\n\n") if block.startswith("|")):
        headings, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in block.splitlines())
        keys = [(heading,) for heading in itertools.accumulate(headings, lambda last, this: this or last)]
        if not rows[0][0]:
            keys = [(*key, subheading) for key, subheading in zip(keys, rows.pop(0), strict=True)]
        cells |= {(row[0], *key): cell for row in rows for key, cell in zip(keys, row, strict=True)}
    return cells


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def write_seeds(source_run, directory, success_rates, **changes):
    """Copy a navigation run's metrics, as if seeds 0, 1, ... had reached these val-unseen SRs."""
    metrics = read_metrics(source_run) | changes
    runs = []
    for seed, success_rate in enumerate(success_rates):
        metrics["settings"]["seed"] = seed
        metrics["chosen"]["seed"] = seed
        metrics["val_unseen"]["SR"] = success_rate
        runs.append(directory / str(seed))
        runs[-1].mkdir(parents=True)
        (runs[-1] / "metrics.json").write_text(json.dumps(metrics))
    return runs


def write_script(path, original, *replacements):
    """Write a copy of `original` (emnav.py or gridworld.py) with each (old, new) replacement made once."""
    source = (ROOT / original).read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source, encoding="utf-8")
    return path


def add_setting(declaration):
    """Return the replacement that adds a field to either script's Settings."""
    return "    seed: int = 0", f"    {declaration}\n    seed: int = 0"
