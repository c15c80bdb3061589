"""Metrics of an emergent language, on plain arrays."""

import math
import warnings
from collections import Counter

import numpy as np
import scipy
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cpdist

CLUSTER_COUNT = 8  # the paper shows three of its clusters, and does not give their count
MAX_PAIRS = 20_000


def sample_pairs(count: int) -> np.ndarray:
    """Return up to MAX_PAIRS distinct pairs of indices below `count`, (pairs, 2), from a fixed seed."""
    pairs = np.transpose(np.triu_indices(count, 1))
    return np.random.default_rng(0).permutation(pairs)[:MAX_PAIRS]


def compute_edit_distances(messages: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Levenshtein distances: (messages, length) and (pairs, 2) indices -> (pairs,)."""
    strings = np.array(["".join(map(chr, row)) for row in messages.astype(int).tolist()], object)
    return cpdist(*strings[pairs.T], scorer=Levenshtein.distance)


def compute_spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's rho, or NaN if either input is constant."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return float(scipy.stats.spearmanr(first, second).statistic)


def compute_similarity_by_turn(pairs: np.ndarray, observation_distances: np.ndarray, dialogs: np.ndarray) -> np.ndarray:
    """Appendix A's topographic similarity: (pairs, 2), (kinds, pairs), (nodes, turns, 2, length) -> (kinds, 2, turns).

    The middle axis is the Tourist's message alone, then the whole history that ends with it.
    """
    node_count, turn_count, _, length = dialogs.shape
    similarity = np.empty((len(observation_distances), 2, turn_count))
    for turn in range(turn_count):
        history = dialogs.reshape(node_count, -1)[:, : (2 * turn + 1) * length]
        for scope, symbols in enumerate((dialogs[:, turn, 0], history)):
            edit_distances = compute_edit_distances(symbols, pairs)
            similarity[:, scope, turn] = [compute_spearman(row, edit_distances) for row in observation_distances]
    return similarity


def compute_entropy(*columns: np.ndarray) -> float:
    """Return the joint entropy of the columns' empirical distribution, in bits."""
    counts = Counter(map(tuple, np.column_stack(columns).tolist()))
    return float(scipy.stats.entropy([*counts.values()], base=2))


def compute_positional_disentanglement(attributes: np.ndarray, messages: np.ndarray) -> float:
    """Chaabouni et al. (2020), for (samples, attributes) and (samples, length). NaN if no position varies.

    The mean over non-constant positions s of (I(s; a1) - I(s; a2)) / H(s), where a1 and a2 are the two attributes
    with the highest mutual information.
    """
    attribute_entropies = np.apply_along_axis(compute_entropy, 0, attributes)
    gaps = []
    for symbols in messages.T:
        if entropy := compute_entropy(symbols):
            information = entropy + attribute_entropies - [compute_entropy(a, symbols) for a in attributes.T]
            *_, second, first = sorted(information)
            gaps.append((first - second) / entropy)
    return float(np.mean(gaps or math.nan))


def compute_bag_of_symbols_disentanglement(attributes: np.ndarray, messages: np.ndarray, vocab_size: int) -> float:
    """The same with each symbol's count in place of each position. Padding, `vocab_size`, is not a symbol."""
    symbol_counts = (messages[..., None] == np.arange(vocab_size)).sum(1)
    return compute_positional_disentanglement(attributes, symbol_counts)


def compute_principal_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two principal components, (width, 2), and their explained variance ratios."""
    _, singular_values, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)
    variances = singular_values**2
    return axes[:2].T, variances[:2] / (variances.sum() or 1)


def compute_centroids(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.array([points[labels == label].mean(0) for label in np.unique(labels)])


def compute_explained_variance(points: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of the points' variance that is between clusters."""
    centred = points - points.mean(0)
    _, sizes = np.unique(labels, return_counts=True)
    between = sizes @ np.square(compute_centroids(centred, labels)).sum(1)
    return float(between / (np.square(centred).sum() or 1))


def fit_k_means(points: np.ndarray, cluster_count: int = CLUSTER_COUNT) -> np.ndarray:
    """Return cluster labels, 0 for the largest cluster: the best of ten seeded runs of Lloyd's algorithm."""
    rng = np.random.default_rng(0)
    distinct_points = np.unique(points, axis=0)
    candidates = []
    for _ in range(10):
        centroids = rng.permutation(distinct_points)[:cluster_count]
        for _ in range(30):
            labels = (np.square(centroids).sum(1) - 2 * points @ centroids.T).argmin(1)
            centroids = compute_centroids(points, labels)
        candidates.append(labels)
    best = max(candidates, key=lambda labels: compute_explained_variance(points, labels))
    return np.argsort(np.argsort(-np.bincount(best), kind="stable"))[best]


def compute_grounding(meanings: np.ndarray, messages: np.ndarray) -> dict[str, float]:
    """Cluster the meanings. Return the percent of the messages' variance that this explains, and a layout score.

    Any three centroids form a triangle, so "parallel" is Spearman's rho over the distances between all of them.
    """
    labels = fit_k_means(meanings)
    distances = [scipy.spatial.distance.pdist(compute_centroids(points, labels)) for points in (meanings, messages)]
    return {"explained": 100 * compute_explained_variance(messages, labels), "parallel": compute_spearman(*distances)}
