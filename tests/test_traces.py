"""The arrays that are recorded for the navigation figures."""

import json
import math
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from navigation_helpers import RECIPES, build_houses, make_agents

import emnav
from emnav_suite.analysis import traces
from emnav_suite.report import examples
from emnav_suite.runs.loading import Run
from emnav_suite.runs.spec import RunSpec


def test_channels_truncate_and_corrupt_symbols():
    symbols = torch.zeros(2000, 4, dtype=torch.long)
    assert traces.make_truncating_channel(3)(emnav.GUIDE, symbols, 26)[0].tolist() == [0, 0, 0, 26]
    torch.manual_seed(0)
    received = traces.make_noisy_channel(0.25)(emnav.TOURIST, symbols, 26)
    assert received.max() == 25 and (received != 0).float().mean().item() == pytest.approx(0.25 * 25 / 26, abs=0.02)


@pytest.fixture(scope="module", params=RECIPES)
def evaluator(request):
    torch.manual_seed(0)
    agents = make_agents(recipe=request.param, preset="smoke", length=4, width=16)
    data = emnav.load_data(None, agents.settings)
    return emnav.Evaluator(agents, data, build_houses(data), agents.settings)


def test_traces_match_the_evaluator_and_the_graph(evaluator):
    arrays = traces.record_traces(evaluator)
    assert (
        arrays["corrupted"][0, 0]
        == arrays["cut_off"][0, -1]
        == pytest.approx(evaluator.evaluate_localisation("val_unseen"))
    )
    for hops in (1, 4):
        episodes = traces.sample_episodes_by_hops(evaluator, hops)
        graph = evaluator.data.nav_graphs[episodes[0].scan].graph
        assert {len(nx.dijkstra_path(graph, each.start, each.goal)) - 1 for each in episodes} == {hops}
        scores = evaluator.evaluate_navigation(episodes, "known")[0]
        assert arrays["by_hops"][1, :, hops - 1] == pytest.approx([scores["SR"], scores["SPL"]])


def test_traces_keep_episode_order_across_batches(evaluator):
    episodes = evaluator.data.validation[::-7] + evaluator.data.validation[1::7]
    starts = traces.collect_rollouts(
        evaluator, episodes, emnav.GameConfig(1, "known"), lambda _, rollout: {"at": rollout.nodes[:, 0]}
    )
    assert starts["at"].tolist() == [
        evaluator.data.nav_graphs[each.scan].viewpoint_to_index[each.start] for each in episodes
    ]


def test_observation_distances_rotate_views_by_heading(evaluator):
    data = evaluator.data
    views = next(data.features[0].read_panoramas())
    episode = emnav.Episode(0, views[0], views[1], 0, "", (), "", 0, "")
    distances = traces.compute_observation_distances(
        data, [episode, replace(episode, heading=math.pi / 2)], np.eye(2, dtype="f")
    )
    turned = [views[2][view // 12 * 12 + (view + 3) % 12] for view in range(36)]
    assert distances[:, 0, 1] == pytest.approx([np.linalg.norm(views[2] - turned), 0, 1], abs=1e-3)


def test_dialog_table_shows_human_progress_and_escaped_text(tmp_path):
    graph = nx.path_graph("abcd")
    xyz = {name: (x, 0, 0) for name, x in zip("abcd", (0, 1, 3, 7), strict=True)}
    lines = [
        {"nav_idx": 0, "role": "navigator", "message": "left | right?\n<b>"},
        {"nav_idx": 2, "role": "oracle", "message": "![go](on)"},
    ]
    parts = [
        {"game_idx": 5, "dialog_history": lines, "nav_history": ["b", "b", "a"], "player_path": ["a", "b", "c"]},
        {"game_idx": 5, "dialog_history": lines[:1], "nav_history": ["b"], "player_path": ["b", "a"]},
        {"game_idx": 6, "dialog_history": lines * 2},
    ]
    (tmp_path / "cvdn").mkdir()
    (tmp_path / "cvdn" / "val_unseen.json").write_text(json.dumps(parts))
    game = emnav.Episode(0, "house", "b", 0, "d", ("d",), "d", 5, "b")
    human_dialog_rows = np.array(traces.load_human_dialog(tmp_path, game, emnav.NavGraph(graph, xyz)))
    spec = RunSpec("emnav", {"dataset": "cvdn"})
    run = Run(tmp_path, spec, {"settings": spec.settings, "data": "houses"}, None)
    run.arrays = {"metres_left": [6, 4], "words": [["ab", "cd"]], "humans": human_dialog_rows}
    text = examples.format_dialog_table(run)
    assert [[cell.strip() for cell in line[2:-2].split(" | ")] for line in text.split("\n") if line[:1] == "|"][2:] == [
        ["1", "ab", "cd", "2.00", r"navigator: left \| right? \<b\>", "0.00"],
        ["", "", "", "", r"oracle: !\[go\](on)", "-1.00"],
        ["", "", "", "", "(the end of their walk)", "2.00"],
    ]
