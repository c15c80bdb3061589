"""The paper's method in emnav.py. tests/ has its data, commands and runs, and our recipe."""

import dataclasses
import itertools
import math

import networkx as nx
import pytest
import torch
from navigation_helpers import (
    get_success_rate,
    make_agents,
    make_batch,
    make_random_house,
    make_randomized_agents,
    make_true_mask,
    run_train_step,
    train_in_memory,
)
from torch import nn

import emnav
from emnav import GUIDE, TOURIST, GameConfig


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


# Settings


def test_settings_is_a_plain_dataclass_whose_defaults_are_the_papers_recipe():
    assert emnav.Settings() == emnav.configure() and emnav.Settings().recipe == "paper"
    assert dataclasses.replace(emnav.Settings(), length=3) == emnav.Settings(length=3)


def test_configure_refuses_a_setting_of_the_other_recipe():
    with pytest.raises(emnav.InputError, match="books is not a setting"):
        emnav.configure(books=1)
    with pytest.raises(emnav.InputError, match="cosine_scores is not a setting"):
        emnav.configure(recipe="improved", cosine_scores=False)


ADDITIONS = {
    "listener": "sign",
    "lr_multipliers": False,
    "cosine_scores": False,
    "zero_init": False,
    "slot_embeddings": False,
    "position_heads": False,
    "head_scale": 1.0,
    "segment_bias": False,
    "short_pretraining": False,
    "any_distance": False,
    "teacher_forcing": False,
    "gradient_stride": 1,
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_each_switch_changes_the_training_losses(name):
    sizes = {"preset": "smoke", "generated_houses": 2, "length": 2, "turns": 3, "dialog": "half"}
    losses = [
        [log["grad_norm"].item() for *_, log in train_in_memory(**sizes | overrides)[1]]
        for overrides in ({}, {name: ADDITIONS[name]})
    ]
    assert losses[0] != losses[1] and all(map(math.isfinite, losses[1]))


# Networks


def test_folded_attention_equals_torchs_multi_head_attention():
    expected = nn.MultiheadAttention(16, emnav.NUM_HEADS, bias=False, batch_first=True)
    attention = emnav.Attention(16)
    query, key, value = expected.in_proj_weight.view(3, emnav.NUM_HEADS, 8, 16)
    output = expected.out_proj.weight.view(16, emnav.NUM_HEADS, 8)
    with torch.no_grad():
        attention.query_proj.weight.copy_((key.mT @ query).flatten(0, 1) * emnav.NUM_HEADS**0.5)
        attention.output_proj.weight.copy_(torch.einsum("ohd,hdi->ohi", output, value).flatten(1))
    tokens = torch.randn(3, 5, 16)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    actual = attention(tokens, tokens, mask.repeat_interleave(emnav.NUM_HEADS, 0))
    assert torch.allclose(actual, expected(tokens, tokens, tokens, attn_mask=mask)[0], atol=1e-5)


def sample_messages(decoder, count):
    memory = torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(1)).expand(count, -1, -1)
    return decoder({"panorama": memory}, make_true_mask(count))


@pytest.mark.parametrize("variable_length", [False, True])
def test_cached_sampling_draws_each_message_with_its_teacher_forced_probability(variable_length):
    overrides = {"vocab": 2, "length": 3, "width": 8, "layers": 2, "head_scale": 1, "zero_init": False}
    decoder = make_agents(variable_length=variable_length, **overrides).guide.dial_dec
    decoder.symbol_embedding.weight.data.normal_()  # so that a symbol depends on those before it
    message = sample_messages(decoder, 40_000)
    messages, inverse, counts = message.symbols.unique(dim=0, return_inverse=True, return_counts=True)
    assert len(messages) == (15 if variable_length else 8)  # nothing follows the end of a message
    assert torch.allclose(message.log_prob.exp(), counts[inverse] / 40_000, atol=0.01)


