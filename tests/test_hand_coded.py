"""The hand-coded channel, against networkx, brute force and houses with a known answer."""

import networkx as nx
import numpy as np
import pytest
import torch
from cli_helpers import capture_cli_error
from navigation_helpers import build_houses

import emnav
from emnav import GUIDE, TOURIST
from emnav_suite.analysis import hand_coded


def make_rng():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="module")
def data():
    return emnav.load_data(None, emnav.configure(preset="smoke"))


@pytest.fixture(scope="module")
def houses(data):
    return build_houses(data)


@pytest.fixture(scope="module")
def unseen_scan(data):
    [scan] = {episode.scan for episode in data.episodes["val_unseen"]}
    return scan


def fit_baseline(data, houses, length, views="same"):
    return hand_coded.fit_baseline([houses[scan] for scan in data.training_scans], length, views, make_rng())


def test_fit_quantiser_makes_bins_equally_likely():
    features = torch.randn(260, 5, generator=make_rng()).exp()
    symbols = hand_coded.fit_quantiser(features, None, 3, 26, make_rng()).encode(features)
    assert [column.bincount().tolist() for column in symbols.T] == [[10] * 26] * 3


def test_codebook_has_capacity_of_learned_channel(data, houses, unseen_scan):
    house = houses[unseen_scan]
    codebook = fit_baseline(data, houses, 12).build_codebook(house)
    settings = emnav.configure()
    for messages in (codebook.tourist_messages, codebook.guide_messages):
        assert messages.shape[-1] == settings.length
        assert messages.unique().tolist() == list(range(settings.vocab))
    has_stop_symbol = (codebook.guide_messages == 0).any(-1) & house.action_mask
    assert has_stop_symbol.nonzero()[:, 1].tolist() == [emnav.STOP_ACTION] * len(has_stop_symbol)


def test_tourist_messages_are_invariant_to_rotation(data, houses, unseen_scan):
    baseline = fit_baseline(data, houses, 12)
    house = houses[unseen_scan]
    rotated = house._replace(views=house.views.unflatten(2, (3, 12)).roll(5, 3).flatten(2, 3))
    assert baseline.build_codebook(rotated).tourist_messages.equal(baseline.build_codebook(house).tourist_messages)


def test_evaluate_baseline_fits_only_training_houses(data, houses, monkeypatch):
    fitted_houses = []
    original_fit = hand_coded.fit_baseline

    def record_houses(training_houses, *args):
        fitted_houses.extend(training_houses)
        return original_fit(training_houses, *args)

    monkeypatch.setattr(hand_coded, "fit_baseline", record_houses)
    hand_coded.evaluate_baseline(data, houses, hand_coded.Settings(length=1))
    assert [id(house) for house in fitted_houses] == [id(houses[scan]) for scan in data.training_scans]


def test_predict_belief_matches_brute_force(data, houses, unseen_scan):
    house = houses[unseen_scan]
    codes = fit_baseline(data, houses, 1).build_codebook(house).guide_messages
    belief = torch.rand(26, len(codes), generator=make_rng())
    expected = np.zeros(belief.shape)
    for node, mask in enumerate(house.action_mask):
        for symbol in range(26):
            distances = abs(codes[node, mask, 0] - symbol)
            next_nodes = house.next_node[node, mask][distances == min(distances)].tolist()
            expected[symbol, next_nodes] += float(belief[symbol, node]) / len(next_nodes)
    actual = hand_coded.predict_belief(house, codes, belief, torch.arange(26)[:, None])
    assert np.allclose(actual, expected, atol=1e-5)


def test_unlimited_codebook_follows_shortest_paths_from_unknown_start(data, houses, unseen_scan):
    nav_graph = data.nav_graphs[unseen_scan]
    index = nav_graph.viewpoint_to_index
    house = houses[unseen_scan]
    episodes = data.episodes["val_unseen"]
    starts, goals = torch.tensor([(index[episode.start], index[episode.goal]) for episode in episodes]).T
    codebook = hand_coded.build_unlimited_codebook(house)
    trajectories = hand_coded.rollout_episodes(house, codebook, starts, goals, "unknown", make_rng())
    for episode, nodes in zip(episodes, trajectories, strict=True):
        route = nx.dijkstra_path(nav_graph.graph, episode.start, episode.goal)
        assert [nav_graph.viewpoint_ids[node] for node in nodes] == route + [episode.goal] * (11 - len(route))


