"""Score any agent's trajectories by the official rules of R2R or CVDN. Only the graphs and the episodes are read."""

import argparse
import json
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import emnav
from emnav import Episode, NavGraph, check_input, log_status, wrap_parse_errors
from emnav_suite.analysis.statistics import average_metrics
from emnav_suite.data.layout import get_graph_path, get_split_path, load_graph
from emnav_suite.io import read_json

R2R_INSTRUCTION_COUNT = 3
ENTRY_FORMAT = '{"instr_id" or "inst_idx": ..., "trajectory": [[viewpoint, heading, elevation], ...]}'
# An episode with one of these keys has R2R's other keys too, but another rule for success.
RELATED_TASKS = {"midstop": "R2R-Back", "objId": "REVERIE", "instruction_id": "RxR", "bboxes": "SOON"}


class Result(NamedTuple):
    scores: dict[str, float]
    scored_count: int
    episode_count: int


def load_records(path: Path, kind: str) -> list[dict]:
    """Read a JSON list of objects, an object on each line, or an object of objects."""
    records = read_json(path, lines=True)
    if isinstance(records, dict):
        is_keyed = all(isinstance(value, dict) for value in records.values())
        records = list(records.values()) if is_keyed else [records]
    check_input(records, "%s: no %s", path, kind)
    for number, record in enumerate(records, 1):
        check_input(isinstance(record, dict), "%s: not a list of %s: entry %d is %.40r", path, kind, number, record)
    return records


def normalize_id(value: object) -> str:
    """A data frame writes the id 7 as 7.0, and so its first instruction as "7.0_0"."""
    return re.sub(r"^(\d+)\.0(?=$|_\d+$)", r"\1", str(value))


def get_episode_ids(record: dict, dataset: str) -> list[str]:
    """An R2R record is a path with its instructions, or, in NavGPT's files, one instruction."""
    id_key = "inst_idx" if dataset == "cvdn" else "instr_id"
    if id_key in record:
        return [normalize_id(record[id_key])]
    instructions = record.get("instructions")
    count = len(instructions) if instructions and isinstance(instructions, list) else R2R_INSTRUCTION_COUNT
    return [normalize_id(f"{record['path_id']}_{index}") for index in range(count)]


def load_split(path: Path, dataset: str, path_type: str) -> dict[str, Episode]:
    """Return the episodes by their id in a submission."""
    kind = dataset.upper() + " episodes"
    episodes: dict = {}
    with wrap_parse_errors(path, "not a list of " + kind):
        for record in load_records(path, kind):
            for key, task in RELATED_TASKS.items():
                message = "%s: the key %r marks %s, which has other rules than R2R; use its own evaluator"
                check_input(record.get(key) is None, message, path, key, task)
            if dataset == "r2r":
                has_goal = len(record["path"]) > 1
            else:
                has_goal = bool(record["start_pano"] and record.get("planner_path"))
            check_input(has_goal, "%s: an episode has no goal, as in a test split, which only its server scores", path)
            episode = emnav.parse_episode(record, dataset)
            if path_type != "trusted":  # parse_episode's choice
                episode = replace(episode, scored_end=record[path_type + "_path"][-1])
            for episode_id in get_episode_ids(record, dataset):
                check_input(episode_id not in episodes, "%s: episode %s is listed twice", path, episode_id)
                episodes[episode_id] = episode
    return episodes


def load_submission(path: Path) -> tuple[dict, int]:
    """Return the first trajectory of each id, as the official evaluators do, and the number of repeats."""
    entries = load_records(path, "trajectories")
    trajectories: dict = {}
    for number, entry in enumerate(entries, 1):
        episode_id = entry.get("inst_idx", entry.get("instr_id"))  # HAMT uses instr_id on CVDN too
        message = "%s: not a submission: entry %d has the keys %.80s; expected %s"
        check_input(episode_id is not None and "trajectory" in entry, message, path, number, list(entry), ENTRY_FORMAT)
        trajectories.setdefault(normalize_id(episode_id), entry["trajectory"])
    return trajectories, len(entries) - len(trajectories)


def find_unscored_ids(episodes: dict[str, Episode], trajectories: dict) -> set[str]:
    """R2R's evaluator scores the first three instructions of a path, and R4R's scores all nine or more.

    R2R's rule holds for a path with four, and for a submission with no later instruction, such as emnav.py's.
    """
    counts = Counter(normalize_id(episode.id) for episode in episodes.values())
    later_ids = {f"{path_id}_{index}" for path_id in counts for index in range(R2R_INSTRUCTION_COUNT, counts[path_id])}
    fourth_ids = {f"{path_id}_3" for path_id in counts if counts[path_id] == 4}
    return fourth_ids if (later_ids - fourth_ids) & trajectories.keys() else later_ids


