"""From tables to jobs: which runs they need with this data, and which evaluations of each."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import emnav
from emnav_suite.analysis.controls import CONTROLS, SPLIT
from emnav_suite.data.layout import get_split_path
from emnav_suite.experiments.table import Experiment
from emnav_suite.runs.data import compute_maze_digest, load_houses
from emnav_suite.runs.loading import PROTOCOLS, TRACES, UNTRAINED_PAIRS, is_evaluated, read_run
from emnav_suite.runs.papers import INPUT_ERRORS, NAVIGATION, PAPERS
from emnav_suite.runs.spec import RunSpec, Script, format_flags, get_specs


@dataclass(eq=False)
class Job:
    spec: RunSpec
    run_directory: Path
    data_digest: str = ""
    data_directory: Path | None = None
    evaluations: set[str] = field(default_factory=set)

    @property
    def is_trained(self) -> bool:
        with suppress(*INPUT_ERRORS):
            return read_run(self.run_directory).metadata.get("code") == self.spec.code
        return False

    @property
    def missing_evaluations(self) -> list[str]:
        return sorted(name for name in self.evaluations if not is_evaluated(self.run_directory, name))

    @property
    def is_done(self) -> bool:
        return self.is_trained and not self.missing_evaluations

    def build_argv(self, device: str) -> list[str]:
        spec = self.spec
        options = {
            "script": spec.script and spec.module.__file__,
            "device": spec.paper is NAVIGATION and device,
            "data": self.data_directory and self.data_directory.resolve(),
            "code": spec.code,
            "data_digest": self.data_digest,
            "out": self.run_directory.resolve(),
        }
        argv = format_flags(spec.overrides) + format_flags({name: value for name, value in options.items() if value})
        for name in sorted(self.evaluations):
            argv += ["--evaluate", name]
        return [sys.executable, "-m", "emnav_suite", "job", spec.method, *argv]


@dataclass
class JobPlanner:
    output_directory: Path
    preset: str = "quick"
    recipe: str = ""  # empty for both
    seed_count: int = 1
    data_directory: Path | None = None
    scripts: Sequence[Script] = ()
    jobs: dict[Path, Job] = field(default_factory=dict)
    data: dict[tuple, tuple[str, str]] = field(default_factory=dict)  # (dataset, views) -> description, digest
    unseen: set[tuple] = field(default_factory=set)  # the keys of `data` that have val-unseen houses
    notes: list[str] = field(default_factory=list)  # what was left out, and why

    def find_missing_data(self, dataset: str, views: str) -> str:
        """A directory with no episodes at all passes, so that its reader refuses it."""
        if not (directory := self.data_directory):
            return ""
        splits = itertools.product(("r2r", "cvdn"), emnav.VALIDATION)
        datasets = {name for name, split in splits if get_split_path(directory, name, split).exists()}
        if datasets and dataset not in datasets:
            return f"{directory} has no {dataset.upper()} episodes"
        if datasets and views == "different" and not all((directory / n).exists() for n in emnav.FEATURE_FILES[views]):
            hint = "`python -m emnav_suite data captions DIR` makes them from DIR/captions"
            return f"{directory} needs tourist.tsv and guide.tsv for it; {hint}"
        return ""

    def add_job(self, spec: RunSpec, evaluations: Sequence[str] = ()) -> Job:
        """`evaluations` are of the val-unseen houses, if the data has any."""
        if spec.paper.uses_houses:
            key = spec.settings["dataset"], spec.settings["views"]
            if key not in self.data:
                data = load_houses(spec, self.data_directory)
                self.data[key] = data.description, data.digest
                if SPLIT in data.episodes:
                    self.unseen.add(key)
                if data.exclusions:
                    task = f"{key[0].upper()} with {key[1]} views"
                    self.notes.append(f"Left out of {task}, for no file, graph or features: {data.exclusions}.")
            if key not in self.unseen or spec.paper is not NAVIGATION:
                evaluations = ()
            digest = self.data[key][1]
        else:
            evaluations = [PROTOCOLS, *evaluations]
            digest = compute_maze_digest(spec)
        directory = spec.get_directory(self.output_directory, digest)
        data_directory = self.data_directory if spec.paper.uses_houses else None
        job = self.jobs.setdefault(directory, Job(spec, directory, digest, data_directory))
        job.evaluations.update(evaluations)
        return job

    def add_experiment(self, experiment: Experiment) -> set[Job]:
        paper = PAPERS[experiment.method]
        recipe = self.recipe
        if paper.required_settings and self.preset != "full":  # the other recipe is slow, so it must be asked for
            recipe = recipe or paper.default_recipe
        keys = {column.keys[0] for column in experiment.columns.values() if column.shown}
        controls = [*keys & {*CONTROLS, UNTRAINED_PAIRS}]
        jobs = set()
        reason = "it is only about the improved recipe"
        for seed in range(self.seed_count if paper.uses_houses else 1):
            for (row, column), spec in get_specs(experiment, self.preset, recipe, self.scripts, seed).items():
                try:
                    settings = spec.settings
                except (*INPUT_ERRORS, AttributeError) as error:  # as for a switch of the improved recipe
                    self.notes.append(f'{column} has no row "{row}" in "{experiment.title}": {error}.')
                    continue
                if paper.uses_houses and (reason := self.find_missing_data(settings["dataset"], settings["views"])):
                    continue
                is_traced = experiment.traced and (seed == 0 or settings["dataset"] == "r2r")  # Table 5 is one run
                jobs.add(self.add_job(spec, [*controls, TRACES] if is_traced else controls))
        if not jobs:
            self.notes.append(f'"{experiment.title}" is left out, since {reason}.')
        return jobs
