"""The method of gridworld.py against hand-worked cases, brute force, networkx and torch's own layers."""

import itertools
import json
import random
from pathlib import Path
from unittest import mock

import networkx as nx
import pytest
import torch

import gridworld as gw

TMAZE, MAZES = gw.MAZES["tmaze"], Path(__file__).parent / "mazes"
ONE_GOAL = [row.replace("G", ".") for row in TMAZE[:-1]] + [".##S##G"]  # so that every episode is Figure 4's
FIGURE_4 = ["up", "up", "up", "stay", "right", "up", "up", "stay", "right", "up", "up"]
SMALL = {"seeds": 2, "envs": 8, "rollout": 32, "steps": 2048}
NULL_MESSAGE = 5
ONE_ASK = {"one_ask": True, "memory": True, "channel": "active"}


@pytest.fixture(autouse=True)
def use_one_thread():
    torch.set_num_threads(1)


def make_pairs(rows=None, **overrides):
    settings = gw.Settings(**(SMALL | overrides))
    return gw.AgentPairs(settings, rows or gw.read_maze(settings.maze))


def play_script(pairs, actions, messages=None, goal=0):
    """Play given choices, whatever the Q-values."""
    scripts = messages or [0] * len(actions), [gw.ACTIONS.index(action) for action in actions]
    policies = [lambda q, t, script=script: torch.full(q.shape[:2], script[t]) for script in scripts]
    env_state, memory = gw.start_episodes(pairs, 1)
    episodes = pairs.env.reset(torch.full_like(env_state.state, goal)), memory
    with mock.patch.object(gw, "make_policy", side_effect=policies):
        return gw.collect_rollout(pairs, episodes, len(actions), 0)[0]


def follow_actions(env, goal, actions):
    state = env.goals.index(goal)
    for action in actions:
        assert state != gw.TERMINAL_STATE
        state = int(env.transition_table[state, gw.ACTIONS.index(action)])
    return state


def make_random_maze(seed):
    rng = random.Random(seed)
    while True:
        height, width = rng.randint(1, 6), rng.randint(3, 7)
        marks = ["S", "G", "G", *rng.choices("..#", k=height * width - 3)]
        rng.shuffle(marks)
        rows = ["".join(marks[r * width : (r + 1) * width]) for r in range(height)]
        graph = nx.grid_2d_graph(height, width)
        graph.remove_nodes_from([(r, c) for r, c in graph if rows[r][c] == "#"])
        if nx.is_connected(graph):
            return rows, graph, divmod(marks.index("S"), width)


# ---- Environment


def test_env_figure_4_actions_reach_only_the_bottom_right_goal():
    env = gw.MazeEnv(TMAZE, "partial")
    assert [goal for goal in env.goals if follow_actions(env, goal, FIGURE_4) == gw.TERMINAL_STATE] == [(6, 6)]


def test_env_wall_keeps_state_and_down_reverses_heading():
    env = gw.MazeEnv(TMAZE, "partial")
    assert follow_actions(env, (0, 0), ["left", "right", "down", "stay"]) == 0
    assert env.states[follow_actions(env, (0, 0), ["up", "up", "down"])] == ((0, 0), (5, 3), 2)


def test_env_distances_match_paper():
    assert gw.MazeEnv(TMAZE, "none").distance_to_goal[:4].tolist() == [9, 9, 9, 9]
    assert gw.MazeEnv(gw.MAZES["deadends"], "none").distance_to_goal[:5].tolist() == [9, 6, 9, 9, 9]  # 8.4 on average


@pytest.mark.parametrize("seed", range(12))
def test_transition_table_matches_networkx(seed):
    rows, graph, _ = make_random_maze(seed)
    env = gw.MazeEnv(rows, "partial")
    moves = nx.DiGraph((state, after) for state, row in enumerate(env.transition_table.tolist()) for after in row)
    to_go = nx.shortest_path_length(moves, target=gw.TERMINAL_STATE)
    for index, state in enumerate(env.states):
        assert to_go[index] == nx.shortest_path_length(graph, state.cell, state.goal) == env.distance_to_goal[index]