def is_angle(value: Any, nav_graph: NavGraph) -> bool:
    """NumPy turns a step's angles into text, since they share an array with its viewpoint id."""
    try:
        float(value or 0)
        return value not in nav_graph.viewpoint_to_index
    except (TypeError, ValueError):
        return False


def flatten_trajectory(steps: Any, nav_graph: NavGraph) -> list:
    """A step is a viewpoint, a viewpoint with its angles, or (DUET, NavGPT) a list of the viewpoints on the way."""
    if not isinstance(steps, list):
        return [steps]
    if steps and not isinstance(steps[0], list) and all(is_angle(value, nav_graph) for value in steps[1:]):
        return steps[:1]
    return [viewpoint for step in steps for viewpoint in flatten_trajectory(step, nav_graph)]


def check_trajectory(location: str, episode: Episode, nav_graph: NavGraph, viewpoints: list) -> None:
    for viewpoint in viewpoints:
        message = "%s has the step %.60r, which is no viewpoint of house %s"
        check_input(viewpoint in nav_graph.graph, message, location, viewpoint, episode.scan)
    check_input(viewpoints[:1] == [episode.start], "%s does not begin at its start, %s", location, episode.start)
    for source, target in pairwise(viewpoints):
        is_valid = source == target or nav_graph.graph.has_edge(source, target)
        check_input(is_valid, "%s jumps from %s to %s, which are not connected", location, source, target)


def score_submission(
    path: Path, directory: Path, dataset: str, split: str, partial: bool = False, path_type: str = "trusted"
) -> Result:
    split_path = get_split_path(directory, dataset, split)
    episodes = load_split(split_path, dataset, path_type)
    trajectories, repeat_count = load_submission(path)
    unscored_ids = find_unscored_ids(episodes, trajectories) & episodes.keys()
    expected_ids = [episode_id for episode_id in episodes if episode_id not in unscored_ids]
    missing_ids = [episode_id for episode_id in expected_ids if episode_id not in trajectories]
    message = "%s: its ids, such as %r, are not those of %s, such as %r; check --dataset and --split"
    check_input(missing_ids != expected_ids, message, path, min(trajectories), split_path, expected_ids[0])
    if missing_ids:
        message = "%s: no trajectory for episode %s; %d of the %d are missing, and --partial scores the rest"
        check_input(partial, message, path, missing_ids[0], len(missing_ids), len(expected_ids))

    nav_graphs: dict = {}
    metrics = []
    for episode_id in filter(trajectories.__contains__, expected_ids):
        episode = episodes[episode_id]
        if episode.scan not in nav_graphs:
            nav_graphs[episode.scan] = load_graph(get_graph_path(directory, episode.scan))
        nav_graph = nav_graphs[episode.scan]
        emnav.check_episode(episode, nav_graph, split_path)
        viewpoints = flatten_trajectory(trajectories[episode_id], nav_graph)
        check_trajectory(f"{path}: episode {episode_id}", episode, nav_graph, viewpoints)
        metrics.append(emnav.compute_trajectory_metrics(episode, nav_graph, viewpoints))

    skipped_counts = {
        "trajectories that repeat an earlier id": repeat_count,
        "trajectories for no episode of the split": len(trajectories.keys() - episodes.keys()),
        "instructions after a path's third, as in R2R's evaluator": len(unscored_ids),
    }
    for description, count in skipped_counts.items():
        if count:
            log_status(f"Not scored, {description}: {count}")
    return Result(average_metrics(metrics), len(metrics), len(expected_ids))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a JSON list of " + ENTRY_FORMAT)
    add("--data", type=Path, required=True, metavar="DIR", help="connectivity/, and r2r/ or cvdn/")
    add("--dataset", choices=("r2r", "cvdn"), default="r2r")
    add("--split", default="val_unseen", help="names r2r/R2R_SPLIT.json or cvdn/SPLIT.json")
    add(
        "--path-type",
        choices=("trusted", "planner", "player"),
        default="trusted",
        help="on CVDN, the path whose end is the goal for NE, SR, oracle SR and SPL (default: trusted)",
    )
    add("--partial", action="store_true", help="score only the episodes that FILE has")
    add("--json", action="store_true", help="print the scores as one JSON line")


def run(args: argparse.Namespace) -> None:
    check_input(args.dataset == "cvdn" or args.path_type == "trusted", "--path-type needs --dataset cvdn")
    scores, scored_count, episode_count = score_submission(
        args.file, args.data, args.dataset, args.split, args.partial, args.path_type
    )
    summary: dict = dict(scores)
    verb = "PARTIAL: scored" if scored_count < episode_count else "Scored"
    title = f"{verb} {scored_count} of {episode_count} episodes"
    if args.partial:
        summary.update(scored=scored_count, episodes=episode_count)
    if args.dataset == "cvdn":
        summary["path_type"] = args.path_type
        title += f" against the {args.path_type} path"
    print(json.dumps(summary) if args.json else title + "\n\n" + emnav.format_metrics({args.split: scores}))
