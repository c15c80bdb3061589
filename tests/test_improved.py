"""Our recipe's own parts. test_navigation_rules.py has what it shares with the paper's."""

import itertools
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest
import torch
from navigation_helpers import (
    get_success_rate,
    make_batch,
    make_random_house,
    make_randomized_agents,
    make_true_mask,
    run_train_step,
    train_in_memory,
)
from torch import nn

import emnav
from emnav import GUIDE, INTACT, STOP_ACTION, TOURIST
from emnav_suite import improved
from emnav_suite.improved import GameConfig


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def house():
    return make_random_house()[1]


def make_agents(**overrides):
    return improved.Agents(emnav.configure(recipe="improved", **overrides))


def make_randomized(**overrides):
    return make_randomized_agents(recipe="improved", **overrides)


def make_guide(agent, house, batch_size, goals=(0,)):
    features = improved.get_action_features(house)[GUIDE]
    return improved.Guide(agent, house, features, house.optimal_action[list(goals)], batch_size)


def test_modules_that_emnav_loads_do_not_import_it():
    code = "import sys, emnav_suite.labels, emnav_suite.runs.migrations\nsys.exit('emnav' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(emnav.__file__).parent).returncode == 0


def test_constants_and_strategies_match_emnavs():
    for name in ("TOURIST", "GUIDE", "VIEW_COUNT", "VIEW_ANGLE", "FEATURE_DIM", "STOP_ACTION"):
        assert getattr(improved, name) == getattr(emnav, name)
    assert {name: strategy.span for name, strategy in emnav.STRATEGIES.items()} == improved.INSTRUCTION_SPANS
    assert GameConfig._fields[:5] == emnav.GameConfig._fields[:5]
    assert set(improved.Stage._fields) == set(emnav.Stage._fields)


def test_derived_defaults_follow_from_each_other_and_conflicts_are_refused():
    settings = emnav.configure(recipe="improved", variable_length=True)
    assert (settings.length, settings.symbol_gain, settings.books) == (20, 20 * 5 / 3, 5)
    with pytest.raises(emnav.InputError, match="--books 2 needs --dialog always"):
        emnav.configure(recipe="improved", books=2, dialog="half")


def test_edge_geometry_can_be_switched_off(house):
    assert improved.get_action_features(house)[..., 64:-1].any()
    assert not improved.get_action_features(house, edge_geometry=False)[..., 64:-1].any()


def test_stage_0_trains_as_agents_without_transformers_would(house):
    deep = make_agents()
    shallow = make_agents(layers=0)
    shallow.load_state_dict(deep.state_dict(), strict=False)
    for agents in (deep, shallow):
        torch.manual_seed(1)
        for stage in improved.get_stages(agents.settings)[:2]:
            run_train_step(agents, house, stage)
    assert all(torch.equal(weight, deep.state_dict()[name]) for name, weight in shallow.state_dict().items())
    assert not deep.guide.env_enc.layers[0].mlp_out.weight.any() and deep.guide.elevation.any()


@pytest.mark.parametrize("layers", [1, 3])
def test_cached_and_uncached_decoding_agree(layers):
    agent = make_randomized(layers=layers).guide.eval()
    conditioning = torch.randn(4, 12, 64)
    memory = torch.randn(4, 9, 64)
    with torch.no_grad():
        cached = agent.generate_message(conditioning, memory, make_true_mask(4), 1)
    symbols = torch.full((4, 1), 26)
    for count in range(1, 13):
        tokens = agent.decoder_embedding[1, range(count), symbols] + conditioning[:, :count]
        outputs = agent.dial_dec(tokens, {}, memory, nn.Transformer.generate_square_subsequent_mask(count))
        logits = torch.stack([outputs[:, i] @ agent.output_head[1, i] for i in range(count)], 1)
        symbols = torch.cat([symbols, logits[:, -1:].argmax(-1)], 1)
    teacher_forced = agent.generate_message(conditioning, memory, make_true_mask(4), 1)
    assert torch.equal(symbols[:, 1:], cached.symbols)
    assert torch.allclose(logits.log_softmax(-1), cached.log_probs, atol=1e-4)
    assert torch.allclose(teacher_forced.log_probs, cached.log_probs, atol=1e-4)