def test_render_map_rotates_and_pads_to_square():
    env = gw.MazeEnv(["G..", "#S."], "partial")
    assert gw.format_image(env.maps[0]) == ["#####", "#G..#", "##^.#", "#####", "#####"]
    facing_east = follow_actions(env, (0, 0), ["right"])
    assert gw.format_image(env.maps[facing_east]) == ["#####", "#.^##", "#..##", "#G###", "#####"]
    facing_west = follow_actions(env, (0, 0), ["right", "down"])
    assert gw.format_image(env.maps[facing_west]) == ["#####", "###G#", "##^.#", "##..#", "#####"]


@pytest.mark.parametrize(
    "actions, expected",
    [([], "G.."), (["right"], "###"), (["right", "down"], "##G"), (["right", "left", "left"], "#G#")],
)
def test_view_has_three_cells_in_front(actions, expected):
    env = gw.MazeEnv(["G..", "#S."], "partial")
    assert gw.format_image(env.views[env.view_index[follow_actions(env, (0, 0), actions)]]) == [expected]


def test_view_none_has_one_observation():
    assert len(gw.MazeEnv(TMAZE, "none").views) == 1


# ---- The channel and the agents


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({"channel": "passive"}, [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0]),
        ({"channel": "none"}, [None] * 11),
        ({"channel": "active"}, [None] * 4 + [4] + [None] * 3 + [3, None, None]),
        ({"channel": "active", "answers": 1}, [None] * 4 + [4] + [None] * 6),
    ],
)
def test_channel_delivers_expected_messages(overrides, expected):
    rollout = play_script(make_pairs(ONE_GOAL, **overrides), FIGURE_4 * 2, [t % 5 for t in range(11)] * 2)
    assert [
        None if received == NULL_MESSAGE else received for received in rollout.received[:, 0, 0].tolist()
    ] == expected * 2


def test_evaluate_delivers_only_requested_messages():
    rollout = gw.evaluate(make_pairs(channel="active"), epsilon=0.5, repeats=5)
    running = rollout.outcome.done.cumsum(0)[:-1] == 0
    received, stayed = rollout.received != NULL_MESSAGE, rollout.action == gw.ACTIONS.index("stay")
    assert received.any() and not received[0].any()
    assert torch.equal(received[1:][running], stayed[:-1][running])


def test_free_messages_decay_to_zero():
    trainer = gw.Trainer(make_pairs(channel="active", steps=256 * 10))
    for index, expected in ((0, True), (5, False)):
        rollout = trainer.train_step(index)[0]
        assert ((rollout.received[1:] != NULL_MESSAGE) & ~rollout.outcome.requested[:-1]).any() == expected


def test_env_timeout_ends_episode_and_clears_request():
    rollout = play_script(make_pairs(channel="active"), ["stay"] * 101)
    assert rollout.outcome.done[:, 0, 0].nonzero().tolist() == [[99]]
    assert not rollout.outcome.terminated.any() and rollout.received[100, 0, 0] == NULL_MESSAGE


@pytest.mark.parametrize("actions", [FIGURE_4, ["up"] * 100], ids=["goal", "time-out"])
def test_lstm_state_resets_between_episodes(actions):
    rollout = play_script(make_pairs(ONE_GOAL, memory=True, output_scale=1.0), actions * 2)
    for q in (rollout.speaker_q, rollout.listener_q):
        assert not torch.equal(q[3], q[4])  # the same input, with a longer history
        assert torch.equal(q[: len(actions)], q[len(actions) :])