@pytest.mark.parametrize("variable_length", [False, True])
def test_speaker_loss_estimates_the_exact_gradient_of_the_expected_reward(variable_length):
    overrides = {"vocab": 2, "length": 2, "width": 8, "head_scale": 1, "length_penalty": 0.3}
    agents = make_agents(variable_length=variable_length, **overrides)
    decoder = agents.guide.dial_dec
    message = sample_messages(decoder, 100_000)
    codes = 3 * message.symbols[:, 0] + message.symbols[:, 1]
    rewards = torch.randn(9)[codes]
    loss = emnav.compute_speaker_loss(message, rewards, agents.settings).mean()
    [estimate] = torch.autograd.grad(-loss, decoder.output_head, retain_graph=True)

    rows = [(codes == code).nonzero()[0, 0].item() for code in codes.unique()]  # each message once
    penalty = 0.3 * (message.symbols[rows] < 2).sum(1) if variable_length else 0
    probs = message.log_prob[rows].exp()
    [exact] = torch.autograd.grad(probs @ (rewards[rows] - penalty), decoder.output_head)
    assert probs.sum().item() == pytest.approx(1, abs=1e-5)
    assert (estimate - exact).norm() < 0.03 * exact.norm()


def test_eq_4_is_the_softmax_of_products_with_the_plain_mean_of_the_whole_history():
    agents = make_randomized_agents(cosine_scores=False).eval()
    _, house = make_random_house()
    steps = emnav.play(agents, house, make_batch([3, 20], [0, 1]), GameConfig(3, "unknown")).steps
    dialog = {}
    for turn, step in enumerate(steps):
        dialog[turn, TOURIST] = step.tourist_message.symbols
        history = agents.guide.dial_enc(dialog, turn)
        panoramas = agents.guide.env_enc.encode_panoramas(house.views[GUIDE])
        assert history.shape[1] == 12 * (2 * turn + 1)
        assert torch.allclose(step.location.logits, history.mean(1) @ panoramas.mean(1).T, atol=1e-4)
        dialog[turn, GUIDE] = step.guide_message.symbols


def test_dial_enc_is_bidirectional():
    encoder = make_randomized_agents().guide.dial_enc
    first, second, other = torch.randint(26, (3, 1, 12))
    outputs = [encoder({(0, TOURIST): first, (0, GUIDE): last}, 0)[:, :12] for last in (second, other)]
    assert not torch.allclose(*outputs)


def test_eq_5_and_9_weight_every_nodes_panorama_and_networkx_route_by_the_belief():
    nav_graph, house = make_random_house()
    agent = make_randomized_agents().guide
    goals = [4, 25]
    guide = emnav.Guide(agent, house, GameConfig(1, "unknown"), torch.tensor(goals))
    agent.dial_dec.forward = lambda segments, mask: segments
    belief = torch.randn(4, len(nav_graph.graph)).softmax(1)
    segments = guide.generate_message(belief, None, make_true_mask(4))
    for row, goal in enumerate([4, 4, 25, 25]):
        routes = []
        for viewpoint in nav_graph.graph:
            path = nx.dijkstra_path(nav_graph.graph, viewpoint, nav_graph.viewpoint_ids[goal])
            path = [*map(nav_graph.viewpoint_to_index.get, path), *[goal] * 6][:7]
            actions = [house.next_node[a].tolist().index(b) for a, b in itertools.pairwise(path)]
            routes.append(house.action_features[GUIDE, path[:-1], actions])
        route = (belief[row, :, None, None] * agent.env_enc.encode_paths(torch.stack(routes))).sum(0)
        panorama = (belief[row, :, None, None] * agent.env_enc.encode_panoramas(house.views[GUIDE])).sum(0)
        assert torch.allclose(segments["route"][row], route, atol=1e-4)
        assert torch.allclose(segments["panorama"][row], panorama, atol=1e-4)

    node = torch.tensor([1, 9, 17, 30])
    one_hot = nn.functional.one_hot(node, len(nav_graph.graph)).float()
    told, believed = (guide.generate_message(one_hot, known, None) for known in (node, None))
    torch.testing.assert_close(told, believed, atol=1e-4, rtol=0)