def replay_dialog(agent, house, messages):
    """Return a Guide that has received the even messages and sent the odd ones."""
    guide = make_guide(agent, house, messages.shape[1])
    for index, symbols in enumerate(messages):
        if index % 2:
            guide.append_message(GUIDE, symbols)
        else:
            guide.encode_history(TOURIST, symbols)
    return guide


@pytest.mark.parametrize("causal", [True, False])
def test_history_equals_one_pass_over_all_messages(causal, house):
    agent = make_randomized(layers=2, causal_history=causal).guide
    guide = replay_dialog(agent, house, torch.randint(26, (5, 2, 12)))
    message_index = torch.arange(60) // 12
    mask = message_index[:, None] >= message_index if causal else None
    assert torch.allclose(guide.history, agent.dial_enc(torch.cat(guide.messages, 1), {}, mask=mask), atol=1e-4)


def test_pooling_without_newest_first_starts_as_the_plain_mean(house):
    agent = make_agents(newest_first=False, bayes=False).guide
    messages = torch.randint(26, (5, 2, 12))
    guide = replay_dialog(agent, house, messages[:4])
    location = guide.predict_location(messages[4], make_true_mask(2))
    assert torch.allclose(location.logits, guide.history.mean(1) @ guide.panoramas.mean(1).T, atol=1e-5)
    assert torch.autograd.grad(location.logits[0, 0], agent.recency)[0][0] != 0
    for slope in (-0.01, 0.01):  # standing still cannot tell oldest from newest, so the sign must not matter
        agent.recency.data[0] = slope
        assert (guide.get_recency_weights().diff() > 0).all()


def test_bayes_likelihoods_sum_to_one_over_all_messages(house):
    agent = make_agents(length=2, vocab=3, layers=0).guide
    agent.encoder_embedding.data.normal_(0, 0.1)
    messages = torch.tensor(list(itertools.product(range(4), repeat=2)))  # padding is a symbol too
    logits = make_guide(agent, house, 16).predict_location(messages, make_true_mask(16)).logits
    assert torch.allclose(logits.exp().sum(0), torch.tensor(1.0), atol=1e-5) and logits.std() > 0.1


@pytest.mark.parametrize("books", [1, 3])
def test_standing_tourist_repeats_itself_after_every_codebook(books, house):
    config = GameConfig(7, "unknown", moving=False)
    steps = make_agents(books=books).eval().rollout(house, make_batch([3], [0]), config, INTACT).steps
    messages = [step.tourist_message.symbols.tolist() for step in steps]
    assert [messages.index(message) for message in messages] == [turn % books for turn in range(7)]


@pytest.mark.parametrize("best_guess", [True, False])
def test_belief_filter_is_the_sum_over_every_node_and_action(best_guess):
    nav_graph, house = make_random_house(1)
    graph = nx.convert_node_labels_to_integers(nav_graph.graph)
    guide = make_guide(make_randomized(best_guess=best_guess).guide, house, 4, goals=[4, 25])
    logits = 3 * torch.randn(4, len(graph))
    logits[0, 4] = logits[0].max() + 0.1  # this Tourist is thought to have arrived
    guide.belief = logits.softmax(-1)
    guide.generate_message(make_true_mask(4))
    expected = torch.zeros_like(guide.belief)
    for row, goal in enumerate([4, 4, 25, 25]):
        likeliest = logits[row].argmax()
        stops = improved.FOLLOW_PROBABILITY * (best_guess and likeliest == goal)
        for node, belief in enumerate(guide.belief[row]):
            follows = improved.FOLLOW_PROBABILITY * (node == likeliest if best_guess else belief)
            candidates = [node, *graph[node]]
            expected[row, node] += belief * stops
            expected[row, nx.dijkstra_path(graph, node, goal)[:2][-1]] += belief * (1 - stops) * follows
            expected[row, candidates] += belief * (1 - stops) * (1 - follows) / len(candidates)
    epsilon = improved.BELIEF_EPSILON
    assert torch.allclose(guide.predict_belief(), (expected + epsilon) / (1 + len(graph) * epsilon), atol=1e-6)