@pytest.mark.parametrize("rows", [TMAZE, ["SG"], ["G" + "." * 9, "#.#.##.#..", "S.#.....#G"], make_random_maze(0)[0]])
def test_agent_matches_unbatched_network(rows):
    pairs, generator = make_pairs(rows, recipe="paper", vocab=3), torch.Generator().manual_seed(0)
    for agent, images in ((pairs.speaker, pairs.env.maps), (pairs.listener, pairs.env.views)):
        w = {name: weight.data.normal_(std=0.2, generator=generator)[1] for name, weight in agent.named_parameters()}
        x = torch.conv2d(images, w["conv1"], w["conv1_bias"], stride=2).relu()
        x = torch.conv2d(x, w["conv2"], w["conv2_bias"]).relu().flatten(1) @ w["project"] + w["project_bias"]
        if agent is pairs.listener:
            x = torch.stack([torch.cat(both) for both in itertools.product(x, torch.eye(4))])
        expected = (x @ w["dense"] + w["dense_bias"]).relu() @ w["head"] + w["head_bias"]
        q, _ = agent(agent.precompute_tables(), torch.arange(len(x)).expand(2, -1), [])
        torch.testing.assert_close(q[1], expected, atol=1e-4, rtol=1e-4)


def test_agent_recurrence_matches_torch_lstm():
    agent, cell = (
        make_pairs(memory=True, recipe="paper").speaker,
        torch.nn.LSTMCell(4 * gw.LSTM_DIM, gw.LSTM_DIM, False),
    )
    for reference, actual in ((cell.weight_ih, torch.eye(4 * gw.LSTM_DIM)), (cell.weight_hh, agent.lstm_state[1])):
        i, f, o, g = actual.detach().T.chunk(4)
        reference.data = torch.cat([i, f, g, o])
    memory, expected, tables = [torch.zeros(2, 1, gw.LSTM_DIM)] * 2, None, agent.precompute_tables()
    for state in (0, 17, 5):
        q, memory = agent(tables, torch.full((2, 1), state), memory)
        expected = cell(tables[1][1, [state]], expected)
        torch.testing.assert_close([part[1] for part in memory], list(expected))
        torch.testing.assert_close(q[1], expected[0] @ agent.lstm_head[1])  # the paper has no path round the LSTM


@pytest.mark.parametrize("memory", [False, True])
def test_agents_share_no_weight_or_gradient(memory):
    pairs = make_pairs(memory=memory)
    rollout = play_script(pairs, FIGURE_4)
    for output, own, other in (
        (rollout.speaker_q, pairs.speaker, pairs.listener),
        (rollout.listener_q, pairs.listener, pairs.speaker),
        (gw.compute_distinct_words_loss(pairs, 0), pairs.listener, pairs.speaker),
        (gw.compute_distinct_goals_loss(pairs.env, rollout), pairs.speaker, pairs.listener),
        (gw.compute_imitation_loss(pairs.env, rollout), pairs.listener, pairs.speaker),
    ):
        pairs.zero_grad()
        output.square().sum().backward(retain_graph=True)
        assert own.head.grad.any() and all(weight.grad is None for weight in other.parameters())


def test_listener_depends_on_speaker_only_through_symbols():
    pairs, route = make_pairs(memory=True), FIGURE_4[:6]
    before = play_script(pairs, route, goal=0)
    for weight in pairs.speaker.parameters():
        weight.data.normal_()
    assert torch.equal(play_script(pairs, route, goal=1).listener_q, before.listener_q)
    assert not torch.equal(play_script(pairs, route, [1] * 6, goal=0).listener_q, before.listener_q)


@pytest.mark.parametrize("overrides", [{}, {"memory": True, "channel": "active"}, ONE_ASK])
def test_train_step_keeps_pairs_independent(overrides):
    plain, disturbed = make_pairs(**overrides), make_pairs(**overrides)
    for weight in disturbed.parameters():
        weight.data[1].normal_()
    for trainer in (gw.Trainer(plain), gw.Trainer(disturbed)):
        for index in range(3):
            trainer.train_step(index)
    assert not torch.equal(plain.speaker.conv1[0], make_pairs(**overrides).speaker.conv1[0])
    for actual, reference in zip(plain.parameters(), disturbed.parameters(), strict=True):
        assert torch.equal(actual[0], reference[0]) and not torch.equal(actual[1], reference[1])


