"""The data that a run is planned on, identified by its content."""

from pathlib import Path

import emnav
from emnav_suite.runs.spec import RunSpec

DATA_SETTINGS = ("preset", "dataset", "views", "turns")


def load_houses(spec: RunSpec, data_directory: Path | None) -> emnav.Data:
    """Our emnav.py reads them, so that a script's runs and ours have one digest."""
    overrides = {name: spec.settings[name] for name in DATA_SETTINGS if name in spec.settings}
    return emnav.load_data(data_directory, emnav.configure(**overrides))


def compute_maze_digest(spec: RunSpec) -> str:
    return emnav.compute_digest(spec.module.read_maze(spec.settings["maze"]))
