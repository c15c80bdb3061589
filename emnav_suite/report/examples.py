"""Single navigation episodes: a figure of one, and the paper's Table 5."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from emnav import format_markdown_table
from emnav_suite.analysis import traces
from emnav_suite.analysis.language_metrics import compute_principal_axes
from emnav_suite.report.plotting import COLOURS, GREY, make_figure, save_figure
from emnav_suite.report.text import escape_markdown, format_footnote
from emnav_suite.runs.loading import Run

MAX_TURNS = 6  # traces.EXAMPLE_HOPS moves, and the turn after them
TOURIST_COLOUR = COLOURS[0]
MARGIN_METRES = 1.5


def plot_episode(figure: Any, trace: dict) -> None:
    """Draw the floors that the trajectory visits, from above, and a close-up of each of its first turns."""
    nodes = trace["walk"]
    xyz = trace["xyz"]
    beliefs = trace["beliefs"][:MAX_TURNS]
    route = [*nodes, trace["goal"]]
    is_visible = abs(xyz[:, 2, None] - xyz[route, 2]).min(1) < traces.FLOOR_TOLERANCE_METRES
    edges = trace["edges"][is_visible[trace["edges"]].all(1)]
    cos, sin = compute_principal_axes(xyz[is_visible, :2])[0][:, 0]
    xy = xyz[:, :2] @ [[cos, -sin], [sin, cos]]  # the longer side is horizontal
    close_up = xy[[*route, *np.flatnonzero(is_visible & (beliefs.max(0) > 0.05))]]

    def plot_house(axes: Axes, move_count: int) -> None:
        axes.plot(*xy[edges].T, color="#C9CDD2", lw=0.7, zorder=0)
        axes.plot(*xy[is_visible].T, ".", color="#9AA0A6", zorder=1, label="viewpoint")
        axes.plot(*xy[nodes[: move_count + 1]].T, color=TOURIST_COLOUR, lw=2.5, label="trajectory")
        axes.plot(*xy[trace["goal"]], "*", color=COLOURS[2], ms=19, mec="white", zorder=3, label="goal")
        axes.set_aspect("equal", adjustable="datalim")
        axes.set_facecolor("#F6F7F9")
        axes.spines[:].set_visible(False)

    grid = figure.add_gridspec(3, 3, height_ratios=[2, 1, 1], hspace=0.07, wspace=0.04)
    overview = figure.add_subplot(grid[0, :], xlabel="metres")
    plot_house(overview, len(nodes))
    badge = {"boxstyle": "circle,pad=0.2", "fc": TOURIST_COLOUR, "ec": "white"}
    for turn, belief in enumerate(beliefs):
        node, next_node = nodes[turn : turn + 2]
        if node not in (*nodes[:turn], trace["goal"]):
            overview.annotate(turn + 1, xy[node], ha="center", va="center", color="white", bbox=badge)
        axes = figure.add_subplot(grid[3 + turn], xticks=[], yticks=[])
        plot_house(axes, turn)
        axes.scatter(*xy[is_visible].T, 420 * belief[is_visible], COLOURS[4], lw=0, zorder=2, label="Guide's belief")
        axes.plot(*xy[node], "o", color=TOURIST_COLOUR, ms=8, mec="white", zorder=4, label="Tourist")
        axes.annotate("", xy[next_node], xy[node], arrowprops={"arrowstyle": "-|>", "color": TOURIST_COLOUR})
        axes.dataLim.set_points(np.array([close_up.min(0) - MARGIN_METRES, close_up.max(0) + MARGIN_METRES]))
        axes.set_title(f"Turn {turn + 1}", loc="left", weight="bold")
        axes.set_title(f"belief in the true node: {belief[node]:.0%}", loc="right", size=9, color=GREY)
        axes.set_xlabel("Tourist: {:.22}\n  Guide: {:.22}".format(*trace["words"][turn]), family="monospace")
    title = "The Guide has the map and the goal, and must infer where the Tourist is"
    overview.legend(*axes.get_legend_handles_labels(), title=title, ncols=5, loc=(0, 1), labelspacing=1.2)


def draw_episode(run: Run, directory: Path) -> str:
    figure = make_figure(8.2, 8)
    plot_episode(figure, run.arrays)
    metres = run.arrays["metres_left"]
    caption = (
        f"Episode {escape_markdown(run.arrays['episode'])}, with the start unknown: the Tourist begins {metres[0]:.1f}"
        f" m from the goal and ends {metres[-1]:.1f} m from it. Above, the floors that it visits; below, the first"
        " turns. A disc's area is the Guide's belief after the Tourist's message, and the arrow is the next move. The"
        " episode is selected by its shape alone: on one floor, 5 hops long, with its ends far apart."
    )
    return save_figure(figure, directory / "navigation-episode", "An episode", caption, [run], "Val-unseen; one seed.")


def format_dialog_table(run: Run) -> str:
    """Table 5. Traces of release 0.2.0 have neither the game's name nor the humans' dialog."""
    metres = run.arrays["metres_left"]
    header = ["turn", "our Tourist", "our Guide", "GP after the move"]
    rows = [[turn, *texts, f"{metres[0] - metres[turn]:.2f}"] for turn, texts in enumerate(run.arrays["words"], 1)]
    caption = (
        f"The Guide is not told the start, and leads to the goal region, {metres[0]:.2f} m away. GP is goal progress in"
        " metres since the game's start."
    )
    if humans := [[escape_markdown(text), progress] for text, progress in run.arrays.get("humans", [])]:
        rows = [(ours or [""] * 4) + (theirs or [""] * 2) for ours, theirs in zip_longest(rows, humans)]
        header += ["the humans", "their GP"]
        caption += " The humans' dialog is from your copy of CVDN, under its terms; its lines do not keep our turns."
    if game := [*run.arrays.get("game", [])]:
        caption = "Game {1} in {0}. ".format(*map(escape_markdown, game)) + caption
    if game == [*map(str, traces.PAPER_GAME)]:
        caption += " It is the paper's game, where GP reaches 23.82 for its agents, 13.3 for RMM and 29.05 for humans."
    table = format_markdown_table(header, rows)
    return "\n\n".join(["## Table 5: a CVDN dialog", caption, table, format_footnote([run])])
