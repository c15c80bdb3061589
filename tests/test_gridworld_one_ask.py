"""gridworld.py --one-ask: its training aids, their absence from evaluation, and its table."""

import itertools

import networkx as nx
import pytest
import torch
from cli_helpers import capture_cli_error
from test_gridworld import NULL_MESSAGE, ONE_ASK, make_pairs, make_random_maze

import gridworld as gw
from emnav_suite.analysis.protocol import describe_one_ask


@pytest.fixture(autouse=True)
def use_one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--memory --channel active --vocab 3", "--vocab 4"),
        ("--memory --channel active --vocab 4 --maze deadends", "--vocab 5"),
        ("--channel active", "--memory"),
        ("--memory", "--channel active"),
    ],
)
def test_one_ask_rejects_impossible_task(flags, cause, capsys):
    assert cause in capture_cli_error(capsys, gw.main, "--one-ask", *flags.split())


@pytest.mark.parametrize("seed", range(6))
def test_teacher_asks_once_and_follows_a_shortest_path(seed):
    rows, graph, start = make_random_maze(seed)
    pairs = make_pairs(rows, **ONE_ASK, rollout=64)
    rollout, _ = gw.Trainer(pairs).train_step(0)  # the teacher takes every action of the first update
    outcome = rollout.outcome
    distances = torch.tensor([nx.shortest_path_length(graph, start, goal) for goal in pairs.env.goals])
    assert outcome.done.any() and torch.equal(outcome.done, outcome.terminated)
    assert (outcome.request_count == 1).all()
    assert (outcome.episode_length == distances[outcome.initial_state] + 1)[outcome.done].all()


def test_evaluation_has_no_aid():
    pairs = make_pairs(**ONE_ASK, output_scale=1)
    rollout = gw.evaluate(pairs)
    assert torch.equal(rollout.action, rollout.listener_q.argmax(-1))
    assert torch.equal(rollout.received != NULL_MESSAGE, rollout.env_state.requested)
    plain = make_pairs(memory=True, channel="active")
    plain.load_state_dict(pairs.state_dict())
    assert list(gw.transcribe(plain)) == list(gw.transcribe(pairs))


@pytest.mark.parametrize("vocab", [4, 16])
def test_distinct_goals_loss_is_zero_only_for_an_injective_code(vocab):
    pairs = make_pairs(**ONE_ASK, vocab=vocab, seeds=1)
    rollout, _ = gw.Trainer(pairs).train_step(0)
    for code in itertools.product(range(vocab - 4, vocab), repeat=4):
        q_values = 10 * torch.eye(vocab)[torch.tensor(code)[rollout.outcome.initial_state]]
        loss = gw.compute_distinct_goals_loss(pairs.env, rollout._replace(speaker_q=q_values))
        assert (loss < 1e-6) == (len(set(code)) == 4)


@pytest.mark.parametrize("aid", ["distinct_goals", "imitation", "teacher_forcing"])
def test_each_aid_changes_weights(aid):
    weights = []
    for overrides in ({}, {aid: 0}):
        pairs = make_pairs(**ONE_ASK | overrides)
        gw.Trainer(pairs).train_step(0)
        weights.append(torch.nn.utils.parameters_to_vector(pairs.parameters()))
    assert not torch.equal(*weights)


def test_training_learns_one_ask_in_a_small_maze():
    pairs = make_pairs(["G.G", "#S#"], **ONE_ASK, view="none", envs=64, rollout=8, steps=512 * 200)
    trainer = gw.Trainer(pairs)
    for update in range(200):
        trainer.train_step(update)
    actions = [episode["actions"] for episode in gw.transcribe(pairs)]
    assert actions == [["stay", "up", "left"], ["stay", "up", "right"]] * 2


@pytest.mark.parametrize(
    "actions, messages, expected",
    [
        (["stay", "right"], [None, 3], {"optimal": 1, "goal 0": 0, "goal 1": 3}),
        (["right"], [None], {"optimal": 0, "goal 0": 0, "goal 1": -1}),
        (["stay", "stay", "right"], [None, 3, 2], {"optimal": 0, "goal 0": 0, "goal 1": 3}),
        (["stay", "up", "right"], [None, 3, None], {"optimal": 0, "goal 0": 0, "goal 1": 3}),
    ],
)
def test_describe_one_ask_requires_one_ask_and_no_detour_for_every_goal(actions, messages, expected):
    episodes = [{"actions": ["stay", "left"], "messages": [None, 0]}, {"actions": actions, "messages": messages}]
    assert describe_one_ask(gw.MazeEnv(["GSG"], "none"), episodes) == expected