def test_seed_selects_disjoint_pairs():
    heads = torch.cat([make_pairs(seeds=10, seed=seed).speaker.head for seed in (0, 1)])
    assert len(heads.detach().unique(dim=0)) == 20


# ---- Learning


@pytest.mark.parametrize("lambda_", [0.0, 0.6, 0.9, 1.0])
@pytest.mark.parametrize("seed", range(4))
def test_q_lambda_target_equals_weighted_n_step_returns(seed, lambda_):
    rng, length, gamma = random.Random(seed), 14, 0.9
    ends = rng.sample(["goal", "goal", "time-out", "time-out", *[None] * 10], length)
    value = [rng.random() for _ in ends]

    def n_step(t, n):
        for k in range(n):
            if ends[t + k]:
                return gamma**k * (ends[t + k] == "goal")
        return gamma**n * value[t + n]

    def definition(t):
        last = length - 1 - t  # every longer return is cut to this one by the end of the rollout
        shorter = sum((1 - lambda_) * lambda_ ** (n - 1) * n_step(t, n) for n in range(1, last))
        return shorter + lambda_ ** (last - 1) * n_step(t, last)

    reward = torch.tensor([float(end == "goal") for end in ends])
    discount = torch.tensor([0 if end else gamma for end in ends])
    q = torch.tensor([[v, v - 1] for v in value], requires_grad=True)
    choice, settings = torch.ones(length, 1, 1).long(), gw.Settings(recipe="paper", lambda_=lambda_)
    gw.compute_q_lambda_loss(
        settings, q[:, None, None], choice, reward[:, None, None], discount[:, None, None]
    ).backward()
    targets = (q - q.grad * (length - 1) / 2)[:-1, 1]  # the gradient of a mean squared error gives its targets away
    assert targets.tolist() == pytest.approx([definition(t) for t in range(length - 1)], abs=1e-5)
    assert not q.grad[:, 0].any() and not q.grad[-1].any()


def test_discount_applies_ask_cost_and_is_zero_when_done(monkeypatch):
    discounts, original = [], gw.compute_q_lambda_loss

    def record_discount(*args, reward, discount):
        discounts.append(discount)
        return original(*args, reward, discount)

    monkeypatch.setattr(gw, "compute_q_lambda_loss", record_discount)
    rollout = gw.Trainer(make_pairs(channel="active", gamma=0.81, ask_cost=0.5, rollout=128)).train_step(0)[0]
    assert (rollout.outcome.done & ~rollout.outcome.terminated).any()
    for where, expected in (
        (rollout.outcome.done, 0),
        (rollout.outcome.requested & ~rollout.outcome.done, 0.9),
        (~rollout.outcome.requested & ~rollout.outcome.done, 0.81),
    ):
        assert discounts[0][where].unique().tolist() == pytest.approx([expected])


def test_advantage_lowers_target_of_non_greedy_choice():
    q = torch.tensor([[0.5, 0.1], [0.0, 0.0]])[:, None, None]
    choice, reward, discount = torch.ones(2, 1, 1).long(), torch.ones(2, 1, 1), torch.zeros(2, 1, 1)
    for advantage, target in ((0.0, 1.0), (0.5, 1 - 0.5 * 0.4)):
        loss = gw.compute_q_lambda_loss(gw.Settings(advantage=advantage), q, choice, reward, discount)
        assert loss.item() == pytest.approx((target - 0.1) ** 2)


def test_policy_mixes_softmax_with_epsilon():
    q, generator = torch.tensor([0.6, 0.3, 0.0, 0.0, -3.0]), torch.Generator().manual_seed(0)

    def uniform(*shape):
        return torch.rand(1, 40000, *shape, generator=generator)

    for temperature, policy in ((0.3, (q / 0.3).softmax(0)), (0.0, torch.eye(5)[0])):
        choices = gw.make_policy(uniform, 5, 0.2, temperature)(q, 0)
        torch.testing.assert_close(choices.bincount() / 40000, 0.8 * policy + 0.04, atol=0.01, rtol=0)


