"""The navigation figures that are curves over seeds: learning, Figures 3 and 5, and channel noise."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from emnav import TOURIST
from emnav_suite.analysis import traces
from emnav_suite.analysis.language_metrics import compute_entropy
from emnav_suite.analysis.statistics import format_mean_and_error
from emnav_suite.experiments.navigation import EXPERIMENTS, MOVEMENT
from emnav_suite.report.plotting import GREY, add_legend, align_curves, make_figure, plot_seeds, save_figure
from emnav_suite.report.tables import get_recipe_label
from emnav_suite.runs.loading import read_suite_metadata

OBSERVATION_DISTANCES = ("raw features, Euclidean", "raw features, cosine", "learned features, cosine")
MESSAGE_SCOPES = ("the Tourist's message", "the whole history")
KEY = "Val-unseen; mean ± SEM where there are several seeds."


def join_runs(runs_by_recipe: dict) -> list:
    return [*itertools.chain(*runs_by_recipe.values())]


def stack_arrays(runs: list, name: str) -> np.ndarray:
    return np.stack([run.arrays[name] for run in runs])


def draw_learning_curves(runs_by_recipe: dict, directory: Path) -> str:
    curves = {run: read_suite_metadata(run.directory)["learning"] for run in join_runs(runs_by_recipe)}
    recipes = [recipe for recipe, runs in runs_by_recipe.items() if any(map(curves.get, runs))]
    if not recipes:
        return ""
    figure = make_figure(4.5 * len(recipes), 3.6)
    for axes, recipe in zip(figure.subplots(1, len(recipes), squeeze=False)[0], recipes, strict=True):
        runs = runs_by_recipe[recipe]
        updates, seeds = align_curves([{int(key): value for key, value in curves[run].items()} for run in runs])
        # Interpolating would show a gain in the stage before the one that causes it.
        plot_seeds(axes, updates, seeds, 0, "", drawstyle="steps-post")
        stage_end = 0
        for stage, curve in runs[0].metrics["curves"].items():
            stage_end += len(curve)
            axes.axvline(stage_end, color=GREY, lw=0.6)
            if len(curve) > updates[-1] / 4:
                axes.text(stage_end - len(curve) / 2, 104, stage, ha="center", color=GREY)
        axes.set(title=get_recipe_label(recipe), xlabel="updates", ylabel="SR (%)", ylim=(0, 112))
    caption = (
        "SR with the start known, on a quarter of R2R's val-unseen episodes. Vertical lines end the stages. No action"
        " is trained before the movement stage, and no setting or checkpoint is selected by this curve."
    )
    runs = [*filter(curves.get, curves)]
    return save_figure(figure, directory / "navigation-learning", "Learning to navigate", caption, runs, KEY)


def plot_tasks(x: Sequence, scores_by_recipe: dict, x_label: str) -> Figure:
    """A panel for each of SR and SPL. Each recipe's scores are (seeds, tasks, scores, x)."""
    figure = make_figure(9, 4.2)
    for score, axes in enumerate(figure.subplots(1, 2)):
        for index, (recipe, (task, name)) in enumerate(itertools.product(scores_by_recipe, enumerate(traces.TASKS))):
            plot_seeds(axes, x, scores_by_recipe[recipe][:, task, score], index, f"{get_recipe_label(recipe)}: {name}")
        axes.set(xlabel=x_label, xticks=x, ylabel=f"{traces.SCORES[score]} (%)")
    add_legend(figure, axes)
    return figure


def draw_scores_by_hops(runs_by_recipe: dict, directory: Path) -> str:
    scores = {recipe: stack_arrays(runs, "by_hops") for recipe, runs in runs_by_recipe.items()}
    figure = plot_tasks(traces.HOPS, scores, "hops from start to goal")
    caption = (
        f"The axes span the scores, not 0 to 100. {MOVEMENT} Each point is up to {traces.PAIRS_PER_HOUSE} pairs from"
        " each house. An episode has 10 turns, so 10 hops leave none to spare. In the paper both tasks decline."
    )
    heading = "Figure 3a: distance to the goal"
    return save_figure(figure, directory / "navigation-figure-3a", heading, caption, join_runs(runs_by_recipe), KEY)


