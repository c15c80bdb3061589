"""The navigation paper's Figures 4, 6 and 7: one run's messages, from its traces."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from emnav import TOURIST
from emnav_suite.analysis.language_metrics import (
    compute_centroids,
    compute_edit_distances,
    compute_principal_axes,
    fit_k_means,
    sample_pairs,
)
from emnav_suite.analysis.traces import HEADINGS
from emnav_suite.experiments.navigation import EXPERIMENTS, GROUNDING
from emnav_suite.report.plotting import GREY, get_style, make_figure, save_figure
from emnav_suite.report.scores import Scores
from emnav_suite.runs.loading import Run

CLUSTER_NAMES = "ABC"  # of the largest clusters
KEY = "Val-unseen; one seed."
# Figure 4's rows: {key of traces.npz: title}, first for the meanings and then for the messages.
GROUNDING_PANELS = (
    {"observations": "(a) what the Tourist sees", "guide_readings": "(a) its message, as the Guide reads it"},
    {"actions": "(b) the Guide's next move", "tourist_readings": "(b) its message, as the Tourist reads it"},
)


def plot_clusters(axes: Axes, points: np.ndarray, labels: np.ndarray, title: str) -> None:
    # Whitened features are isotropic, so the principal components of all the points would separate nothing.
    is_named = labels < len(CLUSTER_NAMES)
    components, ratios = compute_principal_axes(points[is_named])
    xy = (points - points.mean(0)) @ components
    axes.plot(*xy[~is_named].T, ".", ms=3, color="#CCCCCC", label="other clusters")
    centroids = compute_centroids(xy[is_named], labels[is_named])
    axes.fill(*centroids.T, fill=False, zorder=3)
    for label, centroid in enumerate(centroids):
        name = CLUSTER_NAMES[label]
        axes.plot(*xy[labels == label].T, **get_style(label), lw=0, ms=3.5, mew=0, alpha=0.7, label=name)
        axes.annotate(name, centroid, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "white"}, zorder=4)
    x_label, y_label = (f"component {i} ({ratio:.0%} of the variance)" for i, ratio in enumerate(ratios, 1))
    axes.set(title=title, xlabel=x_label, ylabel=y_label)


def describe_frozen_control(scores: Scores, recipe: str) -> str:
    rows = EXPERIMENTS["speakers"].rows
    cells = [scores.get_values("speakers", row, measure, recipe) for measure in [*GROUNDING][:2] for row in rows]
    if not all(cells):
        return "`all --only speakers` sets a number for (a) against a frozen speaker's."
    return (
        "In (a) the clusters explain {:.1f}% of the messages' variance, against {:.1f}% with frozen speakers; the"
        " distances between all the centroids agree with a ρ of {:.2f}, against {:.2f}."
    ).format(*(np.mean([*cell.values()]) for cell in cells))


def draw_grounding(run: Run, scores: Scores, directory: Path) -> str:
    figure = make_figure(10, 8)
    for titles, row in zip(GROUNDING_PANELS, figure.subplots(2, 2), strict=True):
        meanings, _ = titles
        labels = fit_k_means(run.arrays[meanings])
        for axes, name in zip(row, titles, strict=True):
            plot_clusters(axes, run.arrays[name], labels, titles[name])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", markerscale=2)
    caption = (
        "k-means puts the encoded observations (a) or moves (b) of the first turn in 8 clusters. The three largest are"
        " marked on the left, and their messages on the right; lines join their centroids. The agents share no weights,"
        " so each panel has the principal components of its own three clusters, and a triangle may be rotated or"
        " mirrored. The paper reads meaning into the two triangles, but any three centroids make one. "
    )
    caption += describe_frozen_control(scores, run.settings["recipe"])
    heading = "Figure 4: observations and actions against messages"
    return save_figure(figure, directory / "navigation-figure-4", heading, caption, [run], KEY)


def plot_messages(axes: Axes, messages: Sequence, row_labels: Sequence, title: str) -> None:
    """Draw a message in each row. A symbol is shaded if it is the most common at its position, and repeats."""
    rows = [message.split() if message[:1].isdigit() else message for message in messages]
    columns = [*zip_longest(*rows, fillvalue="")]
    for position, column in enumerate(columns, 1):
        [(mode, count)] = Counter(column).most_common(1)
        for row, symbol in enumerate(column):
            text = axes.text(position, row, symbol, ha="center", va="center", family="monospace", color=GREY)
            if symbol == mode and count > 1:
                text.set(color="black", weight="bold", backgroundcolor="#BFE0F5")
    axes.set(title=title, xlabel="position in the message", xticks=range(1, len(columns) + 1))
    axes.set(xlim=(0.5, len(columns) + 0.6), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), row_labels)


def compute_mean_edit_distance(groups: np.ndarray) -> float:
    """Between two messages of the same group, for (groups, messages, length)."""
    pairs = sample_pairs(groups.shape[1])
    return np.mean([compute_edit_distances(group, pairs) for group in groups])


def draw_messages_by_heading(run: Run, directory: Path) -> str:
    figure = make_figure(9.5, 4)
    for index, axes in enumerate(figure.subplots(1, 3)):
        plot_messages(axes, run.arrays["words_by_heading"][index], HEADINGS, f"viewpoint {index + 1}")
    figure.supylabel("the Tourist's heading (degrees)", size=10)
    symbols = run.arrays["by_heading"]
    caption = (
        "The Tourist's first message at random viewpoints. Shaded: the most common symbol at its position. Over"
        f" {len(symbols)} viewpoints, two headings at one viewpoint are {compute_mean_edit_distance(symbols):.2f} edits"
        f" apart, and two viewpoints {compute_mean_edit_distance(symbols.swapaxes(0, 1)):.2f}. In the paper the"
        " messages from one viewpoint are very similar, but not the same. The heading cancels in the mean of"
        " the views, so a speaker that attends to all of them alike gives identical rows."
    )
    heading = "Figure 6: one viewpoint from several headings"
    return save_figure(figure, directory / "navigation-figure-6", heading, caption, [run], KEY)


def draw_messages_by_cluster(run: Run, directory: Path) -> str:
    figure = make_figure(9.5, 4)
    arrays = run.arrays
    labels = fit_k_means(arrays["observations"])
    for label, axes in zip(np.unique(labels), figure.subplots(1, 3), strict=False):
        members = arrays["observations"][labels == label]
        nearest = np.linalg.norm(members - members.mean(0), axis=1).argsort()[:12]
        title = f"cluster {CLUSTER_NAMES[label]} ({len(members)} viewpoints)"
        plot_messages(axes, arrays["first_words"][labels == label][nearest], range(1, len(nearest) + 1), title)
    figure.supylabel("rank by distance to the centroid", size=10)
    distances = compute_edit_distances(arrays["dialogs"][:, 0, TOURIST], arrays["pairs"])
    is_same_cluster = np.equal(*labels[arrays["pairs"].T])
    caption = (
        "The Tourist's first message at the most typical viewpoints of each cluster of Figure 4a. Shaded: the most"
        f" common symbol at its position. Two viewpoints of one cluster are {distances[is_same_cluster].mean():.2f}"
        f" edits apart, and two of different clusters {distances[~is_same_cluster].mean():.2f}. In the paper, similar"
        " observations have similar messages."
    )
    heading = "Figure 7: messages within a cluster"
    return save_figure(figure, directory / "navigation-figure-7", heading, caption, [run], KEY)