def test_each_packed_move_is_read_from_its_own_symbols_and_then_the_tourist_stops(house):
    agents = make_randomized(dialog="beginning", layers=0).eval()
    agents.tourist.recency.data.zero_()  # so that earlier messages have no weight

    def compute_logits(symbols):
        config = GameConfig(8, "known", "beginning", teacher_forcing=True)
        steps = agents.rollout(house, make_batch([3], [30]), config, lambda *_: torch.tensor([symbols])).steps
        assert [step.action.index for step in steps[6:]] == [STOP_ACTION] * 2
        return [step.action.logits for step in steps]

    reference = compute_logits([0] * 12)
    for position in range(12):
        changed = compute_logits([int(i == position) for i in range(12)])
        assert [turn for turn in range(8) if not torch.equal(reference[turn], changed[turn])] == [position % 6]


def test_nothing_follows_the_end_of_a_variable_message():
    agent = make_randomized(variable_length=True, vocab=4).guide
    message = agent.generate_message(0.1 * torch.randn(200, 20, 64), torch.randn(200, 3, 64), make_true_mask(200), 0)
    lengths = (message.symbols < 4).sum(1)
    assert len(lengths.unique()) > 5 and torch.equal(message.symbols < 4, torch.arange(20) < lengths[:, None])


@pytest.mark.parametrize(
    ("listener", "credit", "independent_symbols", "unbiased"),
    [
        ("sign", "message", False, True),
        ("likelihood", "message", False, True),
        ("likelihood", "symbol", True, True),
        ("likelihood", "symbol", False, False),
    ],
)
def test_speaker_estimator_against_the_exact_gradient(listener, credit, independent_symbols, unbiased):
    """Two symbols of two kinds, in a batch of two: every batch is weighted by its probability."""
    sizes = {"vocab": 2, "length": 2, "layers": 0, "width": 8, "books": 1, "symbol_gain": 40}
    agents = make_randomized(listener=listener, credit=credit, **sizes).double().eval()
    _, house = make_random_house()
    speaker = agents.tourist
    with torch.no_grad():
        speaker.decoder_embedding.normal_(0, 0 if independent_symbols else 0.3)
        agents.guide.encoder_embedding.normal_(0, 0.03)
    messages = torch.tensor(list(itertools.product(range(2), repeat=2)))
    inputs = torch.cat([torch.full((4, 1), 2), messages[:, :1]], 1)
    tokens = improved.embed_symbols(inputs, speaker.decoder_embedding[0]) + 0.2 * torch.randn(8).double()
    log_probs = torch.einsum("bld,ldv->blv", tokens, speaker.output_head[0]).log_softmax(-1)
    probs = log_probs.gather(2, messages[..., None]).sum((1, 2)).exp()

    guide = improved.AgentState(agents.guide, house, 4)
    encoded = guide.encode_history(TOURIST, messages)
    candidates = torch.cat([encoded.mean(1)[:2], torch.randn(1, 8)]).detach()[None]
    output = guide.score_candidates(TOURIST, encoded, torch.full((1, 2), 0.5).double(), candidates, make_true_mask(3))
    target = output.index[:1].expand(4)
    reward = 2.0 * (output.index == target) - 1 if listener == "sign" else output.logits.log_softmax(-1)[:, target[0]]
    [exact] = torch.autograd.grad(probs @ reward.detach().double(), speaker.output_head, retain_graph=True)

    one_turn = improved.ListenerOutput(*(part[None] for part in output))
    mask = make_true_mask(4)[None]
    _, rewards, credits = improved.compute_listener_loss(one_turn, target[None], mask, agents.settings)
    expected_loss = 0
    for pair in map(list, itertools.product(range(4), repeat=2)):
        message = improved.Message(messages[None, pair], log_probs[None, pair])
        loss = improved.compute_speaker_loss(message, rewards[:, pair], credits[:, pair], mask[:, :2], agents.settings)
        expected_loss += probs[pair].prod().detach() * loss
    [estimate] = torch.autograd.grad(-2 * expected_loss, speaker.output_head)  # the loss is a mean over 2 symbols
    assert exact.norm() > 1e-2
    assert torch.allclose(estimate, exact, atol=1e-7) == unbiased


