"""Roll out a navigation run's agents in the val-unseen houses, and return the arrays of traces.npz."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import emnav
from emnav import GUIDE, TOURIST, Episode, Evaluator, GameConfig
from emnav_suite.analysis import get_script
from emnav_suite.analysis.language_metrics import compute_similarity_by_turn, sample_pairs
from emnav_suite.analysis.statistics import average_metrics
from emnav_suite.data.layout import get_split_path

Arrays = dict[str, np.ndarray]

SPLIT = "val_unseen"
HOPS = range(1, 11)
HOP_RANGES = (1, 3), (5, 7), (8, 10)
TASKS = {"movement": "tracked", "navigation": "known"}  # the paper's name -> GameConfig.start
SCORES = ("SR", "SPL")
PAIRS_PER_HOUSE = 10  # at each hop count
HEADINGS = range(0, 360, 30)
NOISE_PROBABILITIES = (0, 0.1, 0.25, 0.5, 0.75, 1)
EXAMPLE_HOPS = 5
FLOOR_TOLERANCE_METRES = 1.0
PAPER_GAME = ("Z6MFQCViBuw", 263)  # the scan and game of the paper's Table 5


def get_split(evaluator: Evaluator) -> str:
    """A user's own data may have no val-unseen houses."""
    return SPLIT if SPLIT in evaluator.data.episodes else "val_seen"


def sample_up_to(count: int, population: Sequence) -> list:
    return Random(0).sample(population, min(count, len(population)))


@torch.no_grad()
def collect_rollouts(
    evaluator: Evaluator, episodes: Sequence, config: GameConfig, extract: Callable, **options: Any
) -> Arrays:
    """Concatenate each batch's `extract(house, rollout)`, with rows in the order of `episodes`."""
    batch_order = []
    batches = []
    for group, _, rollout in evaluator.rollout_episodes(episodes, config, **options):
        batch_order += group
        batches.append(extract(evaluator.houses[group[0].scan], rollout))
    episode_to_row = {episode: row for row, episode in enumerate(batch_order)}
    rows = [episode_to_row[episode] for episode in episodes]
    return {name: torch.cat([batch[name] for batch in batches])[rows].numpy() for name in batches[0]}


def rollout_first_turn(evaluator: Evaluator, speaker: int, episodes: Sequence, **options: Any) -> Arrays:
    """Return what `speaker` describes, its first message and the listener's response. `options` may name a channel.

    The Tourist describes its panorama. The Guide, who is told the node, describes the optimal action.
    """

    def extract(house: emnav.House, rollout: Any) -> dict:
        [step] = rollout.steps
        if speaker == TOURIST:
            message, response, target = step.tourist_message, step.location, step.node
            features = house.views[TOURIST, target].mean(1)
            encodings = evaluator.agents.encode_panoramas(house)[target]
        else:
            message, response, target = step.guide_message, step.action, step.optimal_action
            features = house.action_features[GUIDE, step.node, target]
            encodings = evaluator.agents.encode_actions(house)[step.node, target]
        return {
            "features": features,
            "encodings": encodings,
            "symbols": message.symbols.short(),
            "history_embeddings": response.history_embedding,
            "choices": response.index,
            "is_correct": response.index == target,
        }

    config = evaluator.make_game_config("tracked")._replace(turn_count=1, dialog="always")
    if speaker == TOURIST:
        config = config._replace(start="unknown", moving=False, speakers=(TOURIST,))
    return collect_rollouts(evaluator, episodes, config, extract, **options)


def format_messages(evaluator: Evaluator, symbols: np.ndarray) -> np.ndarray:
    """(..., length) symbols -> (...) strings."""
    strings = [*map(evaluator.format_message, torch.tensor(symbols).flatten(0, -2))]
    return np.reshape(strings, symbols.shape[:-1])


def sample_episodes_by_hops(evaluator: Evaluator, hops: int) -> list:
    """Return the same episodes for every run. Their id is `hops`."""
    rng = Random(hops)
    episodes = []
    for scan in dict.fromkeys(episode.scan for episode in evaluator.data.episodes[SPLIT]):
        ids = evaluator.data.nav_graphs[scan].viewpoint_ids
        pairs = (evaluator.houses[scan].hop_count == hops).nonzero().tolist()
        for goal, start in rng.sample(pairs, min(PAIRS_PER_HOUSE, len(pairs))):
            heading = rng.uniform(0, math.tau)
            episodes.append(get_script(evaluator).make_episode(hops, scan, ids[start], heading, ids[goal]))
    return episodes


