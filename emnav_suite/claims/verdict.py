"""The one rule that turns per-seed scores into a verdict on a paper's claim."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from emnav_suite.analysis.statistics import Interval, compute_confidence_interval
from emnav_suite.experiments.table import get_null_measure

SAMPLE_COUNT = 5  # later seeds never count, so that nobody can add seeds until a verdict changes
PAIR_COUNT = 4 * SAMPLE_COUNT  # in the gridworld a sample is the best pair of a group
REPRODUCED = "reproduced"
NOT_REPRODUCED = "not reproduced"
UNDECIDED = "undecided"
UNTESTABLE = "cannot be judged here"
NOT_RUN = "not run"
VERDICTS = REPRODUCED, NOT_REPRODUCED, UNDECIDED, UNTESTABLE
RULE = (
    "A claim is judged on the paper's method. It is **reproduced** if each of its criteria holds over the whole 95%"
    " interval, and the null, the same agents untrained, fails one. It is **not reproduced** if a criterion fails over"
    " the whole interval. Otherwise it is **undecided**."
)


class Cell(NamedTuple):
    table: str
    row: str
    measure: str


class Criterion(NamedTuple):
    subject: str  # of the sentence "<subject> is above <bound>"
    cells: Sequence[Cell]  # a score, and perhaps another that is subtracted from it
    bound: float  # includes the margin
    reported: str = ""  # the paper's value
    is_upper_bound: bool = False

    def __str__(self) -> str:
        return f"{self.subject} is {'below' if self.is_upper_bound else 'above'} {self.bound:g}."

    @property
    def null(self) -> "Criterion":
        return self._replace(cells=[cell._replace(measure=get_null_measure(cell.measure)) for cell in self.cells])

    def estimate_effect(self, get_samples: Callable[[Cell], list[float]]) -> Interval | None:
        """Two scores of one row are subtracted seed by seed, and two rows are independent samples."""
        samples = [*map(get_samples, self.cells)]
        if not all(samples):
            return None
        if len(samples) == 2 and self.cells[0].row == self.cells[1].row:
            samples = [[first - second for first, second in zip(*samples, strict=True)]]
        return compute_confidence_interval(*samples)

    def check_interval(self, interval: Interval) -> set[bool]:
        """Return whether the criterion holds at each end of `interval`."""
        return {end < self.bound if self.is_upper_bound else end > self.bound for end in interval[1:]}


class Claim(NamedTuple):
    text: str
    criteria: Sequence[Criterion] = ()
    obstacle: str = ""  # why a claim has no criteria

    def get_verdict(self, get_samples: Callable[[Cell], list[float]]) -> str:
        if self.obstacle:
            return UNTESTABLE
        outcomes = []
        null_outcomes = []
        for criterion in self.criteria:
            interval = criterion.estimate_effect(get_samples)
            null_interval = criterion.null.estimate_effect(get_samples)
            if not (interval and null_interval):
                return NOT_RUN
            outcomes.append(criterion.check_interval(interval))
            null_outcomes.append(criterion.check_interval(null_interval))
        if {False} in outcomes:
            return NOT_REPRODUCED
        return REPRODUCED if set.union(*outcomes) == {True} and {False} in null_outcomes else UNDECIDED
