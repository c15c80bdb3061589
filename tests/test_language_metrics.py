"""The navigation figures' measures of language, against brute force and planted data."""

import functools
import itertools
import statistics

import numpy as np
import pytest

from emnav_suite.analysis import language_metrics as language


@functools.cache
def compute_edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(
        compute_edit_distance(a[1:], b) + 1,
        compute_edit_distance(a, b[1:]) + 1,
        compute_edit_distance(a[1:], b[1:]) + (a[0] != b[0]),
    )


def compute_rank_correlation(a, b):
    ranked = ([sum(y < x for y in values) + sum(y == x for y in values) / 2 for x in values] for values in (a, b))
    return statistics.correlation(*ranked)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_prefix_distances_match_recursive_levenshtein(length):
    a, b = np.random.default_rng(0).integers(3, size=(2, 60, length))
    expected = [
        [compute_edit_distance(tuple(x[:n]), tuple(y[:n])) for x, y in zip(a, b, strict=True)]
        for n in range(length + 1)
    ]
    pairs = np.arange(120).reshape(2, 60).T
    distances = [language.compute_edit_distances(np.vstack([a, b])[:, :n], pairs) for n in range(length + 1)]
    assert np.array_equal(distances, expected)


def test_similarity_by_turn_matches_brute_force_with_ties():
    rng, pairs = np.random.default_rng(0), list(itertools.combinations(range(9), 2))
    dialogs, distances = rng.integers(3, size=(9, 3, 2, 3)), rng.integers(5, size=(2, len(pairs)))
    actual = language.compute_similarity_by_turn(np.array(pairs), distances, dialogs)
    for kind, turn in itertools.product(range(2), range(3)):
        messages = [tuple(dialog[turn, 0]) for dialog in dialogs]
        histories = [(*dialog[:turn].flat, *dialog[turn, 0]) for dialog in dialogs]
        expected = [
            compute_rank_correlation(
                distances[kind].tolist(), [compute_edit_distance(symbols[a], symbols[b]) for a, b in pairs]
            )
            for symbols in (messages, histories)
        ]
        assert actual[kind, :, turn] == pytest.approx(expected)


def test_similarity_is_nan_for_a_constant_message():
    actual = language.compute_similarity_by_turn(np.array([[0, 1], [0, 2]]), np.array([[1, 2]]), np.zeros((3, 1, 2, 4)))
    assert np.isnan(actual).all()


def test_clusters_axes_and_entropy_recover_planted_data():
    planted = np.repeat([0, 1, 2], [30, 20, 10])
    points = np.array([[0, 0, 0], [60, 80, 0], [-60, -80, 9]])[planted] + np.random.default_rng(0).normal(size=(60, 3))
    assert language.fit_k_means(points, 3).tolist() == planted.tolist()
    assert language.fit_k_means(np.ones((5, 2)), 3).tolist() == [0] * 5
    assert abs(language.compute_principal_axes(points)[0][:, 0]) == pytest.approx([0.6, 0.8, 0], abs=0.05)
    assert language.compute_explained_variance(np.array([[0], [2], [4], [6]]), np.array([0, 0, 1, 1])) == 16 / 20
    assert [*map(language.compute_entropy, np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 2, 3]]).T)] == [0, 1.5, 2]


def test_grounding_separates_a_faithful_code_from_a_shuffled_one():
    rng = np.random.default_rng(0)
    meanings = np.repeat(rng.normal(0, 30, (8, 3)), 50, 0) + rng.normal(size=(400, 3))
    faithful, shuffled = (
        language.compute_grounding(meanings, symbols) for symbols in (-2 * meanings, rng.permutation(meanings))
    )
    assert faithful["explained"] > 90 and faithful["parallel"] == pytest.approx(1)
    assert shuffled["explained"] < 5 and shuffled["parallel"] < 0.6