def evaluate_by_hops(evaluator: Evaluator) -> np.ndarray:
    """Figure 3a: (tasks, scores, hops), NaN where no two viewpoints are that far apart."""
    episodes = [episode for hops in HOPS for episode in sample_episodes_by_hops(evaluator, hops)]
    compute_metrics = get_script(evaluator).compute_trajectory_metrics
    scores = np.full((len(TASKS), len(SCORES), len(HOPS)), math.nan)
    for task, start in enumerate(TASKS.values()):
        _, trajectories = evaluator.evaluate_navigation(episodes, start)
        metrics_by_hops: dict = {}
        for episode, (path, _) in trajectories.items():
            metrics = compute_metrics(episode, evaluator.data.nav_graphs[episode.scan], path)
            metrics_by_hops.setdefault(episode.id, []).append(metrics)
        for hops, rows in metrics_by_hops.items():
            scores[task, :, hops - 1] = [average_metrics(rows)[name] for name in SCORES]
    return scores


def compute_observation_distances(data: emnav.Data, episodes: Sequence, encodings: np.ndarray) -> np.ndarray:
    """Appendix A's three distances, with features instead of pixels: (3, episodes, episodes)."""
    starts = {(episode.scan, episode.start) for episode in episodes}
    views = {(scan, id): array for scan, id, array in data.features[TOURIST].read_panoramas() if (scan, id) in starts}
    rotated = [
        np.roll(views[episode.scan, episode.start].reshape(3, 12, -1), -round(episode.heading / emnav.VIEW_ANGLE), 1)
        for episode in episodes
    ]
    panoramas = torch.tensor(np.stack(rotated)).flatten(1, 2)  # (episodes, 36, width)
    euclidean = torch.cdist(panoramas.flatten(1), panoramas.flatten(1))
    unit_vectors = map(F.normalize, (panoramas.mean(1), torch.tensor(encodings)))
    return np.stack([euclidean, *(1 - vectors @ vectors.T for vectors in unit_vectors)])


def rollout_headings(evaluator: Evaluator, episodes: Sequence) -> Arrays:
    """Return the Tourist's first turn from each of HEADINGS, as arrays of (episodes, headings, ...)."""
    rotated = [replace(episode, heading=math.radians(angle)) for episode in episodes for angle in HEADINGS]
    turn = rollout_first_turn(evaluator, TOURIST, rotated)
    return {name: array.reshape(len(episodes), len(HEADINGS), -1) for name, array in turn.items()}


def trace_localisation(evaluator: Evaluator) -> Arrays:
    """The Tourist stands still, for Figures 4a, 5, 6 and 7."""

    def extract(_: emnav.House, rollout: Any) -> dict:
        turns = [torch.stack([step.tourist_message.symbols, step.guide_message.symbols], 1) for step in rollout.steps]
        return {"dialogs": torch.stack(turns, 1).short()}  # (episodes, turns, 2 speakers, length)

    episodes = sample_up_to(1000, evaluator.make_localisation_episodes(SPLIT))
    turn = rollout_first_turn(evaluator, TOURIST, episodes)
    pairs = sample_pairs(len(episodes))
    by_heading = rollout_headings(evaluator, episodes[:50])["symbols"]
    config = evaluator.make_game_config("unknown")._replace(moving=False, dialog="always")
    return collect_rollouts(evaluator, episodes, config, extract) | {
        "observations": turn["encodings"],
        "guide_readings": turn["history_embeddings"],
        "first_words": format_messages(evaluator, turn["symbols"]),
        "pairs": pairs,
        "observation_distances": compute_observation_distances(evaluator.data, episodes, turn["encodings"])[
            :, *pairs.T
        ],
        "by_heading": by_heading,
        "words_by_heading": format_messages(evaluator, by_heading),
    }


def compute_similarity(arrays: Arrays) -> np.ndarray:
    """Figure 5: (observation distances, message or history, turns)."""
    return compute_similarity_by_turn(arrays["pairs"], arrays["observation_distances"], arrays["dialogs"])


def summarise_traces(by_hops: np.ndarray, similarity: np.ndarray) -> dict[str, float]:
    """Figures 3a and 5 in numbers."""
    success = by_hops[:, SCORES.index("SR")]
    _, raw, learned = similarity
    return {f"SR, {low} to {high} hops": success[:, low - 1 : high].mean() for low, high in HOP_RANGES} | {
        "raw rho, first message": raw[0, 0],
        "learned rho, first message": learned[0, 0],
        "learned rho, last message": learned[0, -1],
        "learned rho, last history": learned[1, -1],
        "learned minus raw rho": learned[0, 0] - raw[0, 0],
    }


def make_noisy_channel(probability: float) -> Callable:
    """Replace each symbol, with `probability`, by a uniform sample from the vocabulary."""
    return lambda _, symbols, pad_id: torch.randint_like(symbols, pad_id).where(
        torch.rand(symbols.shape) < probability, symbols
    )


def make_truncating_channel(length: int) -> Callable:
    return lambda _, symbols, pad_id: symbols.where(torch.arange(symbols.shape[1]) < length, pad_id)