def test_whiten_features_decorrelates():
    mixing = torch.tensor([[2.0, 1], [1, 2]])  # gives a correlation of 0.8
    white = gw.whiten_features(torch.randn(1, 200, 2, generator=torch.Generator().manual_seed(0)) @ mixing + 5)[0]
    torch.testing.assert_close(white.T @ white / 200, torch.eye(2), atol=0.15, rtol=0)


@pytest.mark.parametrize("vocab", [2, 5, 16])
def test_distinct_words_loss_matches_brute_force(vocab):
    pairs, words = make_pairs(vocab=vocab, output_scale=1.0, distinct_words=1), min(vocab, 5)
    log_policy = (pairs.listener.precompute_tables()[0][1] / 0.3).log_softmax(-1).view(-1, vocab + 1, 5)
    dictionaries = itertools.permutations([2, 3] if vocab == 2 else range(5))  # two symbols are for right and left
    best = max(log_policy[:, range(words), actions].mean().item() for actions in dictionaries)
    assert gw.compute_distinct_words_loss(pairs, 0)[1].item() == pytest.approx(-best, abs=1e-5)


def test_distinct_words_loss_has_gradient_without_skip():
    pairs = make_pairs(memory=True, skip=False)
    gw.compute_distinct_words_loss(pairs, 0).sum().backward()
    assert pairs.listener.lstm_input.grad.any() and pairs.listener.dense.grad.any()
    assert not pairs.listener.head.grad.any()


def test_random_starts_apply_only_to_far_goals_in_training():
    assert gw.Settings().random_starts == gw.Settings(maze="deadends").random_starts == 0
    pairs = make_pairs(maze=MAZES / "tmaze13.txt", envs=64, rollout=128, steps=64 * 128 * 1000)
    env, goals = pairs.env, len(pairs.env.goals)
    rollouts = (gw.Trainer(pairs).train_step(index)[0] for index in (0, 999))
    early, late = (rollout.outcome.initial_state[1:][rollout.outcome.done[:-1]] for rollout in rollouts)
    assert (early >= goals).float().mean() > 0.9 and (late < goals).float().mean() > 0.9
    assert env.distance_to_goal[early].median() < env.distance_to_goal.median() / 2
    rollout = gw.evaluate(pairs, epsilon=0.5, repeats=5)
    assert (rollout.outcome.initial_state < goals).all()


def test_settings_derive_defaults_from_maze_unless_overridden():
    near, far = gw.Settings(), gw.Settings(maze=MAZES / "tmaze13.txt")
    assert all(getattr(near, name) == getattr(gw.Settings, name) for name in vars(near).keys() - {"overrides"})
    assert (far.steps, far.features) == (2 * near.steps, 64)  # its goals are 18 moves away, and not 9
    overrides = {"steps": 10, "features": 32, "random_starts": 0, "gamma": 0.5}
    assert vars(gw.Settings(maze=MAZES / "tmaze13.txt", **overrides)).items() >= overrides.items()


@pytest.mark.parametrize("seed", range(4))
def test_progress_reward_is_the_change_in_distance(seed):
    rows, graph, _ = make_random_maze(seed)
    pairs = make_pairs(rows, progress_reward=0.5)
    rollout, _ = gw.Trainer(pairs).train_step(0)
    expected = []
    for index, action in zip(rollout.env_state.state.flatten(), rollout.action.flatten(), strict=True):
        state = pairs.env.states[index]
        distances = nx.shortest_path_length(graph, state.goal)
        expected.append(0.5 * (distances[state.cell] - distances[pairs.env.move(state, gw.ACTIONS[action]).cell]))
    assert any(expected) and gw.compute_progress_reward(pairs, rollout).flatten().tolist() == expected


def test_settings_add_progress_reward_only_with_loops_beyond_20_moves():
    assert gw.Settings(maze=MAZES / "branches15.txt").progress_reward > 0
    assert gw.Settings(maze=MAZES / "branches15.txt", recipe="paper").progress_reward == 0
    assert gw.Settings(maze=MAZES / "tmaze13.txt").progress_reward == 0
    tree = gw.Settings(maze=MAZES / "tree15.txt")
    assert (tree.progress_reward, tree.envs, tree.rollout) == (0, 128, 16)


