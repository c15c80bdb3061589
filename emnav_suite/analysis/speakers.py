"""Each speaker's language metrics, for a run of either paper. docs/language.md has the definitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F

from emnav import GUIDE, TOURIST, Evaluator
from emnav_suite.analysis import get_script, language_metrics, traces

ATTRIBUTE_COUNT = 8  # navigation: the leading principal components of the features, each binned into quartiles
MAX_EPISODES = 500  # navigation, for each speaker
GRIDWORLD_REPEATS = 20  # episodes per goal, each with its own substituted messages


def compute_speaker_metrics(
    attributes: np.ndarray, meaning_distances: np.ndarray, messages: np.ndarray, vocab_size: int
) -> dict:
    """`meaning_distances` has every pair of rows, in the order of scipy's `pdist`."""
    pairs = np.transpose(np.triu_indices(len(messages), 1))
    edit_distances = language_metrics.compute_edit_distances(messages, pairs)
    return {
        "topographic_similarity": language_metrics.compute_spearman(meaning_distances, edit_distances),
        "positional_disentanglement": language_metrics.compute_positional_disentanglement(attributes, messages),
        "bag_of_symbols_disentanglement": language_metrics.compute_bag_of_symbols_disentanglement(
            attributes, messages, vocab_size
        ),
        "message_entropy": language_metrics.compute_entropy(messages),
    }


def compute_listener_metrics(intact: dict, scrambled: dict, mask: Any = ...) -> dict:
    """Compare the listener's choices in the same states, given its own episode's message and another's."""
    return {
        "listening": np.mean((intact["choices"] != scrambled["choices"])[mask]),
        "accuracy_drop": intact["is_correct"][mask].mean() - scrambled["is_correct"][mask].mean(),
    }


def measure_navigation_speaker(evaluator: Evaluator, speaker: int, episodes: list) -> dict:
    channels = get_script(evaluator).CHANNELS

    def scramble_speaker(role: int, *args: Any) -> torch.Tensor:
        return channels["scrambled" if role == speaker else "intact"](role, *args)

    episodes = traces.sample_up_to(MAX_EPISODES, episodes)
    intact = traces.rollout_first_turn(evaluator, speaker, episodes)
    scrambled = traces.rollout_first_turn(evaluator, speaker, episodes, channel=scramble_speaker)
    components = intact["features"][:, :ATTRIBUTE_COUNT]
    attributes = (components > np.quantile(components, [0.25, 0.5, 0.75], axis=0)[:, None]).sum(0)
    distances = scipy.spatial.distance.pdist(intact["features"], "cosine")
    metrics = compute_speaker_metrics(attributes, distances, intact["symbols"], evaluator.settings.vocab)
    return metrics | compute_listener_metrics(intact, scrambled)


def measure_navigation(evaluator: Evaluator) -> dict:
    """Return the metrics by speaker, or none if the agents have no dialog."""
    if evaluator.settings.dialog == "never":
        return {}
    split = traces.get_split(evaluator)
    return {
        "Tourist": measure_navigation_speaker(evaluator, TOURIST, evaluator.make_localisation_episodes(split)),
        "Guide": measure_navigation_speaker(evaluator, GUIDE, evaluator.data.episodes[split]),
    }


@contextmanager
def force_choices(agent: torch.nn.Module, forced: torch.Tensor) -> Iterator[list]:
    """Make a gridworld agent choose `forced[t]` at step t. The yielded list receives its own greedy choices."""
    choices = []

    def replace_q_values(_: object, inputs: tuple, output: tuple) -> tuple:
        q_values, *memory = output
        choices.append(q_values.argmax(-1))
        return F.one_hot(forced[len(choices) - 1], q_values.shape[-1]).float(), *memory

    with agent.register_forward_hook(replace_q_values):
        yield choices


def measure_gridworld(pairs: Any, reference_pairs: Any) -> dict:
    """Return the metrics of each of `pairs` that receives a message on the greedy episodes of `reference_pairs`."""
    script = get_script(pairs)
    env = pairs.env
    vocab_size = pairs.settings.vocab
    reference = script.evaluate(reference_pairs, repeats=GRIDWORLD_REPEATS)
    outcome = reference.outcome  # each tensor is (steps, pairs, episodes)
    states = torch.cat([outcome.initial_state[:1], outcome.state[:-1]])
    in_episode = outcome.done.cumsum(0) == outcome.done
    is_received = reference.received < vocab_size
    has_message = is_received.cumsum(0) > 0 if pairs.settings.memory else is_received
    # The padding is the terminal state's distance, at index -1.
    next_distance = F.pad(env.distance_to_goal, (0, 1))[env.transition_table]
    attributes = np.c_[next_distance.argmin(1), [(env.goals.index(s.goal), *s.cell, s.heading) for s in env.states]]

    def replay_reference() -> dict:
        with force_choices(pairs.listener, reference.action) as steps:
            messages = script.evaluate(pairs, repeats=GRIDWORLD_REPEATS).message
        choices = torch.stack(steps)
        is_correct = next_distance[states, choices] < env.distance_to_goal[states]
        return {"messages": messages, "choices": choices.numpy(), "is_correct": is_correct.numpy()}

    intact = replay_reference()
    substitutes = intact["messages"].clone()
    rng = np.random.default_rng(0)
    sample_masks = {pair: mask for pair, mask in enumerate((in_episode & is_received).unbind(1)) if mask.any()}
    for pair, mask in sample_masks.items():
        substitutes[:, pair] = torch.tensor(rng.choice(intact["messages"][:, pair][mask], mask.shape))
    with force_choices(pairs.speaker, substitutes):
        scrambled = replay_reference()

    metrics = {}
    for pair, mask in sample_masks.items():
        distinct_states, rows = np.unique(states[:, pair][mask], return_index=True)
        messages = intact["messages"][:, pair][mask].numpy()[rows, None]
        distances = scipy.spatial.distance.pdist(attributes[distinct_states], "hamming")
        choice_mask = in_episode & has_message & (torch.arange(states.shape[1]) == pair)[:, None]
        metrics[f"pair {pair}"] = compute_speaker_metrics(attributes[distinct_states], distances, messages, vocab_size)
        metrics[f"pair {pair}"] |= compute_listener_metrics(intact, scrambled, choice_mask.numpy())
    return metrics
