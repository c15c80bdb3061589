"""What holds for both navigation recipes: only symbols pass between the agents, and only when they talk."""

import math

import numpy as np
import pytest
import torch
from navigation_helpers import (
    RECIPES,
    get_stages,
    make_agents,
    make_batch,
    make_random_house,
    make_randomized_agents,
    run_train_step,
)

import emnav
from emnav import GUIDE, INTACT, STOP_ACTION, TOURIST, GameConfig
from emnav_suite.flags import format_cli_flags

pytestmark = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def house():
    return make_random_house()[1]


def get_policy(message):
    """Return the speaker's log-probabilities: of the message, or in our recipe of every symbol."""
    return message[1]


def play_with_fixed_messages(agents, house, batch, start="unknown"):
    messages = iter(torch.randint(26, (8, len(batch.starts), 12), generator=torch.Generator().manual_seed(0)))
    config = GameConfig(4, start, agents.settings.dialog)
    return agents.eval().rollout(house, batch, config, lambda *_: next(messages)).steps


@pytest.mark.parametrize("dialog", ["always", "half", "soft"])
def test_tourist_learns_of_the_goal_only_through_messages(recipe, dialog, house):
    agents = make_randomized_agents(recipe=recipe, dialog=dialog)
    first, second = (play_with_fixed_messages(agents, house, make_batch([3, 20], g)) for g in ([0, 1], [30, 35]))
    assert not torch.equal(get_policy(first[0].guide_message), get_policy(second[0].guide_message))
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a.action.logits, b.action.logits)
        assert not a.tourist_message or torch.equal(get_policy(a.tourist_message), get_policy(b.tourist_message))


@pytest.mark.parametrize("dialog", ["always", "half"])
@pytest.mark.parametrize("start", ["unknown", "known"])
def test_guide_learns_of_the_position_only_through_messages(recipe, start, dialog, house):
    """Another Tourist walks elsewhere, and the Guide's outputs are the same."""
    agents = make_randomized_agents(recipe=recipe, dialog=dialog)
    first = play_with_fixed_messages(agents, house, make_batch([3, 20, 7], [0, 1, 2]), start)
    agents.tourist = make_randomized_agents(recipe=recipe, dialog=dialog).tourist
    starts = [3, 20, 7] if start == "known" else [15, 33, 28]
    second = play_with_fixed_messages(agents, house, make_batch(starts, [0, 1, 2], heading=2.0), start)
    assert not torch.equal(first[2].node, second[2].node)
    for a, b in zip(first, second, strict=True):
        if a.guide_message:
            assert torch.equal(a.location.logits, b.location.logits)
            assert torch.equal(get_policy(a.guide_message), get_policy(b.guide_message))


def test_guide_is_not_given_the_goal_when_the_tourist_stands_on_it(recipe, house):
    agents = make_randomized_agents(recipe=recipe).eval()
    config = GameConfig(2, "unknown", moving=False)
    beliefs = [agents.rollout(house, make_batch([3], [goal]), config, INTACT).beliefs for goal in (3, 30)]
    assert torch.equal(*beliefs)


def test_neither_agent_sees_the_others_features(recipe):
    agents = make_randomized_agents(recipe=recipe, views="different")
    nav_graph, _ = make_random_house()
    views = torch.randn(3, len(nav_graph.graph), 36, 64)
    rollouts = [
        play_with_fixed_messages(agents, emnav.build_house(nav_graph, views[pair]), make_batch([3, 20], [0, 1]))
        for pair in ([0, 1], [0, 2], [2, 1])
    ]
    for step, other_guide, other_tourist in zip(*rollouts, strict=True):
        assert torch.equal(get_policy(step.tourist_message), get_policy(other_guide.tourist_message))
        assert torch.equal(step.action.logits, other_guide.action.logits)
        assert torch.equal(get_policy(step.guide_message), get_policy(other_tourist.guide_message))
        assert not torch.equal(step.location.logits, other_guide.location.logits)
        assert not torch.equal(get_policy(step.tourist_message), get_policy(other_tourist.tourist_message))


def test_tourist_has_no_compass(recipe, house):
    """Rotating the house and the Tourist together changes nothing. Rotating only the Tourist does."""
    agents = make_randomized_agents(recipe=recipe).eval()
    rotated = house._replace(views=house.views.unflatten(2, (3, 12)).roll(3, 3).flatten(2, 3))

    def compute_policy(house, heading):
        rollout = agents.rollout(house, make_batch([5], [0], heading), GameConfig(1, "known"), INTACT)
        return get_policy(rollout.steps[0].tourist_message)

    assert torch.allclose(compute_policy(house, 0.0), compute_policy(rotated, math.pi / 2), atol=1e-4)
    assert not torch.allclose(compute_policy(house, 0.0), compute_policy(house, math.pi / 2), atol=1e-4)