def draw_scores_by_vocabulary(rows: dict, directory: Path) -> str:
    """`rows` is keyed by row name and recipe."""
    heading = "Figure 3b: vocabulary size"
    columns = EXPERIMENTS["vocabulary"].columns
    runs = {key: row.runs for key, row in rows.items() if row.get_values(columns["movement SR"])}
    if not runs:
        return f"### {heading}\n\nNot drawn: its runs are missing."
    names = [*dict.fromkeys(name for name, _ in runs)]
    shape = max(map(len, runs.values())), len(traces.TASKS), len(traces.SCORES), len(names)
    scores = {recipe: np.full(shape, math.nan) for _, recipe in runs}
    for (name, recipe), (i, task), (j, score) in itertools.product(
        runs, *map(enumerate, (traces.TASKS, traces.SCORES))
    ):
        values = rows[name, recipe].get_values(columns[f"{task} {score}"])
        scores[recipe][: len(values), i, j, names.index(name)] = values
    figure = plot_tasks([name.removeprefix("V=") for name in names], scores, "vocabulary size")
    caption = "With no symbols the Tourist walks at random. The paper finds no gain from more symbols."
    if len(runs) < len(rows):
        caption += " **Some runs are missing**; the table says which."
    return save_figure(figure, directory / "navigation-figure-3b", heading, caption, join_runs(runs), KEY)


def draw_similarity_by_turn(runs_by_recipe: dict, directory: Path) -> str:
    figure = make_figure(10, 4.4)
    for distance, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        axes.axhline(0, color=GREY, lw=0.6)
        for index, (recipe, (scope, name)) in enumerate(itertools.product(runs_by_recipe, enumerate(MESSAGE_SCOPES))):
            seeds = [run.similarity[distance, scope] for run in runs_by_recipe[recipe]]
            turns = range(1, len(seeds[0]) + 1)
            plot_seeds(axes, turns, seeds, index, f"{get_recipe_label(recipe)}: {name}")
        axes.set(title=OBSERVATION_DISTANCES[distance], xlabel="turn", xticks=turns, ylabel="topographic similarity ρ")
        axes.label_outer()
    add_legend(figure, axes)
    caption = (
        "The Tourist stands still, and both agents speak. ρ is Spearman's correlation between the distance of two"
        " observations and the edit distance of their messages. Raw features stand in for the paper's pixels (left) and"
        " ResNet features (middle), where it reports about 0.01. It plots only the right panel, where histories rise"
        " and single messages fall. The learned features are the speaker's own input, so even an untrained speaker"
        " scores high on them; and our recipe's codebooks make its histories rise by construction."
    )
    heading = "Figure 5: topographic similarity by turn"
    return save_figure(figure, directory / "navigation-figure-5", heading, caption, join_runs(runs_by_recipe), KEY)


def draw_channel_robustness(runs: list, directory: Path) -> str:
    figure = make_figure(10.5, 3.7)
    entropy_axes, noise_axes, truncation_axes = figure.subplots(1, 3)
    messages = {"Tourist": stack_arrays(runs, "dialogs")[:, :, 0, TOURIST], "Guide": stack_arrays(runs, "instructions")}
    summaries = []
    for index, speaker in enumerate(messages):
        bits = np.apply_along_axis(compute_entropy, 1, messages[speaker])  # (seeds, positions)
        plot_seeds(entropy_axes, range(1, bits.shape[1] + 1), bits, index, speaker)
        summaries.append(f"{format_mean_and_error(list(bits.mean(1)))} bits from the {speaker}")
    max_bits = math.log2(runs[0].settings["vocab"])
    entropy_axes.axhline(max_bits, color=GREY, lw=0.8, label="uniform")
    entropy_axes.set(title="Symbols in use", xlabel="position in the message", ylabel="entropy (bits)", ylim=0)
    entropy_axes.legend()

    for axes, name, levels, title, x_label in (
        (noise_axes, "corrupted", traces.NOISE_PROBABILITIES, "Messages corrupted", "fraction of symbols replaced"),
        (truncation_axes, "cut_off", runs[0].arrays["symbols_kept"], "Messages truncated", "symbols kept"),
    ):
        for index, task in enumerate(("localisation", "first move")):
            plot_seeds(axes, levels, stack_arrays(runs, name)[:, index], index, task, clip_on=False)
        axes.set(title=title, xlabel=x_label, ylabel="accuracy (%)", ylim=(0, 100))
        axes.legend()
    caption = (
        f"A symbol has an entropy of {' and '.join(summaries)}, of {max_bits:.2f} possible. Localisation is from one"
        " message of the Tourist's. The first move is from one of the Guide's, who is told the position. A replaced"
        " symbol is drawn at random, and a truncated one becomes silence; the agents were trained on neither."
    )
    return save_figure(figure, directory / "navigation-language", "What is the language like?", caption, runs, KEY)
