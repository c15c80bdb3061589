"""Which of a directory's runs belong to each row. Runs are found by their content, whatever they are called."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import emnav
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.experiments.table import Column, Experiment
from emnav_suite.report.scores import Score, Scores
from emnav_suite.runs.loading import EDITED_SCRIPT, Run, read_run
from emnav_suite.runs.papers import INPUT_ERRORS
from emnav_suite.runs.spec import RunSpec, Script, get_specs


class Row(NamedTuple):
    spec: RunSpec
    runs: list[Run]  # by seed, all from one version of the code

    def get_values(self, column: Column) -> list[float]:
        return [value for run in self.runs for value in run.get_values(column).values()]


def get_data_key(run: Run) -> tuple:
    return run.settings["dataset"], run.settings["views"]


def belongs_to_row(run: Run, spec: RunSpec) -> bool:
    if run.spec.method != spec.method:
        return False
    if not spec.script:
        return run.row_settings == spec.drop_seed(spec.settings)
    # The script's code is not run here. The row must have all the overrides that the run needed, and fit its settings.
    needed, overrides, settings = map(spec.drop_seed, (run.metadata.get("overrides", {}), spec.overrides, run.settings))
    is_same_script = run.spec.script == spec.script._replace(module=None)
    return is_same_script and needed.items() <= overrides.items() <= settings.items()


class Results:
    """The rows of one preset, and for each dataset of one set of data. What is not given is as in the newest run."""

    def __init__(
        self, directory: Path, preset: str = "", recipe: str = "", data: dict | None = None, scripts: Sequence = ()
    ) -> None:
        self.directory = directory
        self.recipe = recipe
        self.errors = []
        self.all_runs = []
        for path in sorted(directory.rglob("metrics.json")):
            try:
                self.all_runs.append(read_run(path.parent))
            except INPUT_ERRORS as error:
                self.errors.append(str(error))
        self.all_runs.sort(key=lambda run: -run.finished_at)
        runs = [
            run for run in self.all_runs if run.spec.script or (run.row_settings and run.provenance != EDITED_SCRIPT)
        ]

        # A report of the quick preset shows some runs of the full one, so those choose the preset last.
        quick_specs = [spec for experiment in EXPERIMENTS.values() for spec in get_specs(experiment, "quick").values()]
        long_rows = [spec.drop_seed(spec.settings) for spec in quick_specs if spec.overrides["preset"] == "full"]
        presets = (run.settings["preset"] for run in sorted(runs, key=lambda run: run.row_settings in long_rows))
        self.preset = preset or next(presets, "quick")
        runs.sort(key=lambda run: run.settings["preset"] != self.preset)  # its runs choose the data

        # (dataset, views) -> label and digest. Format 1 stored no digest, so its runs come last and match by label.
        self.data = dict(data or {})
        navigation_runs = [run for run in runs if run.spec.paper.uses_houses]
        labels = [label for label, _ in self.data.values()] + [run.data_label for run in navigation_runs]
        self.is_generated = labels[:1] == [emnav.GENERATED]
        for run in sorted(navigation_runs, key=lambda run: run.data_digest is None):
            if (run.data_label == emnav.GENERATED) == self.is_generated:
                self.data.setdefault(get_data_key(run), (run.data_label, run.data_digest))
        self.runs = [run for run in runs if not run.spec.paper.uses_houses or self.has_selected_data(run)]

        # A script's column is one version of it: the one that is given, or else its newest run's.
        versions = [*(run.spec.script for run in reversed(self.runs)), *scripts]
        self.scripts: list[Script] = list({script[:2]: script for script in versions if script}.values())

    def has_selected_data(self, run: Run) -> bool:
        label, digest = self.data.get(get_data_key(run), (None, None))
        return run.data_label == label if run.data_digest is None else run.data_digest == digest

    def get_row(self, spec: RunSpec) -> Row:
        """Today's code if it has been run, and else the newest. Seeds of different code are never averaged."""
        runs = sorted((run for run in self.runs if belongs_to_row(run, spec)), key=lambda run: bool(run.provenance))
        same_code = [run for run in runs if (run.provenance, run.code) == (runs[0].provenance, runs[0].code)]
        newest = {run.settings["seed"]: run for run in reversed(same_code)}
        return Row(spec, [newest[seed] for seed in sorted(newest)])

    def get_rows(self, experiment: Experiment) -> dict[tuple[str, str], Row]:
        """By the row's name, and the recipe or script."""
        specs = get_specs(experiment, self.preset, self.recipe, self.scripts)
        return {key: self.get_row(spec) for key, spec in specs.items()}

    def get_runs(self, experiments: dict[str, Experiment]) -> set[Run]:
        return {run for each in experiments.values() for row in self.get_rows(each).values() for run in row.runs}

    def get_scores(self, experiments: dict[str, Experiment]) -> Scores:
        scores = []
        for name, experiment in experiments.items():
            for key, row in self.get_rows(experiment).items():
                for run in row.runs:
                    path = f"./{run.directory.relative_to(self.directory).as_posix()}"  # never a spreadsheet's formula
                    source = run.data_label, run.provenance or "current", path, run.metrics.get("release", "")
                    scores += [
                        Score(name, *key, seed, measure, value, run.settings["preset"], *source)
                        for measure, column in experiment.all_columns.items()
                        for seed, value in run.get_values(column).items()
                    ]
        return Scores(scores)
