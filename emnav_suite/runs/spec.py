"""What identifies a run: its settings, its code and its data."""

import argparse
import functools
import itertools
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import emnav
from emnav_suite.arguments import Parser
from emnav_suite.experiments.table import IMPROVED, PAPER, RECIPES, Experiment, Json
from emnav_suite.flags import format_cli_flags
from emnav_suite.runs.papers import INPUT_ERRORS, PAPERS, Paper, get_code_hash


class Script(NamedTuple):
    """A user's copy of either script."""

    name: str  # the file's stem, which names its column
    method: str
    code_hash: str
    module: Any = None  # None if it is known only from its stored runs


@dataclass(frozen=True)
class RunSpec:
    method: str  # a key of PAPERS
    overrides: Json
    script: Script | None = None  # None for our own code

    @property
    def paper(self) -> Paper:
        return PAPERS[self.method]

    @property
    def module(self) -> Any:
        return self.script.module if self.script else self.paper.module

    def configure(self) -> Any:
        return getattr(self.module, "configure", self.module.Settings)(**self.overrides)

    @functools.cached_property
    def settings(self) -> Json:
        return asdict(self.configure())

    @property
    def code(self) -> str:
        """The script's CODE_HASH, and the hashes of the modules that its recipe uses."""
        dependencies = self.paper.dependencies.get(self.settings["recipe"], ())
        return "-".join(map(get_code_hash, [self.module, *dependencies]))

    def drop_seed(self, settings: Json) -> Json:
        """Return what the runs of one row share."""
        return settings | {"seed": None} if self.paper.uses_houses else settings

    def __str__(self) -> str:
        defaults = {"recipe": self.paper.default_recipe, "preset": "quick", "dataset": "r2r", "seed": 0}
        overrides = {name: value for name, value in self.overrides.items() if value != defaults.get(name)}
        command = f"{shlex.quote(self.script.name)}.py train" if self.script else self.paper.command
        return f"python {command} {shlex.join(format_flags(overrides))}".strip()

    def get_directory(self, parent: Path, data_digest: str) -> Path:
        settings = self.settings
        recipe = self.script.name if self.script else settings["recipe"]
        digest = emnav.compute_digest(settings, data_digest, self.code)
        task = Path(settings[self.paper.task_setting]).stem
        return parent / self.method / f"{task}-{recipe}-{settings['preset']}-seed{settings['seed']}-{digest:.10}"

    def get_minimal_overrides(self) -> Json:
        """Return the overrides that change a setting. `report` matches a script's run to a row by these."""
        minimal = self.overrides
        for name in self.overrides:
            others = {key: minimal[key] for key in minimal if key != name}
            with suppress(*INPUT_ERRORS):  # without its recipe, a setting may not exist
                if replace(self, overrides=others).settings == self.settings:
                    minimal = others
        return minimal


def format_flags(overrides: Json) -> list[str]:
    return format_cli_flags({name.strip("_"): value for name, value in overrides.items()})


def parse_spec(method: str, script: Script | None, argv: list[str]) -> RunSpec:
    """Parse the flags of a run's settings. Which flags exist, and their types, can depend on --recipe."""
    parser = Parser(argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("--recipe")
    defaults = RunSpec(method, vars(parser.parse_known_args(argv)[0]), script).settings
    for name, default in defaults.items():
        options: dict = {"action": argparse.BooleanOptionalAction} if type(default) is bool else {"type": type(default)}
        if name != "recipe":
            parser.add_argument(emnav.format_flag(name.strip("_")), dest=name, **options)
    return RunSpec(method, vars(parser.parse_args(argv)), script)


def get_specs(
    experiment: Experiment, preset: str, recipe: str = "", scripts: Sequence[Script] = (), seed: int = 0
) -> dict[tuple[str, str], RunSpec]:
    """Return a table's runs by row and column. The paper's recipe leaves out the rows that are only about ours."""
    paper = PAPERS[experiment.method]
    default_recipes = RECIPES if experiment.run_both_recipes else [IMPROVED]
    columns: list = [(name, None) for name in ([recipe] if recipe else default_recipes)]
    # An edit to emnav.py changes the paper's recipe alone, while gridworld.py holds both.
    script_recipe = PAPER if paper.uses_houses else recipe or IMPROVED
    columns += [(script_recipe, script) for script in scripts if script.method == experiment.method]
    specs = {}
    for (row_name, row), (column_recipe, script) in itertools.product(experiment.rows.items(), columns):
        overrides = {"recipe": column_recipe, "preset": preset, "seed": seed} | row
        method = overrides.pop("method", experiment.method)
        if (recipe == PAPER and overrides["recipe"] != PAPER) or (script and method != script.method):
            continue
        if script:
            overrides["recipe"] = column_recipe
        if preset == "smoke":
            overrides["preset"] = preset
        else:
            overrides |= paper.required_settings.get(overrides["recipe"], {})
        overrides = {name: value(overrides) if callable(value) else value for name, value in overrides.items()}
        specs[row_name, script.name if script else overrides["recipe"]] = RunSpec(method, overrides, script)
    return specs
