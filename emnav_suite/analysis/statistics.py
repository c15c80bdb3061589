"""The suite's mean, median, standard error and confidence interval."""

import math
import warnings
from statistics import fmean, median_high
from typing import NamedTuple

import scipy  # scipy.stats takes a second to import, and is loaded on first use

median = median_high  # always one seed's own value, even for an even count


def average_metrics(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def format_mean_and_error(values: list[float], digits: int = 2) -> str:
    text = f"{fmean(values):.{digits}f}"
    if len(values) > 1:
        text += f" ± {scipy.stats.sem(values):.{digits}f}"
    return text


def format_millions(steps: float) -> str:
    return f"{steps / 1e6:.2f}M" if math.isfinite(steps) else "never"


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    def format(self, digits: int) -> str:
        return f"{self.mean:.{digits}f} [{self.low:.{digits}f}, {self.high:.{digits}f}]"


def compute_confidence_interval(values: list[float], baseline: list[float] | None = None) -> Interval:
    """Return the 95% t interval of the mean, or Welch's interval of that mean minus the baseline's."""
    mean = fmean(values) - fmean(baseline or [0])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # scipy warns of a constant sample
        if baseline:
            test = scipy.stats.ttest_ind(values, baseline, equal_var=False)
        else:
            test = scipy.stats.ttest_1samp(values, 0)
        low, high = test.confidence_interval()
    if math.isnan(low):  # zero variance
        return Interval(mean, mean, mean)
    return Interval(mean, float(low), float(high))
