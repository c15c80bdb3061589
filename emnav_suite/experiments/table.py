"""An experiment is data: each row's changes to the defaults, the measures to show, and the paper's values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
PAPER = "paper"
IMPROVED = "improved"
RECIPES = PAPER, IMPROVED
NULL_PREFIX = "untrained "  # of a measure, and of the evaluation that makes it


class Column(NamedTuple):
    keys: tuple[str, ...]  # a path into a run's scores. The first is a key of metrics.json, or an evaluation's name
    digits: int = 1
    show: Callable[[list[float]], str] | None = None  # formats a cell; default: mean ± SEM
    best: bool = False  # of a gridworld run's best pair alone
    shown: bool = True  # or else it is only in results.csv


class Experiment(NamedTuple):
    title: str
    columns: dict[str, Column]
    rows: dict[str, Json]  # settings, or functions of the others. "method" overrides the table's
    note: str = ""
    method: str = "emnav"
    run_both_recipes: bool = False  # each row is run with both recipes, side by side
    paper_values: dict[str, dict[str, object]] = {}  # the paper's figures, by row and column
    cited: dict[str, Sequence[object]] = {}  # other agents' figures as the paper gives them, column by column
    traced: bool = False  # it needs its runs' traces

    @property
    def all_columns(self) -> dict[str, Column]:
        """Each measure, and then its null: the same for the initial weights, which only `--only claims` evaluates."""
        nulls = {}
        for measure, column in self.columns.items():
            evaluation, *keys = column.keys
            nulls[NULL_PREFIX + measure] = Column((NULL_PREFIX + evaluation, *keys), column.digits)
        return self.columns | nulls


def get_null_measure(measure: str) -> str:
    return NULL_PREFIX + measure.removeprefix(NULL_PREFIX)
