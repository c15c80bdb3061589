"""The heatmaps and the look-ahead, on protocols written by hand."""

import pytest

import gridworld
from emnav_suite.analysis.protocol import analyze_protocol

ENV = gridworld.MazeEnv(gridworld.MAZES["tmaze"], "partial")
TURNS = {(0, 0): ("left", "right"), (0, 6): ("right", "left"), (6, 0): ("left", "left"), (6, 6): ("right", "right")}
FIGURE_4_ACTIONS = ["up", "up", "up", "stay", "right", "up", "up", "stay", "right", "up", "up"]


def make_episodes(select_actions_to_name):
    episodes = []
    for goal, (first, second) in TURNS.items():
        actions = ["up", "up", "up", first, "up", "up", second, "up", "up"]
        messages = [gridworld.ACTIONS.index(action) for action in select_actions_to_name(actions)]
        episodes.append({"goal": goal, "actions": actions, "messages": messages})
    return episodes


def test_analyze_protocol_has_no_look_ahead_if_messages_name_current_action():
    heatmaps, look_ahead = analyze_protocol(ENV, make_episodes(lambda actions: actions))
    assert look_ahead == 0
    assert heatmaps["p(action | message)"] == {"0": {"up": 1}, "2": {"right": 1}, "3": {"left": 1}}
    assert heatmaps["p(action | observation)"]["###"] == {"left": 0.5, "right": 0.5}
    assert heatmaps["p(message | next decision point)"]["left"] == pytest.approx({"0": 5 / 7, "3": 2 / 7})


def test_analyze_protocol_has_look_ahead_if_messages_name_next_turn():
    episodes = make_episodes(lambda actions: [actions[3]] * 4 + [actions[6]] * 3 + ["up"] * 2)
    heatmaps, look_ahead = analyze_protocol(ENV, episodes)
    assert look_ahead == (3 + 2) / 2
    assert heatmaps["p(message | next decision point)"] == {"left": {"3": 1}, "right": {"2": 1}}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [([None] * 4 + [1] + [None] * 3 + [1, None, None], {"ask": {"right": 1}}), ([1] * 11, {})],
    ids=["active", "passive"],
)
def test_analyze_protocol_counts_stay_as_request_only_for_active_listener(messages, expected):
    heatmaps, _ = analyze_protocol(ENV, [{"goal": (6, 6), "actions": FIGURE_4_ACTIONS, "messages": messages}])
    assert heatmaps["p(action | ask)"] == expected
