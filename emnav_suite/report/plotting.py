"""The style of every figure, curves over seeds, and saving."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib
import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emnav_suite.io import open_atomically
from emnav_suite.report.text import UNTRAINED, describe_runs, format_footnote, is_untrained

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
GREY = "#666666"
STYLE_CYCLES = {"color": COLOURS, "linestyle": ("-", "--", "-.", ":"), "marker": "os^DvPX*"}

matplotlib.rcParams.update(
    {
        "savefig.dpi": 110,
        "pdf.fonttype": 42,  # publishers reject the default, Type 3
        "axes.titlesize": 10.5,
        "legend.fontsize": 9,
        "legend.frameon": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "text.parse_math": False,  # a user's text may contain $
    }
)


def make_figure(width: float, height: float) -> Any:
    """The size is in inches. The figure is not registered with pyplot, so it needs no closing."""
    return Figure((width, height), layout="constrained")


def get_style(series_index: int) -> dict:
    """Series differ in line style and marker too, so that no reader depends on colour."""
    return {keyword: cycle[series_index % len(cycle)] for keyword, cycle in STYLE_CYCLES.items()}


def plot_seeds(axes: Axes, x: Sequence, seeds: Any, series_index: int, label: str, **options: Any) -> None:
    """Plot the mean of `seeds`, (seeds, len(x)), with a band of one standard error. NaN is a missing value."""
    values = np.ma.masked_invalid(seeds)
    mean = values.mean(0)
    error = scipy.stats.mstats.sem(values)
    style = get_style(series_index)
    marker_interval = 1 if len(x) <= 20 else len(x) // 6
    # A legend omits any label that starts with an underscore, as a script's name may.
    axes.plot(x, mean, **style, **options, label=f" {label}", markevery=marker_interval, markerfacecolor="none")
    step: Any = "post" if "drawstyle" in options else None
    axes.fill_between(x, mean - error, mean + error, step=step, color=style["color"], alpha=0.25, linewidth=0)


def align_curves(curves: list[dict]) -> tuple:
    """Convert each seed's {x: y} to the `x` and `seeds` of `plot_seeds`."""
    x = sorted(set(itertools.chain(*curves)))
    return x, [[curve.get(key, np.nan) for key in x] for curve in curves]


def add_legend(figure: Any, axes: Axes) -> None:
    """The blank title leaves room for the figure's own, which the layout would draw over the legend."""
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, title=" ")


def write_figure(figure: Figure, paths: list[Path], runs: Sequence, key: str) -> None:
    """Stamp the runs' provenance and `key` on the figure, so that a copied image keeps them, and write each path."""
    if is_untrained(runs):
        figure.suptitle(UNTRAINED, weight="bold")
    stamp = textwrap.fill(f"{describe_runs(runs)} {key}", int(14 * figure.get_figwidth()))
    figure.supxlabel(stamp, x=0.01, ha="left", size=8.5, color=GREY)
    for path in paths:
        with open_atomically(path) as file:
            figure.savefig(file, format=path.suffix[1:])
        figure.set_layout_engine("none")  # the layout is most of the cost, and is now fixed


def save_figure(figure: Figure, stem: Path, heading: str, caption: str, runs: Sequence, key: str = "") -> str:
    """Write `stem`.png and .pdf, and return the markdown for a report that is beside their directory."""
    write_figure(figure, [Path(f"{stem}.png"), Path(f"{stem}.pdf")], runs, key)
    link = quote(f"{stem.parent.name}/{stem.name}.png")
    return f"### {heading}\n\n![{heading}]({link})\n\n{caption}\n\n{format_footnote(runs)}"