def test_paper_recipe_has_published_values():
    paper = gw.Settings(recipe="paper", preset="full", channel="active", view="none", maze=MAZES / "tmaze13.txt")
    assert (paper.epsilon, paper.gamma, paper.lambda_, paper.steps, paper.ask_cost) == (0.01, 0.99, 0.9, 30_000_000, 1)
    assert (paper.temperature, paper.advantage, paper.random_starts, paper.features) == (0, 0, 0, 32)
    assert gw.Settings(recipe="paper", advantage=0.5).advantage == 0.5


@pytest.mark.parametrize("name", gw.PAPER_RECIPE)
def test_each_departure_changes_weights(name):
    condition, heads = {"channel": "active", "memory": name == "skip", "ask_cost": 0.5, "random_starts": 1}, []
    for undo in ({}, {name: gw.PAPER_RECIPE[name]}):
        trainer = gw.Trainer(make_pairs(["G.S.G"], **condition | undo))
        trainer.train_step(0)
        trainer.train_step(3)
        heads.append(trainer.pairs.listener.head)
    assert not torch.equal(*heads)


@pytest.mark.parametrize("vocab", range(2, 17))
def test_each_vocab_size_uses_all_symbols(vocab):
    rollout = gw.Trainer(make_pairs(vocab=vocab, channel="active", memory=vocab % 2, envs=32, rollout=8)).train_step(0)[
        0
    ]
    assert rollout.message.unique().tolist() == list(range(vocab)) and rollout.received.max() <= vocab


@pytest.mark.parametrize("agent", ["speaker", "listener"])
def test_train_step_rejects_non_finite_loss(agent):
    trainer = gw.Trainer(make_pairs())
    getattr(trainer.pairs, agent).conv1.data[1] = torch.nan
    with pytest.raises(gw.InputError, match="non-finite loss at update 0"):
        trainer.train_step(0)


def test_train_learns_protocol_that_needs_the_channel(tmp_path):
    scores = gw.train(gw.Settings(view="none", seeds=3, steps=400_000), tmp_path)["scores"]
    assert sum(scores["optimal"]) >= 2
    env, solved = gw.MazeEnv(TMAZE, "none"), 0
    for episode in json.loads((tmp_path / "episodes.json").read_text()):
        if scores["optimal"][episode["seed"]]:
            assert len(episode["actions"]) == len(episode["messages"]) == 9
            solved += follow_actions(env, tuple(episode["goal"]), episode["actions"]) == gw.TERMINAL_STATE
    assert solved == 4 * sum(scores["optimal"])
    muted = gw.AgentPairs(gw.Settings(view="none", seeds=3, channel="none"), TMAZE)
    muted.load_state_dict(gw.open_run(tmp_path).state_dict())
    assert not gw.evaluate(muted).outcome.terminated.any()


def test_train_solves_maze_with_far_goals():
    pairs = gw.AgentPairs(
        gw.Settings(maze=MAZES / "tmaze13.txt", seeds=1, steps=600_000), gw.read_maze(MAZES / "tmaze13.txt")
    )
    trainer = gw.Trainer(pairs)
    for index in range(pairs.settings.update_count):
        trainer.train_step(index)
    assert [len(episode["actions"]) for episode in gw.transcribe(pairs)].count(18) >= 3


# ---- Scores


@pytest.mark.parametrize(
    "channel, expected", [("active", [0.5, 0.5, 9 / 22, 1]), ("passive", [0.5, 9 / 22, 9 / 22, 0])]
)
def test_episode_metrics_match_hand_computed_values(channel, expected):
    pairs = make_pairs(ONE_GOAL, channel=channel)
    measures = gw.average_episode_metrics(
        gw.sum_episode_metrics(pairs.env, play_script(pairs, FIGURE_4 + ["up"] * 105))
    )
    assert [measures[name][0] for name in ("return", "reward", "reward_with_asks", "asks")] == pytest.approx(expected)
