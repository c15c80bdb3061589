"""The `plot` command, checked on the figure that it would write."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from cli_helpers import capture_cli_error

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.commands import plot
from emnav_suite.report import examples
from emnav_suite.runs.loading import read_run

FIXTURES = Path(__file__).parent / "fixtures"
LOG = "stage,update,loss,my_column\nfirst,1,{},\nfirst,2,2,\nsecond,1,{},7\n"


@pytest.fixture(scope="module")
def navigation_run(tmp_path_factory):
    """Its dialog has a silent turn, and it has fewer turns than the episode has panels."""
    directory = tmp_path_factory.mktemp("run")
    settings = emnav.configure(preset="smoke", length=3, width=16, turns=3, dialog="half")
    emnav.train(settings, emnav.load_data(None, settings), directory)
    return directory


@pytest.fixture
def capture_figure(monkeypatch):
    def run_plot(*argv):
        figures = []
        monkeypatch.setattr(plot, "write_figure", lambda figure, *_: figures.append(figure))
        assert main(["plot", *argv, "--out", "unused.png"]) == 0
        return figures[0]

    return run_plot


def copy_run(source, destination, log, code=None, **overrides):
    destination.mkdir()
    metrics = json.loads((source / "metrics.json").read_bytes())
    metrics["settings"] |= overrides
    metrics["chosen"] |= overrides
    metrics["code"] = code or metrics["code"]
    (destination / "metrics.json").write_text(json.dumps(metrics))
    (destination / "log.csv").write_bytes(log.encode())
    return destination


def get_axes(figure, title):
    [axes] = [axes for axes in figure.axes if axes.get_title() == title]
    return axes


def test_plot_averages_seeds_and_separates_settings_and_code(navigation_run, tmp_path, capture_figure):
    figure = capture_figure(
        copy_run(navigation_run, tmp_path / "a", LOG.format(1, 10)),
        copy_run(navigation_run, tmp_path / "b", LOG.format(3, 20), seed=1),
        copy_run(navigation_run, tmp_path / "c", LOG.format(5, 6), vocab=9),
        copy_run(navigation_run, tmp_path / "d", LOG.format(7, 8), code="0123456789"),
        tmp_path / "a",  # a run that is named twice is still one seed
    )
    axes = get_axes(figure, "loss")
    curves = {line.get_label().strip(): line.get_ydata().tolist() for line in axes.lines}
    assert curves == {"baseline": [2, 2, 15], "vocab=9": [5, 2, 6], "code 0123456789": [7, 2, 8]}
    band = axes.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == 3, 1]) == pytest.approx([10, 20])  # 15 ± 5
    assert get_axes(figure, "my_column").lines[0].get_ydata().tolist() == [None, None, 7]


def test_read_log_accepts_spreadsheet_output(tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(
        ("\ufeff" + LOG.replace("\n", ",\n").format(1, '"3"') + ",,,\n  \n\n").replace("\n", "\r\n").encode()
    )
    curves = plot.read_log(path)
    assert list(curves) == ["loss", "my_column"]
    assert curves["loss"] == {1: 1, 2: 2, 3: 3}


def test_plot_draws_navigation_episode_for_single_run(navigation_run, capture_figure):
    figure = capture_figure(navigation_run, "--column", "loss")
    labels = [axes.get_xlabel().split() for axes in figure.axes if axes.get_title("left").startswith("Turn")]
    assert [len(words) for words in labels] == [4, 2, 4]  # both speakers' names, each with a message or none
    assert len(get_axes(figure, "loss").lines[0].get_xdata()) == 7


def test_plot_draws_gridworld_episode_on_users_maze(tmp_path, capture_figure):
    maze_path = tmp_path / "maze.txt"
    maze_path.write_text("G.G\n#.#\n#S#\n")
    metrics = gridworld.train(gridworld.Settings(preset="smoke", seeds=3, maze=maze_path), tmp_path / "run")
    maze_path.unlink()
    figure = capture_figure(tmp_path / "run")
    first_frame = next(axes for axes in figure.axes if axes.images)
    assert first_frame.images[0].get_array()[1:4, 1:4].tolist() == [[0, 0, 0], [1, 0, 1], [1, 0, 1]]
    expected = np.mean(metrics["curves"]["greedy"]["reward"], 1)
    assert get_axes(figure, "greedy_reward").lines[0].get_ydata().tolist() == pytest.approx(expected)
    assert get_axes(figure, "speaker_loss").lines[0].get_xdata()[-1] == 4096


def test_plot_uses_stored_curves_of_earlier_formats(capture_figure):
    runs = FIXTURES / "emnav-format1", FIXTURES / "emnav-format2-paper"
    lines = get_axes(capture_figure(*runs), "accuracy").lines
    for run, line in zip(runs, lines, strict=True):
        assert line.get_ydata().tolist() == sum(json.loads((run / "metrics.json").read_bytes())["curves"].values(), [])


def test_plot_writes_format_of_suffix(tmp_path):
    output_path = tmp_path / "new directory" / "curves.SVG"
    assert main(["plot", FIXTURES / "gridworld-format1", "--column", "reward", "--out", output_path]) == 0
    assert ElementTree.parse(output_path).getroot().tag.endswith("svg")


def test_plot_rejects_bad_input(navigation_run, tmp_path, capsys):
    def get_error(*argv, name="figure.png"):
        return capture_cli_error(capsys, main, "plot", *argv, "--out", tmp_path / name)

    assert "expected .png" in get_error(navigation_run, name="metrics.json")
    assert "one paper" in get_error(navigation_run, FIXTURES / "gridworld-format1")
    assert "move_loss" in get_error(navigation_run, "--column", "absent")
    assert "--script" in get_error(copy_run(navigation_run, tmp_path / "edited", LOG.format(1, 2), code="0123456789"))
    assert "log.csv" in get_error(copy_run(navigation_run, tmp_path / "semicolons", LOG.replace(",", ";")))
    assert not (tmp_path / "figure.png").exists()


def test_draw_episode_escapes_episode_id(navigation_run, tmp_path):
    run = read_run(navigation_run)
    run.arrays = plot.trace_example_episode(emnav.open_run(navigation_run)) | {"episode": np.array("<b>![a](b)\n# c")}
    assert r"Episode \<b\>!\[a\](b) # c, with" in examples.draw_episode(run, tmp_path)


def test_read_log_averages_rows_within_each_stage(tmp_path):
    path = tmp_path / "log.csv"
    rows = [f"first,{update},{update}" for update in range(1, 200)] + ["second,1,1000"]
    path.write_text("\n".join(["stage,update,loss", *rows]))
    assert plot.read_log(path)["loss"] == {x: x - 0.5 for x in range(2, 200, 2)} | {199: 199, 200: 1000}
