"""Per-seed scores, as results.csv has them. Every table and verdict is made from these alone."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import emnav
from emnav_suite.experiments.table import Json
from emnav_suite.io import write_csv


class Score(NamedTuple):
    table: str
    row: str
    recipe: str  # or the name of an edited script
    seed: int  # in the gridworld, a pair
    measure: str
    value: float  # infinite, and empty in a file, for the steps of a pair that never was optimal
    preset: str
    data: str
    code: str  # the run's provenance, or in the published file its code's hash
    run: str
    release: str

    @property
    def provenance(self) -> str:
        """Empty for today's code."""
        return self.code if " " in self.code else ""  # neither a hash nor "current"

    @property
    def is_outdated(self) -> bool:
        """Published, and so without a run directory, by an earlier release."""
        return not self.run and self.release != emnav.VERSION

    def to_record(self) -> Json:
        return self._asdict() | {"value": self.value if math.isfinite(self.value) else None}


class Scores:
    def __init__(self, scores: Iterable[Score]) -> None:
        self.all = list(scores)
        self.rows = defaultdict[tuple, list[Score]](list)  # by table, row and recipe
        for score in self.all:
            self.rows[score[:3]].append(score)

    def get_row(self, table: str, row: str, recipe: str) -> list[Score]:
        return self.rows.get((table, row, recipe), [])

    def get_values(self, table: str, row: str, measure: str, recipe: str) -> dict[int, float]:
        return {score.seed: score.value for score in self.get_row(table, row, recipe) if score.measure == measure}

    def to_records(self) -> list[Json]:
        return [score.to_record() for score in self.all]

    def write(self, path: Path) -> None:
        write_csv(path, [Score._fields, *map(dict.values, self.to_records())])


def read_scores(path: Path) -> Scores:
    with emnav.wrap_parse_errors(path, "not a results.csv"), path.open(encoding="utf-8-sig", newline="") as file:
        records: list[Json] = list(csv.DictReader(file))
        for record in records:
            record.update(seed=int(record["seed"]), value=float(record["value"] or "inf"))
        return Scores(Score(**record) for record in records)