def test_variable_length_estimator_against_the_exact_gradient():
    """Up to two symbols of two kinds. Each of the seven messages has its own reward."""
    overrides = {"credit": "message", "variable_length": True, "length": 2, "vocab": 2, "length_penalty": 0.3}
    settings = emnav.configure(recipe="improved", **overrides)
    messages = torch.tensor([[2, 2], [0, 2], [1, 2], [0, 0], [0, 1], [1, 0], [1, 1]])
    logits = torch.randn(4, 3, dtype=torch.double, requires_grad=True)
    rewards = torch.randn(7, 1).double()
    log_probs = torch.stack([logits[3].expand(7, 3), logits[messages[:, 0]]], 1).log_softmax(-1)
    first, second = log_probs.gather(2, messages[..., None])[..., 0].exp().T
    probs = first * second.where(messages[:, 0] < 2, 1)
    assert probs.sum().item() == pytest.approx(1)
    [exact] = torch.autograd.grad(probs @ (rewards[:, 0] - 0.3 * (messages < 2).sum(1)), logits, retain_graph=True)

    expected_loss = 0
    for pair in map(list, itertools.product(range(7), repeat=2)):
        message = improved.Message(messages[None, pair], log_probs[None, pair])
        loss = improved.compute_speaker_loss(message, rewards[None, pair], None, make_true_mask(2)[None], settings)
        expected_loss += probs[pair].prod().detach() * loss
    assert torch.allclose(torch.autograd.grad(-2 * expected_loss, logits)[0], exact, atol=1e-7)


@pytest.mark.parametrize("dialog", ["always", "half", "soft"])
def test_each_message_earns_the_rewards_of_eq_20(dialog, house, monkeypatch):
    agents = make_randomized(listener="sign", dialog=dialog, rho=0.3)
    config = GameConfig(6, "unknown", dialog)
    rollout = agents.rollout(house, make_batch(list(range(20)), [0, 30]), config, INTACT)
    rewards = []

    def record_reward(message, reward, *_):
        rewards.append(reward[..., 0])
        return 0

    monkeypatch.setattr(improved, "compute_speaker_loss", record_reward)
    agents.compute_loss(rollout, config)
    steps = rollout.steps
    dialog_turns = [turn for turn, step in enumerate(steps) if step.tourist_message]
    for row in range(20):
        turns = [turn for turn, step in enumerate(steps) if step.dialog_mask[row]]
        r_loc = {turn: 2 * int(steps[turn].location.index[row] == steps[turn].node[row]) - 1 for turn in turns}
        r_move = [2 * int(step.action.index[row] == step.optimal_action[row]) - 1 for step in steps]
        for turn, next_turn in itertools.pairwise([*turns, 6]):
            tourist_reward, guide_reward = (each[dialog_turns.index(turn), row] for each in rewards)
            assert tourist_reward == r_loc[turn] + sum(r_move[turn:next_turn])
            assert guide_reward == r_loc.get(next_turn, 0) + sum(r_move[turn:next_turn])


def train_short_run(**overrides):
    sizes = {"localisation_updates": 1, "movement_updates": 1, "navigation_updates": 0, "pretraining_batch": 100}
    return train_in_memory(recipe="improved", **sizes | overrides)[0]


def test_one_packed_instruction_learns_to_carry_a_whole_route():
    overrides = {"localisation_updates": 0, "linear_updates": 200, "dialog": "beginning", "layers": 0}
    packed, unpacked = (get_success_rate(train_short_run(**overrides, packing=packing)) for packing in (True, False))
    assert packed > max(25, 2 * unpacked)


def test_short_run_navigates_by_its_messages():
    evaluator = train_short_run(linear_updates=80, books=2)
    assert evaluator.evaluate_localisation("val_unseen") > 50 and get_success_rate(evaluator, "unknown") > 70
    assert max(get_success_rate(evaluator, "unknown", channel) for channel in list(emnav.CHANNELS)[1:]) < 35


def test_later_short_messages_add_to_the_first():
    evaluator = train_short_run(movement_updates=0, linear_updates=200, length=1, books=4, layers=0)
    assert evaluator.evaluate_localisation("val_unseen", 4) > 2 * evaluator.evaluate_localisation("val_unseen", 1)
