"""A speaker who sees a maze and a listener who walks it learn a five-symbol language.

Reproduces Kalinowska et al. (CogSci 2022), "Towards Situated Communication in Multi-Step
Interactions: Time is a Key Pressure in Communication Emergence".

    pip install torch numpy networkx tqdm
    python gridworld.py                                    # ten pairs learn the T-maze
    python gridworld.py train --channel active --out RUN   # a symbol costs the listener a move
    python gridworld.py show RUN                           # one episode, step by step

The paper's method comes first: settings, environment, networks, rollout, Q(lambda), training.
Our departures follow, each in a function named after its setting; --recipe paper turns them off.
Then come evaluation, run directories and the command line. In a notebook, call main(["train"]).

Shapes: T steps, P pairs of agents (--seeds), B episodes per pair (--envs), V symbols.
"""

import json
import linecache
import os
import re
import sys
import tokenize
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, RawTextHelpFormatter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from functools import partial
from hashlib import sha256
from itertools import batched, count, permutations
from math import ceil, inf, sqrt
from operator import add
from pathlib import Path
from textwrap import dedent
from time import perf_counter
from typing import Any, NamedTuple

import filelock  # installed with torch
import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate
from tqdm import tqdm


# ---------------------------------------------------------------------------------------- Settings
@dataclass(frozen=True, init=False)
class Settings:
    """Everything that decides a run. Each field is a flag, and its comment is the flag's help."""

    maze: str = "tmaze"  # deadends, fourgoals, or a file of # wall, . floor, S start, G goal
    view: str = "partial"  # the listener sees three cells in front, or none
    memory: bool = False  # give both agents an LSTM
    channel: str = "passive"  # heard always; active: after asking; none: never
    vocab: int = 5  # the number of symbols
    answers: int = 100  # only this many asks of an episode are answered
    recipe: str = "improved"  # or paper, which undoes every departure
    preset: str = "quick"  # 1.2 million steps; smoke: 4,096; full: 30 million
    seeds: int = 10  # independent pairs, trained at once
    seed: int = 0  # selects the set of pairs; sets do not overlap
    steps: int = 1_200_000  # environment steps for each pair
    envs: int = 128  # episodes that each pair plays in parallel
    rollout: int = 16  # steps between updates
    features: int = 32  # size of the CNN's representation
    lambda_: float = 0.9  # lambda of Q(lambda)
    epsilon: float = 0.01  # probability of a uniformly random choice

    # Departures from the paper. PAPER_RECIPE has the values that undo them.
    gamma: float = 0.9  # discount per step
    learning_rate: float = 4e-3  # Adam's step size
    temperature: float = 0.3  # explore by softmax at this temperature; 0 is greedy
    random_starts: float = 0.0  # initial fraction of episodes that start anywhere
    progress_reward: float = 0.0  # reward for a move towards the goal, and cost of one away
    anneal: bool = True  # lower the learning rate linearly to zero
    advantage: float = 0.98  # advantage learning: widens Q-value gaps by 1 / (1 - this)
    distinct_words: float = 0.015  # weight of the listener's early loss on synonyms
    free_messages: bool = True  # early on, an active listener also hears without asking
    ask_cost: float = 1.0  # an ask is discounted as this many steps
    whiten: bool = True  # decorrelate the speaker's features over the maze's maps
    layer_norm: bool = True  # normalise the features and the hidden layer
    output_scale: float = 0.01  # initial gain of the output weights
    skip: bool = True  # the output sees the hidden layer as well as the LSTM

    # --one-ask, and its training aids, which act only with it.
    one_ask: bool = False  # teach the listener to ask once; needs --memory --channel active
    distinct_goals: float = 1.0  # weight of the speaker's loss on goals that share a symbol
    imitation: float = 0.2  # weight of the listener's early loss on the teacher's action
    teacher_forcing: float = 1.0  # initial fraction of actions that the teacher takes

    def __init__(self, **overrides: Any):
        for name, value in overrides.items():
            kind = type(getattr(Settings, name))
            allowed = ALLOWED_VALUES.get(name, (0, 1e12))
            is_valid = value in allowed
            if kind is not str and not isinstance(value, str):
                is_valid = allowed[0] <= value <= allowed[1] and kind(value) == value
            check_input(
                is_valid or name == "maze", f"{format_flag(name)} {value!r} is outside {allowed}"
            )
            overrides[name] = kind(value)  # a checkpoint with a Path or NumPy number would not load
        vars(self).update(overrides, overrides=overrides)
        if len(overrides) < len(fields(self)):  # else stored; its maze may be gone
            vars(self).update(get_derived_defaults(self) | overrides)

    @property
    def update_count(self) -> int:
        return ceil(self.steps / (self.envs * self.rollout))

    def make_rngs(self, *stream: int) -> list:
        """Return a generator for each pair. A stream is seeded by its id, so no state is saved."""
        return [np.random.default_rng([self.seed, pair, *stream]) for pair in range(self.seeds)]


configure = Settings
PRESET_STEPS = {"smoke": 4096, "quick": 1_200_000, "full": 30_000_000}
PAPER_RECIPE = {
    "gamma": 0.99,
    "learning_rate": 1e-4,  # tuned, since the paper gives no batch size
    "temperature": 0.0,
    "random_starts": 0.0,
    "anneal": False,
    "advantage": 0.0,
    "distinct_words": 0.0,
    "free_messages": False,
    "ask_cost": 1.0,
    "whiten": False,
    "layer_norm": False,
    "output_scale": 1.0,
    "skip": False,
}
# A string's choices, or a number's minimum and maximum. The default is 0 to 1e12.
ALLOWED_VALUES: dict = {
    "view": ("none", "partial"),
    "channel": ("none", "passive", "active"),
    "recipe": ("improved", "paper"),
    "preset": tuple(PRESET_STEPS),
    "vocab": (2, 16),
    "seeds": (1, 100),
    "steps": (1, 1e12),
    "envs": (1, 256),
    "rollout": (2, 128),
    "features": (1, 256),
} | dict.fromkeys(["lambda_", "epsilon", "gamma", "advantage"], (0, 1))


