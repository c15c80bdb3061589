"""The gridworld paper's Figures 2 to 6. `runs` maps a row's name to its run, and may lack any row."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import gridworld
from emnav_suite.analysis.protocol import replay_episode
from emnav_suite.report.plotting import COLOURS, GREY, get_style, make_figure, plot_seeds, save_figure
from emnav_suite.runs.loading import Run

Y_LABELS = {"return": "mean return so far", "reward": "normalised reward", "asks": "asks per episode"}
MAX_FRAMES = 12  # the paper's episode has 11 steps


def plot_placeholder(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", color=GREY)
    axes.set_axis_off()


class Curves(NamedTuple):
    """A measure over training episodes, as in the paper."""

    measure: str
    labels: dict  # by row name

    def plot(self, axes: Axes, runs: dict) -> None:
        for index, (name, label) in enumerate(self.labels.items()):
            if name in runs:
                metrics = runs[name].metrics
                curves = metrics["curves"]
                seeds = np.transpose((curves["training"] | {"return": curves["running_return"]})[self.measure])
                steps = np.divide(curves["steps"], 1e6)
                plot_seeds(axes, steps, seeds, index, label, lw=2)
                axes.plot(steps, seeds[metrics["best_seed"]], **get_style(index), ms=0, lw=0.9)
        axes.set(xlabel="training steps (millions)", ylabel=Y_LABELS[self.measure], xlim=0)
        axes.set_ylim(-0.03, None if self.measure == "asks" else 1.03)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, columnspacing=0.8)


class Heatmap(NamedTuple):
    """The best pair's p(outcome | given)."""

    outcome: str
    given: str
    labels: dict  # one row name and its label

    def plot(self, axes: Axes, runs: dict) -> None:
        [(name, label)] = self.labels.items()
        scores = runs[name].scores
        title = f"p({self.outcome} | {self.given})"
        axes.set_title(f"{label}\n{title}".strip())
        if not scores["heatmaps"]:
            return plot_placeholder(axes, "episodes.json is\nmissing or damaged")
        heatmap = scores["heatmaps"][scores["best_seed"]][title]
        if not heatmap:
            return plot_placeholder(axes, f"no {self.given} in the\nbest pair's episodes")
        symbols = [*map(str, range(scores["settings"]["vocab"]))]
        actions = dict.fromkeys([*gridworld.ACTIONS, *(key for row in heatmap.values() for key in row)])
        rows = symbols if self.given == "message" else [*heatmap]
        columns = symbols if self.outcome == "message" else [*actions]
        # A message that is never sent has no distribution, so its row is blank.
        probs = np.array([[heatmap[r].get(c, 0) if r in heatmap else np.nan for c in columns] for r in rows])
        axes.imshow(probs, "cividis", vmin=0, vmax=1, aspect="auto")
        for (row, column), p in np.ndenumerate(probs):
            if p > 0:
                axes.text(column, row, f"{p:.2f}", ha="center", va="center", color="black" if p > 0.5 else "white")
        axes.set_xticks(range(len(columns)), columns)
        axes.set_yticks(range(len(rows)), rows, family="monospace")
        axes.set(xlabel=self.outcome, ylabel=self.given)


def make_channel_panels(name: str, baseline: str) -> list:
    labels = {name: "messages", baseline: "no channel"}
    heatmaps = [Heatmap("action", given, {name: ""}) for given in ("message", "observation")]
    return [Curves("return", labels), Curves("reward", labels), *heatmaps]


def make_memory_panels(name: str) -> list:
    memory = {f"{name}-memory": "memory"}
    no_memory = {name: "no memory"}
    heatmaps = [Heatmap("message", "next decision point", labels) for labels in (memory, no_memory)]
    return [Curves("reward", memory | no_memory), Heatmap("action", "message", memory), *heatmaps]


def make_request_panels(name: str, *passive: str) -> list:
    labels = {name: "active"}
    heatmaps = [Heatmap("action", given, {name: ""}) for given in ("ask", "observation")]
    return [Curves("reward", labels | dict.fromkeys(passive, "passive")), Curves("asks", labels), *heatmaps]


BLIND = "No visibility"
SIGHTED = "Partial visibility"
HEADINGS = {
    2: "agents without memory in the T-maze",
    3: "with and without memory",
    4: "one episode of an active listener with partial visibility",
    5: "an active listener without memory",
    6: "an active listener with memory",
}
PANELS = {
    2: {BLIND: make_channel_panels("passive-blind", "silent-blind"), SIGHTED: make_channel_panels("passive", "silent")},
    3: {"T-maze": make_memory_panels("passive"), "Dead-ends": make_memory_panels("deadends")},
    5: {BLIND: make_request_panels("active-blind", "passive-blind"), SIGHTED: make_request_panels("active", "passive")},
    6: {
        BLIND: make_request_panels("active-blind-memory"),
        SIGHTED: make_request_panels("active-memory", "passive-memory"),
    },
}
KEY = "Thick line and band: mean ± SEM. Thin line and heatmaps: the best pair."


