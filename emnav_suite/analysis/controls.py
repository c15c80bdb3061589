"""Evaluations of a navigation run that only some tables show, in the val-unseen houses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from emnav import CHANNELS, TOURIST, VALIDATION, Evaluator
from emnav_suite.analysis import get_script, language_metrics, traces
from emnav_suite.experiments.table import NULL_PREFIX

SPLIT = traces.SPLIT
EPISODE_STRIDE = 4


def evaluate_navigation(start: str, channel_name: str, evaluator: Evaluator) -> dict:
    channel = get_script(evaluator).CHANNELS[channel_name]
    return evaluator.evaluate_navigation(evaluator.data.episodes[SPLIT], start, channel)[0]


def evaluate_localisation(turn_count: int, evaluator: Evaluator) -> dict:
    return {"localisation": evaluator.evaluate_localisation(SPLIT, turn_count)}


def evaluate_grounding(evaluator: Evaluator) -> dict:
    """Figures 4a and 6 in numbers: the Tourist's observation at each node, against the Guide's reading of it."""
    episodes = evaluator.make_localisation_episodes(SPLIT)
    turn = traces.rollout_first_turn(evaluator, TOURIST, episodes)
    is_found = traces.rollout_headings(evaluator, episodes[::EPISODE_STRIDE])["is_correct"].all(1)
    scores = language_metrics.compute_grounding(turn["encodings"], turn["history_embeddings"])
    return scores | {"found": 100 * is_found.mean()}


def evaluate_subset(split: str, evaluator: Evaluator) -> dict:
    return evaluator.evaluate_navigation(evaluator.data.episodes[split][::EPISODE_STRIDE])[0]


def evaluate_traces(evaluator: Evaluator) -> dict:
    similarity = traces.compute_similarity(traces.trace_localisation(evaluator))
    return traces.summarise_traces(traces.evaluate_by_hops(evaluator), similarity)


def evaluate_untrained(evaluate: Callable, evaluator: Evaluator) -> dict:
    torch.manual_seed(evaluator.settings.seed)  # as in `train`, so these are the run's initial weights
    return evaluate(replace(evaluator, agents=type(evaluator.agents)(evaluator.settings)))


CONTROLS: dict[str, Callable] = {
    "movement": partial(evaluate_navigation, "tracked", "intact"),
    "one-turn": partial(evaluate_localisation, 1),
    "four-turns": partial(evaluate_localisation, 4),
    "grounding": evaluate_grounding,
}
CONTROLS |= {
    f"{start}-{name}": partial(evaluate_navigation, start, name) for start in ("known", "unknown") for name in CHANNELS
}
NULLS = CONTROLS | {split: partial(evaluate_subset, split) for split in VALIDATION} | {"traces": evaluate_traces}
CONTROLS |= {NULL_PREFIX + name: partial(evaluate_untrained, evaluate) for name, evaluate in NULLS.items()}
