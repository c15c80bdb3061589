"""Write every message of a run's greedy episodes as CSV, with its episode, turn, speaker and place."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import emnav
from emnav_suite.analysis.protocol import replay_episode
from emnav_suite.io import log, write_csv
from emnav_suite.runs.loading import Run, read_run
from emnav_suite.runs.papers import HAND_CODED
from emnav_suite.runs.scripts import load_script_for_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run of either script")
    add("--out", type=Path, required=True, metavar="FILE.csv")
    add("--script", type=Path, metavar="FILE", help="the edited script that trained the run")
    add("--split", choices=emnav.VALIDATION, default="val_unseen", help="for navigation, as are the next two")
    add("--start", choices=("known", "unknown", "tracked"), default="", help="default: the run's")
    add("--data", type=Path, metavar="DIR", help="if the data has moved")
    add("--json", action="store_true", help="print the file's name and its number of messages as one JSON line")


def generate_navigation_rows(evaluator: emnav.Evaluator, split: str, start: str) -> Iterator[list]:
    data = evaluator.data
    emnav.check_input(split in data.episodes, f"{data.directory}: no {split} episodes; try the other --split")
    yield "episode turn speaker place message symbols house goal guess next".split()  # noqa: SIM905
    for group, _, rollout in evaluator.rollout_episodes(data.episodes[split], evaluator.make_game_config(start)):
        for row, episode in enumerate(group):
            viewpoints = data.nav_graphs[episode.scan].viewpoint_ids
            path = [viewpoints[node] for node in rollout.nodes[row]]
            for turn, step in enumerate(rollout.steps):
                guess = viewpoints[rollout.beliefs[row, turn].argmax()]
                for speaker, message in ("tourist", step.tourist_message), ("guide", step.guide_message):
                    if message and step.dialog_mask[row]:
                        symbols = message.symbols[row]
                        text = evaluator.format_message(symbols)
                        indices = " ".join(map(str, symbols[symbols < evaluator.settings.vocab].tolist()))
                        context = episode.scan, episode.goal, guess, path[turn + 1]
                        yield [episode.id, turn + 1, speaker, path[turn], text, indices, *context]


def generate_gridworld_rows(module: Any, run: Run) -> Iterator[list]:
    """The messages that the listener received. A cell is its row and column, from 0."""
    yield "episode turn speaker place message pair goal heading action".split()  # noqa: SIM905
    env = module.MazeEnv(run.metrics["maze"], run.settings["view"])
    for episode in module.load(run.directory / "episodes.json"):
        steps = zip(replay_episode(env, episode), episode["messages"], episode["actions"], strict=True)
        for turn, (state_index, message, action) in enumerate(steps, 1):
            if message is not None:
                state = env.states[state_index]
                cell, goal = (f"r{row}c{column}" for row, column in (state.cell, state.goal))
                context = episode["seed"], goal, "NESW"[state.heading], action
                yield [env.goals.index(state.goal), turn, "speaker", cell, message, *context]


def escape_formula(value: object) -> object:
    """A spreadsheet would take a user's name for a house or a viewpoint for a formula, if it began like one."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def run(args: argparse.Namespace) -> None:
    emnav.check_input(args.out.suffix.lower() == ".csv", f"--out {args.out}: name a .csv file")
    stored_run = read_run(args.run)
    emnav.check_input(stored_run.spec.paper is not HAND_CODED, f"{args.run}: a hand-coded channel stores no messages")
    module = load_script_for_run(stored_run, args.script)
    if stored_run.spec.paper.uses_houses:
        rows = list(generate_navigation_rows(module.open_run(args.run, args.data), args.split, args.start))
    else:
        rows = list(generate_gridworld_rows(module, stored_run))
    message_count = len(rows) - 1
    emnav.check_input(message_count, f"{args.run}: no message passes between its agents")
    write_csv(args.out, (map(escape_formula, row) for row in rows))
    if args.json:
        print(json.dumps({"messages": message_count, "out": str(args.out)}))
    log(f"{message_count:,} messages are in {args.out}")