def save_numbered_figure(figure: Figure, directory: Path, number: int, caption: str, runs: list[Run]) -> str:
    """Each recipe and each edited script has its own files. The default recipe's have no suffix."""
    script = runs[0].spec.script
    recipe = script.name if script else runs[0].settings["recipe"]
    stem = directory / f"gridworld-figure-{number}"
    if recipe != "improved":
        stem = Path(f"{stem}-{recipe}")
    heading = f"Gridworld Figure {number}: {HEADINGS[number]}"
    return save_figure(figure, stem, heading, caption, runs, KEY if number in PANELS else "")


def draw_panels(number: int, runs: dict, directory: Path) -> str:
    names = dict.fromkeys(name for row in PANELS[number].values() for panel in row for name in panel.labels)
    drawn_runs = [runs[name] for name in names if name in runs]
    missing = ", ".join(f"`{name}`" for name in names if name not in runs)
    if not drawn_runs:
        return f"### Gridworld Figure {number}\n\nNot drawn: its runs are missing ({missing})."
    figure = make_figure(12.5, 6.4)
    for subfigure, (title, panels) in zip(figure.subfigures(2), PANELS[number].items(), strict=True):
        subfigure.suptitle(title, x=0.01, ha="left", weight="bold")
        for axes, panel in zip(subfigure.subplots(1, 4), panels, strict=True):
            if panel.labels.keys() & runs:
                panel.plot(axes, runs)
            else:
                plot_placeholder(axes, "the run is missing")

    caption = (
        f"{KEY} Curves are over training episodes, exploration included. Heatmaps are over greedy episodes after"
        " training, from 0 (dark) to 1 (bright); a blank row is a message that is never used. An observation is the"
        " three cells ahead (`#` wall, `.` floor, `G` goal), and a decision point is named by the turn taken there."
    )
    if any(run.settings["temperature"] and run.settings["channel"] == "none" for run in drawn_runs):
        caption += " Softmax exploration finds goals by chance, so a pair with no channel scores above the paper's."
    if any(run.settings.get("free_messages") and run.settings["channel"] == "active" for run in drawn_runs):
        caption += " An active listener also gets free messages early on, so the curves do not show who learns faster."
    if missing:
        caption += f" Missing runs: {missing}."
    return save_numbered_figure(figure, directory, number, caption, drawn_runs)


def plot_episode(figure: Any, env: gridworld.MazeEnv, episode: dict) -> None:
    """Draw the speaker's map at each step, or at MAX_FRAMES evenly spaced steps of a longer episode."""
    states = replay_episode(env, episode)
    steps = np.linspace(0, len(states) - 1, min(len(states), MAX_FRAMES)).round().astype(int)
    for index, t in enumerate(steps, 1):
        axes = figure.add_subplot(2, MAX_FRAMES // 2, index, xticks=[], yticks=[])
        walls, listener, goal = env.maps[states[t]].numpy()[:3]
        [(row, column)] = np.argwhere(listener)
        axes.imshow(walls, "binary")
        axes.plot(column, row, "^", color=COLOURS[2], ms=11)
        axes.plot(*np.nonzero(goal.T), "*", color=COLOURS[0], ms=14)
        axes.add_patch(Rectangle((column - 1.5, row - 1.5), 3, 1, fill=False, edgecolor=COLOURS[4], lw=2))
        message = str(episode["messages"][t]).lower()
        axes.set_title(
            f"step {t + 1} of {len(states)}\nmessage: {message}\naction: {episode['actions'][t]}", loc="left"
        )


def draw_episode(runs: dict, directory: Path) -> str:
    """Figure 4. The last goal is the one in the paper's figure, at the bottom right."""
    not_drawn = "### Gridworld Figure 4\n\nNot drawn: "
    if "active" not in runs:
        return not_drawn + "its run is missing (`active`)."
    scores = runs["active"].scores
    if not scores["episodes"]:
        return not_drawn + "episodes.json is missing or damaged, or an edited script's, which `plot --script` draws."
    figure = make_figure(11, 5.8)
    env = gridworld.MazeEnv(scores["maze"], scores["settings"]["view"])
    plot_episode(figure, env, scores["episodes"][scores["best_seed"]][-1])
    caption = (
        "The best pair's greedy episode. Each frame is the speaker's map, rotated so that the listener (triangle) faces"
        " up. The star is the goal, the box is what the listener sees, and the message is what it receives before it"
        " acts; `stay` asks for one. In the paper's figure the listener takes 11 steps, and asks at two junctions."
    )
    return save_numbered_figure(figure, directory, 4, caption, [runs["active"]])


def draw_figures(runs: dict, directory: Path) -> str:
    """Write the figures into `directory`, and return their markdown for a report that is beside it."""
    return "\n\n".join(
        draw_panels(n, runs, directory) if n in PANELS else draw_episode(runs, directory) for n in HEADINGS
    )
