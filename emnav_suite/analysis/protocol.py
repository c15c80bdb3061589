"""What a gridworld pair's symbols mean: the paper's heatmaps and the look-ahead, from a run's episodes.json."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from emnav_suite.analysis import get_script
from gridworld import MazeEnv


class AnnotatedStep(NamedTuple):
    view: str  # its rows, farthest first, joined by /
    message: int | None
    action: str
    follows_request: bool
    next_turn: str | None  # the action that leaves the next junction
    junction_distance: int  # in moves
    optimal_action: int


def replay_episode(env: MazeEnv, episode: dict) -> list[int]:
    """Return the index of the state before each action."""
    states = [env.goals.index(tuple(episode["goal"]))]
    for action in episode["actions"][:-1]:
        states.append(int(env.transition_table[states[-1], get_script(env).ACTIONS.index(action)]))
    return states


def annotate_steps(env: MazeEnv, episodes: list[dict]) -> list[AnnotatedStep]:
    """Return each episode's steps in reverse order, since a step depends on the junction that follows it."""
    optimal_actions = np.append(env.distance_to_goal.numpy(), 0)[env.transition_table].argmin(1)  # 0: terminal
    steps = []
    for episode in episodes:
        next_turn = None
        distance = 0
        actions = episode["actions"]
        for t, index in reversed([*enumerate(replay_episode(env, episode))]):
            state = env.states[index]
            if env.move(state, actions[t]) != state:
                distance += 1
                if env.graph.degree[state.cell] > 2:
                    next_turn = actions[t]
                    distance = 0
            view = "nothing"
            if env.views.any():
                view = "/".join(get_script(env).format_image(env.views[env.view_index[index]]))
            # A passive listener receives a message from the first step on, so its `stay` is not a request.
            follows_request = episode["messages"][0] is None and actions[t - 1 : t] == ["stay"]
            context = follows_request, next_turn, distance, optimal_actions[index]
            steps.append(AnnotatedStep(view, episode["messages"][t], actions[t], *context))
    return steps


def estimate_conditional(events: Iterable[tuple]) -> dict:
    """Return p(outcome | given) from (given, outcome) events, omitting those with a None."""
    counts: dict[Any, Counter] = defaultdict(Counter)
    for given, outcome in events:
        if None not in (given, outcome):
            counts[given][str(outcome)] += 1
    return {str(given): {key: row[key] / row.total() for key in row} for given, row in sorted(counts.items())}


def analyze_protocol(env: MazeEnv, episodes: list[dict]) -> tuple[dict, float]:
    """Return one pair's heatmaps (Figures 2, 3, 5 and 6), and its look-ahead.

    A symbol predicts a turn if no other turn ever follows it. The look-ahead is the number of moves before a junction
    at which such a symbol is first received, averaged over the junctions passed: 0 is just in time.
    """
    steps = annotate_steps(env, episodes)
    heatmaps = {
        "p(action | message)": estimate_conditional((s.message, s.action) for s in steps),
        "p(action | observation)": estimate_conditional((s.view, s.action) for s in steps),
        "p(message | next decision point)": estimate_conditional((s.next_turn, s.message) for s in steps),
        "p(action | ask)": estimate_conditional(
            ("ask", s.action) for s in steps if s.follows_request and s.message is not None
        ),
    }
    turns_by_message = estimate_conditional((s.message, s.next_turn) for s in steps)
    turns_vary = len({s.next_turn for s in steps} - {None}) > 1
    look_aheads = []
    for step in steps:
        if step.next_turn == step.action and step.junction_distance == 0:
            look_aheads.append(0)
        elif step.next_turn and turns_vary and len(turns_by_message.get(str(step.message), ())) == 1:
            look_aheads[-1] = step.junction_distance
    return heatmaps, fmean(look_aheads or [0])


def describe_protocol(env: MazeEnv, episodes: list[dict]) -> dict[str, float]:
    """Return where one pair asks, and how surely a symbol and the view imply the next move of a shortest path."""
    steps = annotate_steps(env, episodes)
    at_junction = [bool(s.next_turn) and s.junction_distance == 0 for s in steps if s.action == "stay"]
    events = [((s.view, s.message), s.optimal_action) for s in steps]
    counts = Counter(events)
    given_counts = Counter(given for given, _ in events)
    return {
        "asks_at_junctions": fmean(at_junction or [0]),
        "optimal_action_probability": fmean(counts[given, action] / given_counts[given] for given, action in events),
    }


def compute_early_share(curve: list[list[float]]) -> list[float]:
    """Return each pair's first / (first + last), over the first and last fifths of (points, pairs). 0.5 is flat."""
    count = math.ceil(len(curve) / 5)
    first, last = (np.mean(part, 0) + 1e-9 for part in (curve[:count], curve[-count:]))
    return (first / (first + last)).tolist()


def describe_one_ask(env: MazeEnv, episodes: list[dict]) -> dict[str, int]:
    """Return whether a pair asks once and takes a shortest path to every goal, and each goal's first symbol, or -1."""
    result = {"optimal": 1}
    for goal, episode in enumerate(episodes):
        actions = episode["actions"]
        if actions.count("stay") != 1 or len(actions) != env.distance_to_goal[goal] + 1:
            result["optimal"] = 0
        result[f"goal {goal}"] = next((symbol for symbol in episode["messages"] if symbol is not None), -1)
    return result