def test_tourists_memory_has_the_segments_of_eq_16():
    agents = make_agents()
    token_counts = []

    def record_segments(module, inputs):
        token_counts.append({name: segment.shape[1] for name, segment in inputs[0].items()})

    agents.tourist.dial_dec.register_forward_pre_hook(record_segments)
    emnav.play(agents, make_random_house()[1], make_batch([3], [0]), GameConfig(3, "known"))
    assert token_counts[0] == {"panorama": 36}
    assert token_counts[2] == {"panorama": 36, "history": 48, "path": 2, "decision": 1}


# Losses


@pytest.mark.parametrize("dialog", ["always", "half", "soft"])
def test_each_message_earns_the_rewards_of_eq_20(dialog, monkeypatch):
    agents = make_randomized_agents(dialog=dialog, rho=0.3)
    config = GameConfig(6, "unknown", dialog)
    rollout = emnav.play(agents, make_random_house()[1], make_batch(list(range(20)), [0, 30]), config)
    rewards = {}

    def record_reward(message, reward, settings):
        rewards[id(message)] = reward
        return reward

    monkeypatch.setattr(emnav, "compute_speaker_loss", record_reward)
    agents.compute_loss(rollout, config)
    steps = rollout.steps
    for row in range(20):
        turns = [turn for turn, step in enumerate(steps) if step.dialog_mask[row]]
        r_loc = {turn: 2 * int(steps[turn].location.index[row] == steps[turn].node[row]) - 1 for turn in turns}
        r_move = [2 * int(step.action.index[row] == step.optimal_action[row]) - 1 for step in steps]
        for turn, next_turn in itertools.pairwise([*turns, 6]):
            moves = sum(r_move[turn:next_turn])
            assert rewards[id(steps[turn].tourist_message)][row] == r_loc[turn] + moves
            assert rewards[id(steps[turn].guide_message)][row] == r_loc.get(next_turn, 0) + moves


@pytest.mark.parametrize("dialog", ["always", "half", "soft"])
def test_gradients_of_every_phase_of_the_stride_sum_to_the_full_gradient(dialog):
    agents = make_randomized_agents(dialog=dialog, turns=5, navigation_updates=3, length=3)
    _, house = make_random_house()

    def compute_gradient(config):
        torch.manual_seed(1)
        rollout = emnav.play(agents, house, make_batch(list(range(10)), [0, 30]), config)
        loss = agents.compute_loss(rollout, config)["loss"]
        gradients = torch.autograd.grad(loss, list(agents.parameters()), materialize_grads=True)
        return nn.utils.parameters_to_vector(gradients)

    full = compute_gradient(GameConfig(5, "known", dialog))
    parts = [compute_gradient(config) for config in emnav.get_stages(agents.settings)[-1].configs]
    assert (sum(parts) - full).norm() < 1e-4 * full.norm() < min(part.norm() for part in parts)


def test_each_stage_trains_the_modules_that_it_uses():
    expected = {
        "localisation": {"tourist.env_enc", "tourist.dial_dec", "guide.dial_enc", "guide.env_enc"},
        "movement": {"guide.env_enc", "guide.dial_dec", "tourist.dial_enc", "tourist.env_enc"},
    }
    expected["navigation"] = expected["localisation"] | expected["movement"]
    for stage in emnav.get_stages(emnav.configure(preset="smoke")):
        agents = make_agents()
        run_train_step(agents, make_random_house()[1], stage)
        trained = [name for name, weight in agents.named_parameters() if "layers" in name and weight.grad is not None]
        assert {".".join(name.split(".")[:2]) for name in trained} == expected.pop(stage.name)
    assert not expected


# Learning


@pytest.fixture(scope="module")
def evaluator():
    return train_in_memory(localisation_updates=60, navigation_updates=0)[0]


def test_short_run_navigates_by_its_messages(evaluator):
    assert evaluator.evaluate_localisation("val_unseen") > 60 and get_success_rate(evaluator) > 45
    for channel in ("mute-tourist", "mute-guide", "scrambled"):
        assert get_success_rate(evaluator, "unknown", channel) < 25


def test_frozen_speakers_navigate_far_worse(evaluator):
    frozen, _ = train_in_memory(localisation_updates=0, navigation_updates=0, frozen_speakers=True)
    assert get_success_rate(frozen, "tracked") < get_success_rate(evaluator, "tracked") - 30