# ------------------------------------------------------------------------------------- Environment
MAZES = {
    "tmaze": """
        G#####G
        .#####.
        .#####.
        .......
        .##.##.
        .##.##.
        G##S##G""".split(),
    "deadends": """
        G##G##G
        .##.##.
        .##.##.
        .......
        .##.##.
        .##.##.
        G##S##G""".split(),
    "fourgoals": """
        G..#..G
        ##.#.##
        ##...#G
        ###.##.
        G......
        ###.###
        ###S###""".split(),  # ours, not the paper's
}
QUARTER_TURNS = {"up": 0, "down": 2, "right": 1, "left": 3, "stay": 0}
ACTIONS = tuple(QUARTER_TURNS)
STAY_ACTION = ACTIONS.index("stay")  # an active listener's request for a message
FORWARD = (-1, 0), (0, 1), (1, 0), (0, -1)  # by heading, clockwise from north
TERMINAL_STATE = -1
MAX_EPISODE_STEPS = 100


class State(NamedTuple):
    goal: tuple  # (row, column)
    cell: tuple
    heading: int


class EnvState(NamedTuple):
    """The episodes in progress. Each field is (P, B)."""

    initial_state: Tensor
    state: Tensor  # an index into MazeEnv.states
    episode_length: Tensor
    request_count: Tensor
    requested: Tensor  # the last action asked for a message
    terminated: Tensor  # the last action reached the goal
    done: Tensor  # terminated, or timed out


def find_cells(rows: list, marks: str) -> list:
    return [(r, c) for r, row in enumerate(rows) for c, mark in enumerate(row) if mark in marks]


def build_maze_graph(rows: list) -> nx.Graph:
    return nx.grid_2d_graph(len(rows), len(rows[0])).subgraph(find_cells(rows, ".SG")).copy()


class MazeEnv:
    """A maze as tables over its reachable states. State g starts an episode with goal g."""

    def __init__(self, rows: list, view: str):
        self.graph = build_maze_graph(rows)
        self.goals = find_cells(rows, "G")
        self.size = max(len(rows), len(rows[0])) + 2  # padded to a square, so that it can rotate
        self.states = [State(goal, find_cells(rows, "S")[0], 0) for goal in self.goals]
        state_to_index = dict(zip(self.states, count()))
        transitions = []
        for state in self.states:  # breadth-first search: the list grows during the loop
            next_states = [self.move(state, action) for action in ACTIONS]
            for next_state in next_states:
                if next_state.cell != state.goal and next_state not in state_to_index:
                    state_to_index[next_state] = len(self.states)
                    self.states.append(next_state)
            transitions.append([state_to_index.get(each, TERMINAL_STATE) for each in next_states])
        self.transition_table = torch.tensor(transitions)  # (states, actions)
        distances = {goal: nx.shortest_path_length(self.graph, goal) for goal in self.goals}
        self.distance_to_goal = torch.tensor([distances[s.goal][s.cell] for s in self.states])

        self.maps = torch.stack([self.render_map(state) for state in self.states])
        positions = self.maps[:, 1].nonzero().tolist()
        views = torch.stack([self.maps[i, :, r - 1 : r, c - 1 : c + 2] for i, r, c in positions])
        if view == "none":
            views.zero_()
        self.views, self.view_index = views.unique(dim=0, return_inverse=True)

    def reset(self, initial_state: Tensor) -> EnvState:
        zero = torch.zeros_like(initial_state)
        false = zero.bool()
        return EnvState(initial_state, initial_state, zero, zero, false, false, false)

    def step(self, env_state: EnvState, action: Tensor, channel: str) -> EnvState:
        state = self.transition_table[env_state.state, action]
        length = env_state.episode_length + 1
        requested = (action == STAY_ACTION) & (channel == "active")
        request_count = env_state.request_count + requested
        terminated = state == TERMINAL_STATE
        done = terminated | (length == MAX_EPISODE_STEPS)
        return EnvState(
            env_state.initial_state, state, length, request_count, requested, terminated, done
        )

    def move(self, state: State, action: str) -> State:
        """Turn, then step. Walking into a wall changes nothing, not even the heading."""
        heading = (state.heading + QUARTER_TURNS[action]) % 4
        cell = tuple(map(add, state.cell, FORWARD[heading]))
        return (
            State(state.goal, cell, heading) if action != "stay" and cell in self.graph else state
        )

    def render_map(self, state: State) -> Tensor:
        """Return the speaker's (3, size, size) input: walls, listener and goal, with ahead up."""
        image = np.zeros((3, self.size, self.size), "float32")
        for channel, cells in enumerate((self.graph, [state.cell], [state.goal])):
            for row, column in cells:
                image[channel, row + 1, column + 1] = 1
        image[0] = 1 - image[0]  # floor to walls
        return torch.tensor(image).rot90(state.heading, (1, 2))


# ---------------------------------------------------------------------------------------- Networks
FILTERS = 16  # the paper gives no layer sizes
HIDDEN_DIM = 64
LSTM_DIM = 32