def test_evaluate_baseline_needs_start_if_panoramas_are_identical(data, houses, unseen_scan):
    house = houses[unseen_scan]
    blank_houses = houses | {unseen_scan: house._replace(views=torch.zeros_like(house.views))}
    scores = hand_coded.evaluate_baseline(data, blank_houses, hand_coded.Settings())
    assert scores["one-turn"]["localisation"] == pytest.approx(100 / len(house.next_node))
    assert scores["val_unseen"]["SR"] == 100  # by dead reckoning
    assert scores["unknown-intact"]["SR"] < 50


def test_fit_quantiser_selects_axis_that_listener_can_predict():
    shared, speaker_only, listener_only, noise = torch.randn(4, 20_000, 1, generator=make_rng())
    features = torch.cat([9 * speaker_only, shared], 1)
    listener_features = torch.cat([3 * (shared + noise) + 5, listener_only], 1)
    quantiser = hand_coded.fit_quantiser(features, listener_features, 1, 2, make_rng())
    assert quantiser.axes[:, 0].abs().tolist() == pytest.approx([0, 1], abs=0.02)
    assert quantiser.residual_std.item() == pytest.approx(0.5**0.5, abs=0.02)  # half of the variance is noise
    probs = quantiser.compute_log_likelihood(torch.tensor([[0], [1]]), listener_features).exp()
    assert torch.allclose(probs.sum(0), torch.ones(1), atol=1e-4)
    is_confident = probs[1] > 0.8
    frequency = quantiser.encode(features)[is_confident].float().mean().item()
    assert frequency == pytest.approx(probs[1, is_confident].mean().item(), abs=0.02)


def test_canonical_axes_are_stable_if_correlations_are_tied():
    shared, speaker_only, listener_only = torch.randn(3, 500, 6, generator=make_rng())
    features = torch.cat([shared, speaker_only], 1)
    listener_features = torch.cat([shared, listener_only], 1)
    axes = hand_coded.compute_canonical_axes(features, listener_features)
    assert axes[6:, :6].abs().max() < 1e-4  # the first six axes are in the shared subspace
    # Repeating every row changes nothing but the rounding errors, and perhaps the signs.
    repeated_axes = hand_coded.compute_canonical_axes(features.repeat(2, 1), listener_features.repeat(2, 1))
    assert torch.allclose(axes.abs(), repeated_axes.abs(), atol=1e-3)


def test_codebook_uses_only_each_agents_own_features(unseen_scan):
    data = emnav.load_data(None, emnav.configure(preset="smoke", views="different"))
    houses = build_houses(data)
    baseline = fit_baseline(data, houses, 3, "different")
    house = houses[unseen_scan]

    def build_without_features_of(agent):
        views = house.views.clone()
        action_features = house.action_features.clone()
        views[agent] = 0
        action_features[agent] = 0
        return baseline.build_codebook(house._replace(views=views, action_features=action_features))

    codebook = baseline.build_codebook(house)
    messages = codebook.tourist_messages
    tourist_only = build_without_features_of(GUIDE)
    assert tourist_only.tourist_messages.equal(messages)
    assert tourist_only.expected_guide_messages.equal(codebook.expected_guide_messages)
    guide_only = build_without_features_of(TOURIST)
    assert guide_only.compute_evidence(messages).equal(codebook.compute_evidence(messages))
    assert guide_only.guide_messages.equal(codebook.guide_messages)
    assert not guide_only.tourist_messages.equal(messages)

    assert (baseline.node_quantiser.bin_edges.shape[1] + 1) ** messages.shape[1] <= 26**3
    assert codebook.guide_messages.shape[2] == 3
    assert codebook.guide_messages.max() < 26
    assert hand_coded.count_localised_nodes(house, codebook) > 3  # chance is 1


def test_main_rejects_missing_data_directory(tmp_path, capsys):
    assert "absent" in capture_cli_error(capsys, hand_coded.main, "--data", tmp_path / "absent")