def evaluate_channel_noise(evaluator: Evaluator) -> Arrays:
    """Return localisation and first-move accuracy with both agents' messages corrupted: (2, noise levels)."""
    episodes = sample_up_to(250, evaluator.data.episodes[SPLIT])

    def compute_accuracies(channel: Callable) -> list:
        is_correct = rollout_first_turn(evaluator, GUIDE, episodes, channel=channel)["is_correct"]
        return [evaluator.evaluate_localisation(SPLIT, 1, channel), 100 * is_correct.mean()]

    lengths = np.unique(np.linspace(0, evaluator.settings.length, 5).round().astype(int))
    return {
        "corrupted": np.transpose([compute_accuracies(make_noisy_channel(p)) for p in NOISE_PROBABILITIES]),
        "symbols_kept": lengths,
        "cut_off": np.transpose([compute_accuracies(make_truncating_channel(length)) for length in lengths]),
    }


def trace_episode(evaluator: Evaluator, episode: Episode) -> dict:
    """Roll out one episode with the start unknown, and include its house's graph."""
    [(*_, rollout)] = evaluator.rollout_episodes([episode], evaluator.make_game_config("unknown"))
    nav_graph = evaluator.data.nav_graphs[episode.scan]
    index = nav_graph.viewpoint_to_index
    nodes = rollout.nodes[0].numpy()
    messages = [(step.tourist_message, step.guide_message) for step in rollout.steps]
    return {
        "episode": episode.id,
        "xyz": nav_graph.xyz,
        "edges": np.array([(index[a], index[b]) for a, b in nav_graph.graph.edges]),
        "goal": index[episode.goal],
        "walk": nodes,
        "metres_left": [nav_graph.get_distance(nav_graph.viewpoint_ids[node], *episode.region) for node in nodes],
        "beliefs": rollout.beliefs[0].numpy(),
        "words": [[evaluator.format_message(each.symbols) if each else "" for each in turn] for turn in messages],
    }


def trace_example_episode(evaluator: Evaluator) -> dict:
    """Select by shape, not by outcome: on one floor, EXAMPLE_HOPS long, and with its ends farthest apart."""

    def selection_key(episode: Episode) -> tuple:
        nav_graph = evaluator.data.nav_graphs[episode.scan]
        start = nav_graph.viewpoint_to_index[episode.start]
        goal = nav_graph.viewpoint_to_index[episode.goal]
        offset = nav_graph.xyz[goal] - nav_graph.xyz[start]
        hops = evaluator.houses[episode.scan].hop_count[goal, start]
        return abs(offset[2]) > FLOOR_TOLERANCE_METRES, abs(hops - EXAMPLE_HOPS), -math.hypot(*offset)

    return trace_episode(evaluator, min(evaluator.data.episodes[get_split(evaluator)], key=selection_key))


def load_human_dialog(data_directory: Path, game: Episode, nav_graph: emnav.NavGraph) -> list:
    """Return each message with the goal progress when it was sent, then the humans' final progress."""
    path = get_split_path(data_directory, "cvdn", SPLIT)
    with emnav.wrap_parse_errors(path, "not a list of CVDN episodes"):
        records = [record for record in json.loads(path.read_bytes()) if record["game_idx"] == game.game]
        last = max(records, key=lambda record: len(record.get("dialog_history", [])))  # it includes the others
        lines = [
            (f"{line['role']}: {line['message']}", last["nav_history"][line["nav_idx"]])
            for line in last.get("dialog_history", [])
        ]
        lines.append(("(the end of their walk)", last["player_path"][-1]))
        initial_distance = nav_graph.get_distance(game.start, *game.region)
        return [[text, f"{initial_distance - nav_graph.get_distance(node, *game.region):.2f}"] for text, node in lines]


def trace_game(evaluator: Evaluator) -> dict:
    """Table 5: the paper's game, or else the first, from its start to the goal region."""
    data = evaluator.data
    episode = min(data.episodes[SPLIT], key=lambda each: (each.scan, each.game) != PAPER_GAME)
    game = data.retarget_to_region(replace(episode, start=episode.game_start))
    humans = load_human_dialog(data.directory, game, data.nav_graphs[game.scan]) if data.directory else []
    return trace_episode(evaluator, game) | {"game": [game.scan, str(game.game)], "humans": humans}


def record_traces(evaluator: Evaluator) -> dict:
    """Return the contents of traces.npz, as values that `np.savez` converts to arrays."""
    if evaluator.settings.dataset == "cvdn":
        return trace_game(evaluator)
    turn = rollout_first_turn(evaluator, GUIDE, evaluator.data.episodes[SPLIT])
    return {
        "instructions": turn["symbols"],
        "actions": turn["encodings"],
        "tourist_readings": turn["history_embeddings"],
        "moved_right": turn["is_correct"],
        "by_hops": evaluate_by_hops(evaluator),
        **trace_localisation(evaluator),
        **evaluate_channel_noise(evaluator),
        **trace_example_episode(evaluator),
    }