class Agent(nn.Module):
    """CNN, dense layer, optional LSTM, Q-values. Each weight has a leading axis of P pairs."""

    def __init__(self, settings: Settings, observations: Tensor, is_listener: bool):
        super().__init__()
        self.settings = settings
        self.observations = observations  # every image that this agent can see
        self.is_listener = is_listener
        rngs = settings.make_rngs(0, is_listener)

        def init_weight(*shape: int, fan_in: float = 0, gain: float = 1) -> Any:
            """Uniform within 1 / sqrt(fan_in), as in torch. The default fan_in is shape[0]."""
            uniform = np.array([rng.uniform(-1, 1, shape) for rng in rngs], "float32")
            return nn.Parameter(torch.tensor(uniform) * gain / sqrt(fan_in or shape[0]))

        init_bias = partial(init_weight, gain=0)
        init_head = partial(init_weight, gain=settings.output_scale)  # departure `output_scale`
        output_dim = len(ACTIONS) if is_listener else settings.vocab
        kernel1 = np.minimum(3, observations.shape[2:])  # 3x3, or less if the image is smaller
        conv1_size = (observations.shape[2:] - kernel1) // 2 + 1
        kernel2 = np.minimum(3, conv1_size)
        self.conv1 = init_weight(FILTERS, 3, *kernel1, fan_in=3 * kernel1.prod())
        self.conv1_bias = init_bias(FILTERS)
        self.conv2 = init_weight(FILTERS, FILTERS, *kernel2, fan_in=FILTERS * kernel2.prod())
        self.conv2_bias = init_bias(FILTERS)
        self.project = init_weight(FILTERS * (conv1_size - kernel2 + 1).prod(), settings.features)
        self.project_bias = init_bias(1, settings.features)
        self.dense = init_weight(settings.features, HIDDEN_DIM)
        self.dense_bias = init_bias(1, HIDDEN_DIM)
        self.head = init_head(HIDDEN_DIM, output_dim)
        self.head_bias = init_bias(1, output_dim)
        if is_listener:  # a further input for each symbol, and one for the null message
            message_weight = init_weight(settings.vocab + 1, HIDDEN_DIM, fan_in=1)
            self.dense = nn.Parameter(torch.cat([self.dense, message_weight], 1))
        if settings.memory:
            self.lstm_input = init_weight(HIDDEN_DIM, 4 * LSTM_DIM)
            self.lstm_bias = init_bias(1, 4 * LSTM_DIM)
            self.lstm_state = init_weight(LSTM_DIM, 4 * LSTM_DIM)
            self.lstm_head = init_head(LSTM_DIM, output_dim)

    def encode_images(self, images: Tensor) -> Tensor:
        """The CNN, with a group of filters per pair: (N, 3, height, width) -> (P, N, features)."""
        pair_count = self.settings.seeds
        x = F.conv2d(images, self.conv1.flatten(0, 1), self.conv1_bias.flatten(), stride=2).relu_()
        x = F.conv2d(x, self.conv2.flatten(0, 1), self.conv2_bias.flatten(), groups=pair_count)
        return x.relu_().reshape(len(x), pair_count, -1).transpose(0, 1) @ self.project

    def precompute_tables(self) -> tuple:
        """Return each input's term of the Q-values, and of the LSTM's gates: (P, inputs, ...).

        A maze has fewer distinct inputs than a rollout has steps, so this runs each of them once.
        """
        settings = self.settings
        chunks = self.observations.split(64)  # each fits the CPU's cache
        x = torch.cat([*map(self.encode_images, chunks)], 1)
        if settings.whiten and not self.is_listener:
            x = whiten_features(x)
        x = apply_layer_norm(settings, x + self.project_bias)
        if self.is_listener:  # every view, concatenated with every one-hot message
            messages = torch.eye(settings.vocab + 1).repeat(*x.shape[:2], 1)
            x = torch.cat([x.repeat_interleave(settings.vocab + 1, 1), messages], -1)
        x = apply_layer_norm(settings, x @ self.dense + self.dense_bias).relu()
        q_table = x @ apply_skip(settings, self.head) + self.head_bias
        return q_table, x @ self.lstm_input + self.lstm_bias if settings.memory else None

    def forward(self, tables: tuple, inputs: Tensor, memory: list) -> tuple:
        """One step: (P, B) input indices -> (P, B, choices) Q-values, and the LSTM's [h, c]."""
        q_table, gate_table = tables
        q_values = q_table.gather(1, inputs[..., None].expand(-1, -1, q_table.shape[2]))
        if not memory:
            return q_values, []
        h, c = memory
        rows = inputs + gate_table.shape[1] * torch.arange(len(inputs))[:, None]
        gates = F.embedding(rows, gate_table.flatten(0, 1)).baddbmm(h, self.lstm_state)
        i, f, o, g = gates.chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return q_values.baddbmm(h, self.lstm_head), [h, c]


class AgentPairs(nn.Module):
    def __init__(self, settings: Settings, rows: list):
        super().__init__()
        self.settings = settings
        self.env = MazeEnv(rows, settings.view)
        self.speaker = Agent(settings, self.env.maps, is_listener=False)
        self.listener = Agent(settings, self.env.views, is_listener=True)
        self.speaker.requires_grad_(settings.channel != "none")


# ----------------------------------------------------------------------------------------- Rollout
class Rollout(NamedTuple):
    """Each tensor is (T, P, B), and Q-values have a further axis of choices."""

    env_state: EnvState  # before the action
    speaker_q: Tensor
    message: Tensor
    received: Tensor  # the message, or V if none was delivered
    listener_q: Tensor
    action: Tensor
    outcome: EnvState  # after the action


def start_episodes(pairs: AgentPairs, env_count: int) -> tuple:
    """Return an EnvState that cycles through the goals, and the [h, c, h, c] of both LSTMs."""
    goals = (torch.arange(env_count) % len(pairs.env.goals)).repeat(pairs.settings.seeds, 1)
    memory = [torch.zeros(*goals.shape, LSTM_DIM)] * 4 if pairs.settings.memory else []
    return pairs.env.reset(goals), memory


def make_policy(uniform: Callable, choice_count: int, epsilon: float, temperature: float) -> Any:
    """Return an epsilon-greedy function of (Q-values, t). Its random numbers are drawn at once."""
    explores = uniform() < epsilon
    random_choice = (uniform() * choice_count).long()
    noise = sample_temperature_noise(uniform(choice_count), temperature)
    return lambda q, t: random_choice[t].where(explores[t], (q.detach() + noise[t]).argmax(-1))


