"""The gridworld's figures, and the saving of any figure."""

import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gridworld
from emnav_suite.experiments.gridworld import COLUMNS
from emnav_suite.report import gridworld_figures
from emnav_suite.report.plotting import make_figure, plot_seeds, save_figure
from emnav_suite.runs.loading import Run, read_run
from emnav_suite.runs.spec import RunSpec, Script


@pytest.fixture
def active_run(tmp_path):
    gridworld.train(gridworld.Settings(channel="active", preset="smoke", seeds=1), tmp_path / "active")
    return read_run(tmp_path / "active")


def get_band_limits(axes, x):
    vertices = axes.collections[0].get_paths()[0].vertices
    return np.unique(vertices[vertices[:, 0] == x, 1])


def test_steps_to_optimal_column_shows_minimum_and_median():
    assert COLUMNS["steps to optimal"].show([2e6, 1e6, 3e6, math.inf]) == "1.00M / 3.00M"


def test_curves_show_mean_standard_error_and_best_pair():
    curves = {"steps": [1e6, 2e6], "training": {"reward": [[0.0, 0.0, 0.3], [0.2, 0.8, 0.5]]}, "running_return": []}
    axes = make_figure(3, 3).subplots()
    runs = {"a": SimpleNamespace(metrics={"curves": curves, "best_seed": 1})}
    gridworld_figures.Curves("reward", {"a": "a", "b": "b"}).plot(axes, runs)
    assert np.allclose([line.get_ydata() for line in axes.lines], [[0.1, 0.5], [0.0, 0.8]])
    assert np.allclose(get_band_limits(axes, 2), [0.5 - 0.3 / 3**0.5, 0.5 + 0.3 / 3**0.5])


def test_plot_seeds_omits_missing_values_and_keeps_underscore_label():
    axes = make_figure(3, 3).subplots()
    plot_seeds(axes, [1, 2], [[1, 2], [1, 6], [1, math.nan]], 0, "_my_idea")
    assert get_band_limits(axes, 2) == pytest.approx([2, 6])
    assert [label.strip() for label in axes.get_legend_handles_labels()[1]] == ["_my_idea"]


def test_heatmap_shows_best_pairs_probabilities_under_their_labels():
    heatmaps = [{}, {"p(action | message)": {"3": {"left": 0.75, "up": 0.25}}}]
    axes = make_figure(3, 3).subplots()
    scores = {"heatmaps": heatmaps, "best_seed": 1, "settings": {"vocab": 5}}
    gridworld_figures.Heatmap("action", "message", {"a": ""}).plot(axes, {"a": SimpleNamespace(scores=scores)})
    rows, columns = ([label.get_text() for label in axis.get_ticklabels()] for axis in (axes.yaxis, axes.xaxis))
    image = axes.images[0].get_array()
    cells = {(rows[row], columns[column]): image[row, column] for row, column in zip(*image.nonzero(), strict=True)}
    assert cells == {("3", "left"): 0.75, ("3", "up"): 0.25}
    assert image.mask.all(1).tolist() == [True, True, True, False, True]


def test_draw_figures_marks_untrained_and_missing_runs(active_run, tmp_path):
    text = gridworld_figures.draw_figures({"active": active_run}, tmp_path / "figures")
    links = dict(re.findall(r"!\[Gridworld Figure (\d).*\]\((.*)\)", text))
    assert links == {"4": "figures/gridworld-figure-4.png", "5": "figures/gridworld-figure-5.png"}
    assert all((tmp_path / link).read_bytes().startswith(b"\x89PNG") for link in links.values())
    assert text.count("**Untrained") == 2
    assert "Missing runs: `active-blind`, `passive-blind`, `passive`." in text
    assert "Figure 6\n\nNot drawn" in text


def test_draw_episode_gives_script_its_own_file(active_run, tmp_path):
    active_run.spec = replace(active_run.spec, script=Script("idea [2].v1", "gridworld", gridworld.CODE_HASH))
    text = gridworld_figures.draw_episode({"active": active_run}, tmp_path / "figures")
    assert "(figures/gridworld-figure-4-idea%20%5B2%5D.v1.png)" in text
    assert (tmp_path / "figures" / "gridworld-figure-4-idea [2].v1.png").exists()


def test_draw_episode_reports_corrupt_episodes_file(active_run, tmp_path):
    (active_run.directory / "episodes.json").write_text("[")
    assert "episodes.json is missing or damaged" in gridworld_figures.draw_episode({"active": active_run}, tmp_path)
    assert not active_run.get_values(COLUMNS["look-ahead"])
    assert active_run.get_values(COLUMNS["asks"])


def test_save_figure_keeps_user_text_literal(tmp_path):
    figure = make_figure(12, 2)
    data_label = r"features from $\nonsense^^$.tsv"
    spec = RunSpec("emnav", {})
    run = Run(Path("run"), spec, {"settings": spec.settings, "data": data_label}, None)
    text = save_figure(figure, tmp_path / "my figures" / "a", "A", "B", [run])
    assert data_label in figure.get_supxlabel()
    assert "![A](my%20figures/a.png)" in text
    assert r"\$\\nonsense" in text