def test_no_weight_is_shared_and_no_gradient_crosses_the_channel(recipe, house):
    agents = make_randomized_agents(recipe=recipe, preset="smoke", turns=4)
    tourist = list(agents.tourist.parameters())
    guide = list(agents.guide.parameters())
    assert not {weight.data_ptr() for weight in tourist} & {weight.data_ptr() for weight in guide}

    def check_symbols(speaker, symbols, pad_id):
        assert symbols.dtype == torch.long and symbols.shape == (4, 12) and 0 <= symbols.min() <= symbols.max() < 26
        return symbols

    config = get_stages(agents.settings)[-1].configs[0]
    log = agents.compute_loss(agents.rollout(house, make_batch([3, 20, 7, 9], [0, 30]), config, check_symbols), config)
    for loss, own, other in [
        (log["tourist_loss"] + log["move_loss"], tourist, guide),
        (log["guide_loss"] + log["location_loss"], guide, tourist),
    ]:
        gradients = torch.autograd.grad(loss, own + other, allow_unused=True, retain_graph=True)
        assert all(gradient is None for gradient in gradients[len(own) :])
        assert sum(gradient is not None for gradient in gradients) > 0.9 * len(own)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_speakers_have_no_gradient(recipe, frozen, house):
    agents = make_randomized_agents(recipe=recipe, preset="smoke", frozen_speakers=frozen, turns=3)
    run_train_step(agents, house, get_stages(agents.settings)[-1])
    for agent in agents.children():
        weights = [weight for name, weight in agent.named_parameters() if "dial_dec.layers" in name or "head" in name]
        assert all((weight.grad is None) == frozen for weight in weights)
        assert all(weight.grad is not None for weight in agent.dial_enc.parameters())


@pytest.mark.parametrize(
    ("dialog", "turns"),
    [("always", range(10)), ("half", [0, 2, 4, 6, 8]), ("fifth", [0, 5]), ("beginning", [0]), ("never", [])],
)
def test_symbols_cross_the_channel_only_in_the_strategys_turns(recipe, dialog, turns, house):
    agents = make_agents(recipe=recipe, dialog=dialog).eval()
    speakers = []

    def record_speaker(speaker, symbols, pad_id):
        speakers.append(speaker)
        return symbols

    rollout = agents.rollout(house, make_batch([3, 20], [0, 1]), GameConfig(10, "known", dialog), record_speaker)
    assert [turn for turn, step in enumerate(rollout.steps) if step.dialog_mask.any()] == list(turns)
    assert speakers == [TOURIST, GUIDE] * len(turns)


def test_soft_tourist_talks_exactly_when_its_top_two_actions_are_close(recipe, house):
    agents = make_randomized_agents(recipe=recipe, dialog="soft", rho=0.3).eval()

    def play(starts, turn_count, dialog):
        return agents.rollout(house, make_batch(starts, [35]), GameConfig(turn_count, "known", dialog), INTACT)

    rollout = play(list(range(30)), 10, "soft")
    dialog_mask = torch.stack([step.dialog_mask for step in rollout.steps])
    assert dialog_mask[0].all() and 0.1 < dialog_mask[1:].float().mean() < 0.9
    for step in rollout.steps:
        for message in (step.tourist_message, step.guide_message):
            assert torch.equal((message.symbols == 26).all(1), ~step.dialog_mask)
    for start in range(0, 30, 6):  # episodes are independent of whoever else talks
        assert torch.equal(play([start], 10, "soft").nodes[0], rollout.nodes[start])
    best, second = play(list(range(30)), 2, "beginning").steps[1].action.logits.softmax(-1).topk(2).values.T
    assert torch.equal(dialog_mask[1], best - second <= 0.3)


def test_no_symbols_no_vocabulary_and_no_dialog_are_one_untrained_random_walk(recipe, house):
    agents = make_agents(recipe=recipe, dialog="never").eval()
    assert emnav.configure(recipe=recipe, length=0) == emnav.configure(recipe=recipe, vocab=0) == agents.settings
    assert not get_stages(agents.settings)
    nodes = agents.rollout(house, make_batch([3] * 4000, [0]), GameConfig(1, "unknown", "never"), INTACT).nodes[:, 1]
    neighbours = house.next_node[3][house.action_mask[3]][STOP_ACTION + 1 :]
    assert (nodes != 3).all()
    assert torch.allclose(nodes.bincount()[neighbours] / 4000, torch.tensor(1 / len(neighbours)), atol=0.03)


def test_longer_episode_than_in_training_begins_with_the_same_moves(recipe, house):
    agents = make_randomized_agents(recipe=recipe, turns=3).eval()
    batch = make_batch([3, 20], [0, 1])
    short, long = (agents.rollout(house, batch, GameConfig(count, "known"), INTACT).nodes for count in (3, 12))
    assert long.shape == (2, 13) and torch.equal(long[:, :4], short)


def test_overrides_as_flags_give_the_same_settings(recipe):
    options = {"preset": "full", "variable_length": True, "length": 12, "views": "different", "dataset": "cvdn"}
    options |= {"dialog": "soft", "vocab": 2, "turns": 10, "movement_updates": 120, "listener": "sign"}
    rng = np.random.default_rng(0)
    for _ in range(30):
        settings = emnav.configure(recipe=recipe, **{name: options[name] for name in options if rng.integers(2)})
        argv = format_cli_flags(emnav.get_overrides(settings))
        assert emnav.configure(**emnav.parse_args(argv).overrides) == settings