def collect_rollout(
    pairs: AgentPairs, episodes: tuple, step_count: int, epsilon: float, update: int = -1
) -> tuple:
    """Return a Rollout, and the `episodes` to continue from. Only `received` links the agents.

    Without `update`, this is an evaluation: progress is 1, where every training aid is off.
    """
    settings = pairs.settings
    env = pairs.env
    tensors, memory = episodes
    env_state = EnvState(*tensors)
    progress = update / settings.update_count if update >= 0 else 1
    rngs = settings.make_rngs(1, 1 + update)

    def uniform(*shape: int) -> Tensor:
        size = step_count, env_state.state.shape[1], *shape
        return torch.from_numpy(np.stack([rng.random(size, "float32") for rng in rngs], 1))

    temperature = settings.temperature if progress < 1 else 0
    choose_message = make_policy(uniform, settings.vocab, epsilon, temperature)
    choose_action = make_policy(uniform, len(ACTIONS), epsilon, temperature)
    is_random, random_states = sample_random_starts(pairs, uniform, progress)
    initial_states = random_states.where(is_random, (uniform() * len(env.goals)).long())
    is_free = sample_free_messages(settings, uniform, progress) | (settings.channel == "passive")
    is_forced = uniform() < settings.teacher_forcing * get_auxiliary_weight(progress)

    speaker_tables = pairs.speaker.precompute_tables()
    listener_tables = pairs.listener.precompute_tables()
    steps = []
    for t in range(step_count):
        speaker_q, speaker_memory = pairs.speaker(speaker_tables, env_state.state, memory[:2])
        message = choose_message(speaker_q, t)
        is_answered = env_state.requested & (env_state.request_count <= settings.answers)
        received = message.where(is_answered | is_free[t], settings.vocab)

        inputs = env.view_index[env_state.state] * (settings.vocab + 1) + received
        listener_q, listener_memory = pairs.listener(listener_tables, inputs, memory[2:])
        action = choose_action(listener_q, t)
        if settings.one_ask:  # teacher forcing
            action = get_teacher_action(env, env_state).where(is_forced[t], action)
        outcome = env.step(env_state, action, settings.channel)
        steps.append(Rollout(env_state, speaker_q, message, received, listener_q, action, outcome))

        select_if_done: Any = partial(torch.where, outcome.done)
        env_state = EnvState(*map(select_if_done, env.reset(initial_states[t]), outcome))
        not_done = (~outcome.done)[..., None].float()
        memory = [state * not_done for state in speaker_memory + listener_memory]
    memory = [state.detach() for state in memory]  # gradients stop between rollouts
    return default_collate(steps), ([*env_state], memory)  # as a checkpoint stores them


# --------------------------------------------------------------------------------------- Q(lambda)
def compute_q_lambda_loss(
    settings: Settings, q_values: Tensor, choice: Tensor, reward: Tensor, discount: Tensor
) -> Tensor:
    """Return one agent's (P,) squared error from the return. The last step only bootstraps.

    G[t] = r[t] + gamma ((1 - lambda) max Q[t + 1] + lambda G[t + 1])
    """
    max_q = q_values.detach().amax(-1)
    chosen_q = q_values.gather(-1, choice[..., None])[..., 0]
    returns = max_q.clone()
    for t in reversed(range(len(returns) - 1)):
        next_return = (1 - settings.lambda_) * max_q[t + 1] + settings.lambda_ * returns[t + 1]
        returns[t] = reward[t] + discount[t] * next_return
    target = apply_advantage(settings, returns, chosen_q.detach() - max_q)
    return (chosen_q - target)[:-1].square().mean((0, 2))


def agent_losses(pairs: AgentPairs, rollout: Rollout, progress: float) -> dict:
    """Both agents get a reward of 1 at the goal, and each learns from it independently."""
    settings = pairs.settings
    outcome = rollout.outcome
    reward = outcome.terminated.float()
    reward += compute_progress_reward(pairs, rollout)
    discount = apply_ask_cost(settings, outcome.requested) * ~outcome.done  # 0 at a time-out too
    compute_loss = partial(compute_q_lambda_loss, settings, reward=reward, discount=discount)
    speaker = compute_loss(rollout.speaker_q, rollout.message)
    listener = compute_loss(rollout.listener_q, rollout.action)
    listener += compute_distinct_words_loss(pairs, progress)
    if settings.one_ask:
        speaker += settings.distinct_goals * compute_distinct_goals_loss(pairs.env, rollout)
        weight = settings.imitation * get_auxiliary_weight(progress)
        listener += weight * compute_imitation_loss(pairs.env, rollout)
    return {"speaker_loss": speaker, "listener_loss": listener}


# ---------------------------------------------------------------------------------------- Training
class Trainer:
    """The training loop's body: one Adam step per rollout. `train_with_checkpoints` repeats it.

    Adam is elementwise, so it couples no two agents.
    """

    def __init__(self, pairs: AgentPairs):
        self.pairs = pairs
        self.episodes = start_episodes(pairs, pairs.settings.envs)
        self.optimizer = torch.optim.Adam(pairs.parameters(), betas=(0.9, 0.99), fused=True)

    def train_step(self, update: int) -> tuple:
        """Return the rollout, and this update's columns of log.csv, each for every pair."""
        settings = self.pairs.settings
        progress = update / settings.update_count
        rollout, self.episodes = collect_rollout(
            self.pairs, self.episodes, settings.rollout, settings.epsilon, update
        )
        losses = agent_losses(self.pairs, rollout, progress)
        loss = torch.stack([*losses.values()]).sum()
        check_input(loss.isfinite(), f"non-finite loss at update {update}; lower --learning-rate")
        self.optimizer.param_groups[0]["lr"] = anneal_learning_rate(settings, progress)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        symbol_probs = torch.eye(settings.vocab)[rollout.message].mean((0, 2))
        return rollout, losses | {"speaker_entropy": torch.special.entr(symbol_probs).sum(-1)}


# -------------------------------------------------------------------------------------- Departures
# That was the paper's method. With --recipe paper, each of these changes nothing.
AUXILIARY_DECAY_FRACTION = 0.5  # of training, over which the early aids fade to zero


