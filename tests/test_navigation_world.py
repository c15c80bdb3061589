"""emnav.py's houses, features, channels and metrics, against networkx and hand-worked cases."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import torch
from navigation_helpers import build_houses, make_agents, make_batch, make_nav_graph, make_random_house

import emnav
from emnav import GUIDE, TOURIST


@pytest.mark.parametrize("seed", range(4))
def test_routes_are_those_of_networkx(seed):
    nav_graph, house = make_random_house(seed, 30 + 25 * seed)
    ids = nav_graph.viewpoint_ids
    for goal in range(0, len(ids), 7):
        lengths, routes = nx.single_source_dijkstra(nav_graph.graph, ids[goal])
        for node, viewpoint in enumerate(ids):
            assert ids[house.next_node[node, house.optimal_action[goal, node]]] == routes[viewpoint][-2:][0]
            assert house.hop_count[goal, node] == len(routes[viewpoint]) - 1
            assert nav_graph.get_distance(viewpoint, ids[goal]) == pytest.approx(lengths[viewpoint])


def test_action_features_are_the_view_that_faces_the_neighbour():
    xyz = {"o": (0, 0, 0), "north": (0, 2, 0), "east": (2, 0, 0), "up west": (-2, 0, 1), "down south": (0, -1, -3)}
    nav_graph = make_nav_graph(xyz, [("o", name) for name in list(xyz)[1:]])
    house = emnav.build_house(nav_graph, torch.arange(36.0)[None, :, None].expand(5, 36, 64))
    assert house.action_features[TOURIST, 0, 1:, 0].tolist() == [12, 15, 33, 6]


def test_routes_cross_an_edge_of_length_zero_and_never_join_components():
    xyz = {"a": (0, 0, 0), "b": (0, 0, 0), "c": (0, 2, 0), "d": (9, 0, 0), "e": (9, 1, 0)}
    house = emnav.build_house(make_nav_graph(xyz, ["ab", "bc", "ac", "de"]), torch.zeros(5, 36, 64))
    assert house.hop_count[:3].tolist() == [[0, 1, 1, -1, -1], [1, 0, 1, -1, -1], [1, 1, 0, -1, -1]]


def test_generated_houses_have_matterports_proportions():
    """Matterport3D has a mean degree of 4.07 and a mean edge of 2.27 m."""
    rng = np.random.default_rng(1)
    graphs = [emnav.generate_nav_graph(rng, node_count).graph for node_count in range(30, 300, 20)]
    assert all(nx.is_connected(graph) and not nx.number_of_selfloops(graph) for graph in graphs)
    assert np.mean([degree for graph in graphs for _, degree in graph.degree]) == pytest.approx(4.07, abs=0.3)
    assert np.mean([w for graph in graphs for *_, w in graph.edges(data="weight")]) == pytest.approx(2.27, abs=0.2)


def test_r2r_trains_on_pairs_four_to_six_hops_apart_in_training_houses():
    torch.manual_seed(0)
    data = emnav.generate_data(2, "r2r", "same")
    stage = emnav.get_stages(emnav.configure(navigation_batch=100))[-1]
    [(weights, *_)] = emnav.get_house_inputs(stage, data, build_houses(data))
    [scan] = data.training_scans
    graph = nx.convert_node_labels_to_integers(data.nav_graphs[scan].graph)
    batch = emnav.sample_batch(weights, stage)
    pairs = zip(batch.starts.tolist(), batch.goals.repeat_interleave(20).tolist(), strict=True)
    assert {len(nx.dijkstra_path(graph, *pair)) - 1 for pair in pairs} == {4, 5, 6}
    assert scan not in {episode.scan for episode in data.episodes["val_unseen"]}


def test_generated_episodes_do_not_depend_on_the_order_of_networkxs_routes(monkeypatch):
    expected = emnav.generate_data(2, "cvdn", "same").episodes
    find_routes = nx.single_source_dijkstra_path
    monkeypatch.setattr(nx, "single_source_dijkstra_path", lambda *args: dict(reversed(find_routes(*args).items())))
    assert emnav.generate_data(2, "cvdn", "same").episodes == expected


def test_different_views_are_uncorrelated_but_linearly_predictable():
    same, different = (emnav.generate_data(6, "r2r", views) for views in ("same", "different"))
    assert same.episodes == different.episodes
    assert torch.equal(*build_houses(same)["generated0"].views)
    tourist, guide = torch.cat([house.views.flatten(1, 2) for house in build_houses(different).values()], 1)
    assert abs(torch.cosine_similarity(tourist, guide).mean()) < 0.1
    assert (tourist - guide @ torch.linalg.lstsq(guide, tourist).solution).var() < 0.97 * tourist.var()


@pytest.mark.parametrize("width", [1, 20, 200])
def test_whitening_gives_unit_covariance_and_ignores_unseen_houses(width):
    rng = np.random.default_rng(0)
    data = emnav.generate_data(5, "r2r", "same")
    scales = rng.lognormal(0, 3, width + 1) * (np.arange(width + 1) > 0)  # and one constant feature
    mix = rng.normal(size=(64, width + 1))
    panoramas = data.features[0].read_panoramas()
    rows = [(*key, (np.maximum(views @ mix, 0) * scales).astype("f4")) for *key, views in panoramas]
    mean, axes = emnav.fit_whitening(data, emnav.Features("", rows.__iter__))
    pooled = torch.tensor(np.stack([views.mean(0) for scan, _, views in rows if scan != "generated0"]))
    covariance = (3 * (pooled - mean) @ axes).T.cov()
    assert torch.allclose(covariance, torch.diag((torch.arange(64) < width).float()), atol=1e-2)

    shifted = [(scan, viewpoint, views + 100 * (scan == "generated0")) for scan, viewpoint, views in rows]
    assert all(map(torch.equal, (mean, axes), emnav.fit_whitening(data, emnav.Features("", shifted.__iter__))))


def test_channels_mute_one_agent_or_deliver_another_episodes_message():
    symbols = torch.arange(7)[:, None].expand(7, 3)
    silence = torch.full((7, 3), 26)
    for name, muted, other in [("mute-tourist", TOURIST, GUIDE), ("mute-guide", GUIDE, TOURIST)]:
        channel = emnav.CHANNELS[name]
        assert torch.equal(channel(muted, symbols, 26), silence) and torch.equal(channel(other, symbols, 26), symbols)
    received = emnav.scramble_messages(GUIDE, symbols, 26)
    assert (received != symbols).all() and torch.equal(received.sort(0).values, symbols)
    assert torch.equal(emnav.scramble_messages(GUIDE, symbols[:1], 26), silence[:1])


def test_tourist_that_follows_networkxs_route_always_succeeds(monkeypatch):
    agents = make_agents(length=1)
    data = emnav.generate_data(3, "r2r", "same")
    episodes = data.episodes["val_unseen"]
    nav_graph = data.nav_graphs["generated0"]

    def act(self, nodes):
        actions = []
        for node, episode in zip(nodes, episodes, strict=True):
            viewpoint = nx.dijkstra_path(nav_graph.graph, nav_graph.viewpoint_ids[node], episode.goal)[:2][-1]
            actions.append(self.house.next_node[node].tolist().index(nav_graph.viewpoint_to_index[viewpoint]))
        return emnav.ListenerOutput(torch.tensor(actions), None, None)

    monkeypatch.setattr(emnav.Tourist, "act", act)
    metrics, _ = emnav.Evaluator(agents, data, build_houses(data), agents.settings).evaluate("val_unseen", "known")
    assert (metrics["SR"], metrics["SPL"], metrics["NE"]) == pytest.approx((100, 100, 0))


def test_dialog_frequency_and_message_length_are_counted_until_arrival(monkeypatch):
    def make_step(dialog_mask, *symbols):
        message = SimpleNamespace(symbols=torch.tensor(symbols))
        return emnav.RolloutStep(None, None, torch.tensor(dialog_mask), message, None, message)

    steps = [
        make_step([True, True], [1, 9], [1, 2]),
        make_step([True, False], [1, 2], [9, 9]),
        make_step([True, True], [9, 9], [3, 9]),
    ]
    rollout = emnav.Rollout(steps, torch.tensor([[0, 5, 0, 0], [1, 2, 3, 5]]), torch.zeros(2, 4), None)
    data = emnav.generate_data(2, "r2r", "same")
    episodes = data.episodes["val_unseen"][:2]
    batches = [(episodes, make_batch([0, 1], [5, 5]), rollout)]
    monkeypatch.setattr(emnav.Evaluator, "rollout_episodes", lambda *_: batches)
    metrics, _ = emnav.Evaluator(None, data, {}, emnav.Settings(vocab=9)).evaluate_navigation(episodes, "known")
    assert (metrics["dialog_frequency"], metrics["message_length"]) == (100 * (1 + 2) / (1 + 3), (1 + 2 + 1) / 3)


def test_metrics_of_hand_worked_trajectories():
    nav_graph = make_nav_graph({name: (2 * x, 0, 0) for x, name in enumerate("abcde")}, ["ab", "bc", "cd", "de"])
    episode = emnav.Episode(1, "house", "a", 0, "d", ("d", "e"), "d", 1, "a")

    def score(path, episode=episode):
        """Return TL, NE, SR, oracle SR, SPL and GP."""
        return list(emnav.compute_trajectory_metrics(episode, nav_graph, list(path)).values())

    assert score("abccde") == [8, 2, 100, 100, 75, 6]
    assert score("abc") == [4, 2, 100, 100, 100, 4]
    assert score("abcb") == [6, 4, 0, 100, 0, 2]
    assert [score(path, replace(episode, scored_end="a"))[4] for path in ("aa", "ab")] == [100, 0]


@pytest.mark.parametrize("seed", range(5))
def test_random_trajectories_score_as_networkx_measures_them(seed):
    rng = np.random.default_rng(seed)
    nav_graph, _ = make_random_house(seed)
    graph = nav_graph.graph
    for id in range(20):
        episode = emnav.generate_episode(rng, id, "house", nav_graph, "r2r")
        path = nx.dijkstra_path(graph, episode.start, episode.goal)[: rng.integers(1, 8)]
        for _ in range(rng.integers(4)):
            path.append(rng.choice([path[-1], *graph[path[-1]]]))
        distances = nx.single_source_dijkstra_path_length(graph, episode.goal)
        length = nx.path_weight(graph, [viewpoint for viewpoint, _ in itertools.groupby(path)], "weight")
        shortest = distances[path[0]]
        error = distances[path[-1]]
        expected = {"TL": length, "NE": error, "SR": 100 * (error < 3), "GP": shortest - error}
        expected["oracle_SR"] = 100 * (min(map(distances.get, path)) < 3)
        expected["SPL"] = expected["SR"] * shortest / max(shortest, length)
        assert emnav.compute_trajectory_metrics(episode, nav_graph, path) == pytest.approx(expected)


def test_cvdn_scores_against_the_trusted_path_and_starts_a_game_at_its_history():
    record = {"inst_idx": 1, "game_idx": 2, "scan": "s", "start_pano": {"pano": "a", "heading": 0}, "end_panos": ["z"]}
    record |= {"planner_path": ["a", "b"]}
    on_path = emnav.parse_episode(record | {"player_path": ["a", "b", "c"], "nav_history": ["h", "a"]}, "cvdn")
    off_path = emnav.parse_episode(record | {"player_path": ["a", "d"], "nav_history": []}, "cvdn")
    assert (on_path.scored_end, on_path.game_start, off_path.scored_end, off_path.game_start) == ("c", "h", "b", "a")
