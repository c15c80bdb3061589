"""Everything in which the suite treats one paper's runs differently from the other's."""

import functools
import inspect
from types import ModuleType
from typing import NamedTuple

import emnav
import gridworld
from emnav_suite import improved
from emnav_suite.analysis import hand_coded
from emnav_suite.claims.verdict import PAIR_COUNT
from emnav_suite.experiments.table import IMPROVED, PAPER, Json

INPUT_ERRORS = (emnav.InputError, gridworld.InputError, OSError)
# Each CODE_HASH that an earlier release's scripts had. Today's scripts open those runs without --script.
RELEASED_CODE_HASHES: dict[str, tuple[str, ...]] = {"0.5.0": (), "0.6.0": ("9701e19cfc", "e1743ca2db")}


class Paper(NamedTuple):
    module: ModuleType
    command: str
    default_recipe: str
    task_setting: str  # runs that differ in this setting solve different tasks
    size_template: str  # formatted with a run's settings
    dependencies: dict[str, tuple[ModuleType, ...]] = {}  # by recipe: other modules that decide a result
    required_settings: dict[str, Json] = {}  # by recipe, at any preset but smoke
    uses_houses: bool = True  # or else a maze, and one run holds all the seeds of its row


NAVIGATION = Paper(
    emnav,
    "emnav.py train",
    PAPER,
    "dataset",
    "layers {layers}; batch {pretraining_batch}, then {navigation_batch}",
    dependencies={IMPROVED: (improved,)},
)
GRIDWORLD = Paper(
    gridworld,
    "gridworld.py train",
    IMPROVED,
    "maze",
    "{seeds} pairs, {steps:,} steps each (the paper ran up to 30M); {features} features, batch {envs} x {rollout}"
    " steps, rate {learning_rate:g}",
    # It learns next to nothing in a shorter run. The claims' measures were chosen on the pairs of seeds 0 and 1.
    required_settings={PAPER: {"preset": "full", "seeds": PAIR_COUNT, "seed": 2}},
    uses_houses=False,
)
HAND_CODED = Paper(hand_coded, f"-m {hand_coded.__name__}", IMPROVED, "dataset", "", {IMPROVED: (emnav, improved)})
PAPERS = {"emnav": NAVIGATION, "gridworld": GRIDWORLD, "hand-coded": HAND_CODED}


@functools.cache
def get_code_hash(module: ModuleType) -> str:
    """Return a script's CODE_HASH, or the same hash of a module of the suite."""
    return getattr(module, "CODE_HASH", None) or emnav.hash_source(inspect.getsource(module))