def get_derived_defaults(settings: Settings) -> dict:
    """Return the defaults that follow from the preset, the recipe and the task."""
    rows = read_maze(settings.maze)
    graph = build_maze_graph(rows)
    distances = nx.shortest_path_length(graph, *find_cells(rows, "S"))
    goals = find_cells(rows, "G")
    distance = max(9, *map(distances.get, goals))  # 9 in the paper's mazes
    steps = PRESET_STEPS[settings.preset]
    defaults: dict = {"steps": steps * distance // 9}
    if distance > 9:  # a random walk seldom finds a goal, and there are more maps to learn
        defaults.update(random_starts=1.0, features=64)
    if distance > 20:  # a far goal's values must exceed the softmax's noise
        defaults.update(gamma=1 - 2 / distance, temperature=6 / distance)
        if not nx.is_forest(graph):  # only a loop offers a longer route
            defaults.update(progress_reward=0.05, envs=256, rollout=32)
    if settings.channel == "active" and settings.view == "none" and not settings.memory:
        defaults["ask_cost"] = 0.5  # at 1, the best policy asks half the time, so is not greedy
    if settings.recipe == "paper":
        defaults = PAPER_RECIPE | {"steps": steps, "envs": 64}
    if settings.one_ask:
        check_input(
            settings.memory and settings.channel == "active" and settings.vocab >= len(goals),
            "--one-ask needs --memory, --channel active and a symbol for each goal: "
            f"--vocab {len(goals)} or more",
        )
        defaults.update(distinct_words=0.0, free_messages=False, random_starts=0.0)
        defaults["steps"] *= 2
    return defaults


def get_auxiliary_weight(progress: float) -> float:
    return max(0, 1 - progress / AUXILIARY_DECAY_FRACTION)


def compute_log_probs(q_values: Tensor) -> Tensor:
    """Return the softmax policy that the auxiliary losses act on. Its temperature is fixed."""
    return (q_values / 0.3).log_softmax(-1)


def whiten_features(features: Tensor) -> Tensor:
    """Decorrelate (P, maps, features) over maps, so that mirror images cannot collapse into one."""
    centred = features - features.mean(1, keepdim=True)
    covariance = centred.mT @ centred / centred.shape[1]
    identity = torch.eye(centred.shape[2])
    ridge = 0.03 * centred.square().mean((1, 2), keepdim=True) + 1e-12  # less is unstable
    factor, _ = torch.linalg.cholesky_ex(covariance + ridge * identity)
    return centred @ torch.linalg.solve_triangular(factor, identity, upper=False).mT


def apply_layer_norm(settings: Settings, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) if settings.layer_norm else x


def apply_skip(settings: Settings, head: Tensor) -> Tensor:
    """Return the weights from the hidden layer to the Q-values: zero if all must pass the LSTM."""
    return head if settings.skip or not settings.memory else 0 * head


def sample_temperature_noise(uniform: Tensor, temperature: float) -> Tensor:
    """The argmax of Q plus this Gumbel noise is a sample from softmax(Q / temperature)."""
    return temperature * -(-uniform.clamp_min(1e-10).log()).log()


def sample_random_starts(pairs: AgentPairs, uniform: Callable, progress: float) -> tuple:
    """Return which new episodes start away from S, and their states: most are near the goal."""
    nearest_first = pairs.env.distance_to_goal.argsort(stable=True)
    states = nearest_first[(uniform() ** 3 * len(nearest_first)).long()]
    return uniform() < pairs.settings.random_starts * (1 - progress), states


def compute_progress_reward(pairs: AgentPairs, rollout: Rollout) -> Tensor:
    """Reward each move by its change in distance, so that a longer route is not locked in."""
    distance = F.pad(pairs.env.distance_to_goal, (0, 1))  # 0 for TERMINAL_STATE
    change = distance[rollout.env_state.state] - distance[rollout.outcome.state]
    return pairs.settings.progress_reward * change


def sample_free_messages(settings: Settings, uniform: Callable, progress: float) -> Tensor:
    """Return the steps at which an active listener hears the speaker without having asked."""
    is_enabled = settings.free_messages and settings.channel == "active"
    return uniform() < (get_auxiliary_weight(progress) if is_enabled else 0)


def apply_ask_cost(settings: Settings, requested: Tensor) -> Tensor:
    """Return each step's discount: gamma, or gamma ** ask_cost for an ask."""
    return settings.gamma ** torch.where(requested, settings.ask_cost, 1)


def apply_advantage(settings: Settings, returns: Tensor, advantage: Tensor) -> Tensor:
    """Baird (1993): lower a worse choice's target, so that gaps exceed the network's error."""
    return returns + settings.advantage * advantage


def anneal_learning_rate(settings: Settings, progress: float) -> float:
    return settings.learning_rate * (1 - progress if settings.anneal else 1)


def compute_distinct_words_loss(pairs: AgentPairs, progress: float) -> Any:
    """Pull the listener towards the nearest one-to-one map from symbols to actions."""
    settings = pairs.settings
    weight = get_auxiliary_weight(progress) * settings.distinct_words
    if not weight or settings.channel == "none":
        return 0
    input_count = len(pairs.env.views) * (settings.vocab + 1)
    inputs = torch.arange(input_count).expand(settings.seeds, -1)
    _, memory = start_episodes(pairs, input_count)
    q_values, _ = pairs.listener(pairs.listener.precompute_tables(), inputs, memory[2:])
    log_probs = (
        compute_log_probs(q_values).unflatten(1, (-1, settings.vocab + 1)).mean(1)
    )  # (P, V + 1, actions)
    actions = [2, 3, 0, 1, 4][: settings.vocab]  # right and left get a symbol first
    assignments = [*permutations(actions)]
    return -weight * log_probs[:, range(len(actions)), assignments].mean(-1).amax(-1)


# The aids of --one-ask. They teach the protocol; it does not emerge from the reward alone.
def get_teacher_action(env: MazeEnv, env_state: EnvState) -> Tensor:
    """Ask at an episode's first step, and then follow a shortest path."""
    distance = F.pad(env.distance_to_goal, (0, 1))  # 0 for TERMINAL_STATE
    move = distance[env.transition_table].argmin(1)[env_state.state]
    return move.where(env_state.episode_length > 0, STAY_ACTION)


def compute_imitation_loss(env: MazeEnv, rollout: Rollout) -> Tensor:
    """Pull the listener towards the teacher's action, so that its LSTM retains the symbol."""
    target = get_teacher_action(env, rollout.env_state)[..., None]
    return -compute_log_probs(rollout.listener_q).gather(-1, target).mean((0, 2, 3))


def compute_distinct_goals_loss(env: MazeEnv, rollout: Rollout) -> Any:
    """Pull the speaker towards one symbol for each goal: the most probable that is still unused."""
    log_probs = compute_log_probs(rollout.speaker_q)
    penalty = torch.zeros_like(log_probs[0, :, 0])  # (P, V): -inf for a used symbol
    loss: Any = 0
    for goal in env.goals:
        has_goal = torch.tensor([[s.goal == goal] for s in env.states])[rollout.env_state.state]
        best = ((log_probs * has_goal).mean((0, 2)) + penalty).max(-1)
        penalty.scatter_(1, best.indices[:, None], -inf)
        loss -= best.values
    return loss


# -------------------------------------------------------------------------------------- Maze files
MAX_SIDE = 21
MAX_GOALS = 10
MAX_STATES = 200_000  # summed over pairs


class InputError(Exception):
    """A user's mistake, reported in one line with exit status 2."""


def check_input(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def read_maze(name: Any) -> list:
    """Return the rows of a built-in maze, or of a file whose cells may have separators."""
    if name in MAZES:
        return MAZES[name]
    text = Path(name).read_text("utf-8-sig", "replace").upper().replace('"', "")
    if re.search(r"\S\t\S", text):  # otherwise a tab is trailing whitespace
        text = text.replace("\t", ",")
    rows: list = []
    for number, line in enumerate(dedent(text).rstrip(",;\n ").split("\n"), 1):
        row = line.rstrip()
        if re.fullmatch(r"([^ ,;]( *[,;] *| |$))+[,;]*|\S(  \S)+", row):  # separated cells
            row = re.sub("[ ,;]", "", row)
        location = f"{name}: line {number} has "
        for mark in re.findall("[^#.SG]", row):
            cause = "an empty cell or uneven indentation" if mark in " ,;\t" else ascii(mark)
            raise InputError(location + cause + ". A maze is UTF-8 text of # . S G, with no title")
        if row:
            rows.append(row)
            check_input(len(row) == len(rows[0]), location + f"{len(row)} cells, unlike the first")
    starts = find_cells(rows, "S")
    goals = find_cells(rows, "G")
    check_input(
        len(starts) == 1 <= len(goals) <= MAX_GOALS,
        f"{name}: has {len(starts)} S and {len(goals)} G, expected one S and 1 to {MAX_GOALS} G",
    )
    check_input(
        max(len(rows), len(rows[0])) <= MAX_SIDE, f"{name}: a side exceeds {MAX_SIDE} cells"
    )
    reachable = nx.single_source_shortest_path(build_maze_graph(rows), starts[0], MAX_EPISODE_STEPS)
    for row, column in goals:
        message = f"{name}: no path reaches row {row + 1}, column {column + 1} before the time-out"
        check_input((row, column) in reachable, message)
    return rows


# -------------------------------------------------------------------------------------- Evaluation
METRIC_NAMES = ("return", "reward", "reward_with_asks", "asks")


def sum_episode_metrics(env: MazeEnv, rollout: Rollout) -> Tensor:
    """Return (5, P): each of METRIC_NAMES summed over finished episodes, and then their count."""
    initial_state, _, length, request_count, _, terminated, done = rollout.outcome
    shortest = terminated * env.distance_to_goal[initial_state]
    move_count = (length - request_count).clamp_min(1)  # as in the paper, an ask is not a move
    metrics = terminated, shortest / move_count, shortest / length, request_count, 1
    return torch.stack([(each * done).sum((0, 2), dtype=torch.double) for each in metrics])


def average_episode_metrics(totals: Tensor) -> dict:
    means = totals / totals[..., -1:, :].clamp_min(1)
    return dict(zip(METRIC_NAMES, means.movedim(-2, 0).tolist()))


@torch.no_grad()
def evaluate(pairs: AgentPairs, epsilon: float = 0, repeats: int = 1) -> Rollout:
    """Play `repeats` episodes from S to every goal. `done` marks only the first end of each."""
    episodes = start_episodes(pairs, repeats * len(pairs.env.goals))
    rollout, _ = collect_rollout(pairs, episodes, MAX_EPISODE_STEPS, epsilon)
    done = rollout.outcome.done
    done &= done.cumsum(0) == 1
    return rollout


def transcribe(pairs: AgentPairs) -> Iterator:
    """Yield a greedy episode for every pair and goal, as in episodes.json."""
    rollout = evaluate(pairs)
    for pair, goal, last in rollout.outcome.done.permute(1, 2, 0).nonzero().tolist():
        index = slice(last + 1), pair, goal
        received = rollout.received[index].tolist()
        yield {
            "seed": pair,
            "goal": list(pairs.env.goals[goal]),
            "actions": [ACTIONS[action] for action in rollout.action[index]],
            "messages": [None if symbol == pairs.settings.vocab else symbol for symbol in received],
        }


def summarise_run(pairs: AgentPairs, history: list) -> dict:
    """Return the scores and the curves, each with a value for every pair."""
    columns = default_collate(history)
    steps = columns["steps"].tolist()
    greedy = average_episode_metrics(columns["greedy"])
    final = average_episode_metrics(columns["greedy"][-1])
    is_optimal = np.array(greedy["reward"]) == 1
    steps_to_optimal = [steps[each.argmax()] if each.any() else None for each in is_optimal.T]
    epsilon_greedy = sum_episode_metrics(pairs.env, evaluate(pairs, Settings.epsilon, repeats=50))
    ranking = zip(np.negative(final["reward"]), final["asks"], is_optimal.argmax(0), count())
    return {
        "scores": {
            "optimal": is_optimal[-1].tolist(),
            "steps_to_optimal": steps_to_optimal,
            "greedy": final,
            "epsilon_greedy": average_episode_metrics(epsilon_greedy),
        },
        "best_seed": min(ranking)[-1],
        "curves": {
            "steps": steps,
            "training": average_episode_metrics(columns["training"]),
            "greedy": greedy,
            "running_return": average_episode_metrics(columns["training"].cumsum(0))["return"],
        },
        "seconds": columns["seconds"].sum().item(),
    }


# --------------------------------------------------------------------------------- Run directories
VERSION = "0.7.0"
FORMAT = 3
EVALUATION_COUNT = 50


def hash_value(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:10]


SOURCE_FILE = hash_value.__code__.co_filename  # in a notebook, the cell's name
linecache.checkcache()  # a reload must not get the lines from before an edit
SOURCE = linecache.getlines(SOURCE_FILE) or [str(perf_counter())]  # exec() leaves no source
CODE_HASH = hash_value(
    [
        token.string
        for token in tokenize.generate_tokens(iter(SOURCE).__next__)
        if token.type not in (tokenize.COMMENT, tokenize.NL)
    ]
)


def lock_directory(directory: Path) -> Any:
    """Return a context manager that holds the lock. A killed process releases it."""
    try:
        return filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{directory} is locked by another process")
    except OSError:  # ENOLCK, on NFS without lockd. filelock itself falls back only on ENOSYS
        return filelock.SoftFileLock(directory / ".lock-pid").acquire(blocking=False)


def save_atomically(path: Path, content: Any) -> None:
    """Write a checkpoint or text. A kill or a full disk leaves the old file whole."""
    partial_path = path.with_suffix(".partial")
    try:
        with partial_path.open("wb") as file:
            if path.suffix == ".pt":
                torch.save(content, file)
            else:
                file.write(content.encode())
            file.flush()
            os.fsync(file)
    except (OSError, RuntimeError) as error:  # torch hides the OSError
        raise InputError(f"{path}: cannot be written; is the disk full? ({error})")
    partial_path.replace(path)


def load(path: Any) -> Any:
    """Return a run's JSON file or checkpoint. `source_format` is its format on disk."""
    path = Path(path)
    check_input(path.exists(), f"{path}: missing. The run's own `train` command writes it")
    try:
        if path.suffix == ".json":  # noqa: SIM108
            saved = json.loads(path.read_bytes())
        else:
            saved = torch.load(path, weights_only=True)
        if path.stem == "episodes" and saved[0]["actions"]:
            return saved
        source_format = saved["source_format"] = saved["gridworld_format"]
        if source_format < FORMAT:
            from emnav_suite.runs.gridworld_migrations import migrate_run

            return migrate_run(saved)
        if source_format == FORMAT and saved["settings"]:
            return saved
    except ImportError:
        raise InputError(f"{path}: its format needs emnav_suite; `pip install .` in the repository")
    except Exception:  # torch raises many kinds, some of them a page long
        pass
    raise InputError(
        f"{path}: damaged, or of a later release; move it away, and `train` repairs it"
    )


def open_run(folder: Any) -> AgentPairs:
    checkpoint = load(Path(folder, "checkpoint.pt"))
    pairs = AgentPairs(Settings(**checkpoint["settings"]), checkpoint["maze"])
    pairs.load_state_dict(checkpoint["weights"])
    return pairs


def run_folder(parent: Any, settings: Settings) -> Path:
    """Return an unfinished run with this code, settings and maze, or else a new directory."""
    digest = hash_value([CODE_HASH, settings, read_maze(settings.maze)])
    for number in count(1):
        directory = Path(parent, f"{Path(settings.maze).stem}-{digest}-{number}")
        if not (directory / "metrics.json").exists():
            break
    return directory


def train_with_checkpoints(pairs: AgentPairs, path: Path, header: dict) -> list:
    """Make the updates that the checkpoint at `path` lacks. Returns the evaluation history."""
    settings = pairs.settings
    trainer = Trainer(pairs)
    saved: dict = header | {"history": [], "log": ""}
    if path.exists():
        saved = load(path)
        pairs.load_state_dict(saved["weights"])
        trainer.optimizer.load_state_dict(saved["optimizer"])
        trainer.episodes = saved["episodes"]
    history = saved["history"]
    log = saved["log"]
    print("Resuming" if history else "Training", path.parent, "on the cpu", file=sys.stderr)
    save_log = partial(save_atomically, path.with_name("log.csv"))
    save_log(log)

    updates = range(settings.update_count)
    interval = ceil(len(updates) / EVALUATION_COUNT)
    for first in tqdm(updates[::interval][len(history) :], leave=False, disable=None):
        start_time = perf_counter()
        training: Any = 0
        for update in updates[first : first + interval]:
            rollout, columns = trainer.train_step(update)
            totals = sum_episode_metrics(pairs.env, rollout)
            training += totals
            steps = (update + 1) * settings.envs * settings.rollout
            columns |= average_episode_metrics(totals)
            means = [f"{torch.as_tensor(x).float().mean():g}" for x in columns.values()]
            log = log or f"stage,update,steps,{','.join(columns)}\n"
            log += f"training,{update + 1},{steps},{','.join(means)}\n"
        greedy = sum_episode_metrics(pairs.env, evaluate(pairs))
        seconds = perf_counter() - start_time
        history.append({"steps": steps, "seconds": seconds, "training": training, "greedy": greedy})
        saved.update(
            weights=pairs.state_dict(),
            optimizer=trainer.optimizer.state_dict(),
            episodes=trainer.episodes,
            log=log,
        )
        save_atomically(path, saved)
        save_log(log)
    return history


def train(settings: Settings, folder: Any) -> dict:
    """Train into `folder`, or resume it, or find it finished. Returns its metrics."""
    rows = read_maze(settings.maze)
    pairs = AgentPairs(settings, rows)
    limit = MAX_STATES // len(pairs.env.states)
    check_input(settings.seeds <= limit, f"--seeds is at most {limit} in this maze")
    identity = {"maze": rows, "code": CODE_HASH}
    header = identity | {
        "gridworld_format": FORMAT,
        "release": VERSION,
        "settings": asdict(settings),
        "chosen": vars(settings)["overrides"],
        "device": "cpu",
        "versions": {module.__name__: str(module.__version__) for module in (torch, np)},
    }
    folder = Path(folder)
    paths = [
        folder / name for name in ("metrics.json", "checkpoint.pt", "episodes.json", "log.csv")
    ]
    metrics_path, checkpoint_path, episodes_path, _ = paths
    with lock_directory(folder):
        for saved in map(load, filter(Path.exists, paths[:2])):
            actual = saved["settings"] | saved
            differences = "".join(
                f"{name} {actual.get(name)}, not {expected}; "
                for name, expected in (asdict(settings) | identity).items()
                if actual.get(name) != expected
            )
            check_input(
                not differences, f"{folder}: holds a run with {differences}choose another --out"
            )
        is_stored = all(map(Path.exists, paths))
        if not is_stored:
            metrics = summarise_run(pairs, train_with_checkpoints(pairs, checkpoint_path, header))
            save_atomically(episodes_path, json.dumps([*transcribe(pairs)]))
            save_atomically(metrics_path, json.dumps(header | metrics))  # marks the run as finished
    return load(metrics_path) | {"stored": is_stored}


# ------------------------------------------------------------------------------------ Command line
def format_flag(name: str) -> str:
    return "--" + name.strip("_").replace("_", "-")


def format_image(image: Tensor) -> list:
    return ["".join(row) for row in np.select([*image.bool().numpy()], [*"#^G"], ".")]


def show(
    folder: Any, pair: Any = None, goal: int = -1, as_json: bool = False, strips: int = 100
) -> None:
    """Figure 4: print one episode on the speaker's map, in at most `strips` rows of frames."""
    metrics = load(Path(folder, "metrics.json"))
    path = Path(folder, "episodes.json")
    pair = metrics["best_seed"] if pair is None else pair
    episodes = load(path) if path.exists() else transcribe(open_run(folder))
    episodes = [episode for episode in episodes if episode["seed"] == pair]
    check_input(episodes and -1 <= goal < len(episodes), f"no pair {pair} with a goal {goal}")
    episode = episodes[goal]
    if as_json:
        return print(json.dumps({"episode": episode}))

    env = MazeEnv(metrics["maze"], "none")
    state = env.states[goal % len(episodes)]
    frames = []
    for symbol, action in zip(episode["messages"], episode["actions"]):
        caption = "hears -" if symbol is None else f"hears {symbol}"
        frames.append([*format_image(env.render_map(state)), caption, action])
        state = env.move(state, action)
    print(
        f"Pair {pair} takes {len(frames)} steps for goal {episode['goal']}. "
        "The listener ^ always faces up:"
    )
    width = max(9, env.size) + 2
    for strip in [*batched(frames, 80 // width)][:strips]:
        print()
        for line in zip(*strip):
            print("".join(text.ljust(width) for text in line))


def run_train_command(settings: Settings, directory: Path, as_json: bool) -> None:
    """Print the overrides with the scores, so that no variant passes for the paper's."""
    metrics = train(settings, directory)
    scores = metrics["scores"]
    if as_json:
        print(json.dumps(metrics | {"run": str(directory)}))
    else:
        print(
            f"Recipe {settings.recipe}, {settings.steps:,} steps, chosen",
            json.dumps(metrics["chosen"]),
        )
        print(sum(scores["optimal"]), "of", settings.seeds, "pairs are optimal.")
        print("Best pair / mean, greedy and epsilon-greedy:")
        best = metrics["best_seed"]
        for name in METRIC_NAMES[: 4 if settings.channel == "active" else 2]:
            columns = scores["greedy"][name], scores["epsilon_greedy"][name]
            print(f"  {name:16}", *(f"{each[best]:6.2f} / {np.mean(each):.2f}" for each in columns))
        show(directory, strips=1)
    # Only stderr escapes the characters that a console lacks, so paths go there.
    state = "Nothing was trained: this is stored in" if metrics["stored"] else "Saved in"
    print(state, directory, file=sys.stderr)
    if not all(scores["optimal"]) and settings.channel != "none":
        stream = sys.stderr if as_json else None
        print("Some pairs have NOT learned every shortest path; try more --steps.", file=stream)


def parse_args(argv: list) -> Any:
    """The result has an attribute for a setting only if that was given as a flag."""
    source = "".join(SOURCE).replace("%", "%%")
    help_texts = dict(re.findall(r"\n    (\w+): \w+ = (.*#.*)", source))  # default, and comment

    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command")
    add_argument = commands.add_parser(
        "train", help="train pairs (the default command)"
    ).add_argument
    add_argument("--out", help="the run directory (default: a new or unfinished one under runs/)")
    for name, kind in Settings.__annotations__.items():
        options: dict = {"action": BooleanOptionalAction} if kind is bool else {"type": kind}
        add_argument(
            format_flag(name), dest=name, default=SUPPRESS, help=help_texts.get(name), **options
        )
    add_argument = commands.add_parser("show", help="print one episode, step by step").add_argument
    add_argument("run", help="the run directory")
    add_argument("--pair", type=int, help="from 0 (default: the best)")
    add_argument(
        "--goal", type=int, default=-1, help="from 0, in reading order (default: the last)"
    )
    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print one JSON line")
        parser.error = command.error = partial(check_input, False)  # type: ignore
    if not argv or argv[0] not in ("train", "show", "-h", "--help"):
        argv = ["train", *argv]
    return parser.parse_args(argv)


def main(argv: Any = None) -> None:
    thread_count = torch.get_num_threads()
    was_flushing = sys.float_info.min / 2 == 0  # torch has no getter for this mode
    torch.set_num_threads(1)  # the tensors are too small for more; run several jobs instead
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow denormals
    try:
        args = parse_args([*map(str, sys.argv[1:] if argv is None else argv)])
        if args.command == "show":
            return show(args.run, args.pair, args.goal, args.json)
        settings = Settings(**{k: v for k, v in vars(args).items() if hasattr(Settings, k)})
        run_train_command(settings, args.out or run_folder("runs", settings), args.json)
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):  # torch's is one too
            raise
        hint = "out of memory; try fewer --seeds"
        print("error:", error if isinstance(error, InputError | OSError) else hint, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)
    finally:
        torch.set_num_threads(thread_count)
        torch.set_flush_denormal(was_flushing)


# A notebook cell is __main__ too, but argv[0] is then the kernel, and the cell only defines names.
if __name__ == "__main__" and Path(SOURCE_FILE).name in sys.argv[0]:
    main()
