"""The `language` command, and its metrics on small languages whose values are known."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_helpers import capture_cli_error
from navigation_helpers import build_houses, make_agents
from scipy.spatial.distance import pdist

import emnav
import gridworld
from emnav_suite.__main__ import main
from emnav_suite.analysis import speakers
from emnav_suite.runs.scripts import load_script

FIXTURES = Path(__file__).parent / "fixtures"
ATTRIBUTES = np.array([*itertools.product(range(4), repeat=2)])
FIRST, SECOND = ATTRIBUTES.T
TINY_NAVIGATION = ["--preset", "smoke", "--length", "3", "--width", "16", "--turns", "2"]


def measure_language(*positions):
    return speakers.compute_speaker_metrics(ATTRIBUTES, pdist(ATTRIBUTES, "hamming"), np.transpose(positions), 8)


def run_language(capsys, *argv):
    capsys.readouterr()
    assert main(["language", *argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)  # NaN is not JSON


def test_speaker_metrics_are_maximal_for_compositional_language():
    assert measure_language(FIRST, 4 + SECOND) == pytest.approx(
        {
            "topographic_similarity": 1,
            "positional_disentanglement": 1,
            # A symbol's count is independent of the other attribute, and determined by its own.
            "bag_of_symbols_disentanglement": 1,
            "message_entropy": 4,
        }
    )


def test_bag_of_symbols_disentanglement_is_zero_if_only_position_identifies_attribute():
    metrics = measure_language(FIRST, SECOND)
    assert metrics["positional_disentanglement"] == pytest.approx(1)
    assert metrics["bag_of_symbols_disentanglement"] == pytest.approx(0, abs=1e-9)


def test_positional_disentanglement_is_zero_if_symbol_order_is_free():
    is_swapped = (FIRST + SECOND) % 2 == 1
    metrics = measure_language(np.where(is_swapped, 4 + SECOND, FIRST), np.where(is_swapped, FIRST, 4 + SECOND))
    assert metrics["positional_disentanglement"] == pytest.approx(0, abs=1e-9)
    assert metrics["bag_of_symbols_disentanglement"] == pytest.approx(1)


def test_positional_disentanglement_averages_over_non_constant_positions():
    entangled = (FIRST + SECOND) % 4  # independent of each attribute alone
    assert measure_language(FIRST, entangled, 0 * FIRST)["positional_disentanglement"] == pytest.approx(0.5)


def test_positional_disentanglement_subtracts_second_attribute():
    symbols = 2 * FIRST + SECOND % 2  # 3 bits: 2 of the first attribute, 1 of the second
    assert measure_language(symbols)["positional_disentanglement"] == pytest.approx((2 - 1) / 3)


def test_bag_of_symbols_disentanglement_ignores_padding():
    padding = np.where((FIRST + SECOND) % 2, 8, 0)  # symbol 0 is entangled, and so is the padding, 8
    assert measure_language(1 + FIRST, padding)["bag_of_symbols_disentanglement"] == pytest.approx(4 / 5)


def test_topographic_similarity_matches_hand_computed_correlation():
    # Of 120 pairs, 24 differ in the first attribute alone, 24 in the second alone, and 72 in both. Both distances are
    # binary, so Spearman's rho is the phi coefficient of that table.
    expected = (72 * 24 - 24 * 0) / math.sqrt(72 * 48 * 96 * 24)
    assert measure_language(FIRST)["topographic_similarity"] == pytest.approx(expected)


def test_speaker_metrics_are_undefined_for_constant_language():
    metrics = measure_language(0 * FIRST, 0 * FIRST)
    assert metrics.pop("message_entropy") == 0
    assert np.isnan([*metrics.values()]).all()


class TableAgent(torch.nn.Module):
    """A gridworld agent whose choice for each input is given."""

    def __init__(self, choices):
        super().__init__()
        self.q_table = F.one_hot(choices, 5).float()

    def precompute_tables(self):
        return self.q_table

    def forward(self, q_table, inputs, memory):
        return q_table[inputs], []


def make_scripted_pairs(listens):
    """The speaker names the optimal action. The listener obeys, or else always goes up."""
    pairs = gridworld.AgentPairs(gridworld.Settings(seeds=2), gridworld.MAZES["tmaze"])
    env = pairs.env
    pairs.speaker = TableAgent(F.pad(env.distance_to_goal, (0, 1))[env.transition_table].argmin(1))
    actions = [0, 1, 2, 3, 4, 0] if listens else [0] * 6
    pairs.listener = TableAgent(torch.tensor(actions).repeat(len(env.views)))
    return pairs


def test_measure_gridworld_matches_hand_computed_tmaze_values():
    probs = np.array([7, 1, 1]) / 9  # up, right and left, on the four shortest paths
    obedient = make_scripted_pairs(listens=True)
    for metrics in speakers.measure_gridworld(obedient, obedient).values():
        assert metrics["message_entropy"] == pytest.approx(-probs @ np.log2(probs))
        assert metrics["listening"] == pytest.approx(1 - probs @ probs, abs=0.05)
        assert metrics["accuracy_drop"] == pytest.approx(metrics["listening"])
    ignoring = speakers.measure_gridworld(make_scripted_pairs(listens=False), obedient)["pair 1"]
    assert ignoring["listening"] == ignoring["accuracy_drop"] == 0
    assert ignoring["message_entropy"] == metrics["message_entropy"]


def test_measure_navigation_attributes_listening_to_each_listener():
    torch.manual_seed(0)
    agents = make_agents(recipe="paper", preset="smoke", length=3, width=16)
    data = emnav.load_data(None, agents.settings)
    evaluator = emnav.Evaluator(agents, data, build_houses(data), agents.settings)
    agents.guide.dial_enc.symbol_embedding.weight.data.zero_()  # the Guide cannot tell messages apart
    metrics = speakers.measure_navigation(evaluator)
    assert metrics["Tourist"]["listening"] == 0
    assert metrics["Guide"]["listening"] > 0.1


@pytest.mark.parametrize("recipe", ["paper", "improved"])
def test_language_baseline_is_initial_weights(tmp_path, capsys, recipe):
    rates = ["--pretraining-rate", "0", "--navigation-rate", "0"]
    emnav.main(["train", *TINY_NAVIGATION, *rates, "--recipe", recipe, "--seed", "3", "--out", str(tmp_path)])
    result = run_language(capsys, tmp_path)
    for name, values in result["speakers"]["Guide"].items():
        assert values["trained"] == values["untrained"]
        assert result[name]["trained"] == pytest.approx(
            (values["trained"] + result["speakers"]["Tourist"][name]["trained"]) / 2
        )


def test_language_runs_only_script_that_trained_run(tmp_path, capsys):
    source = Path(gridworld.__file__).read_text("utf-8")
    script_path = tmp_path / "one_symbol.py"
    script_path.write_text(source.replace("choose_message(speaker_q, t)", "choose_message(speaker_q, t) * 0"), "utf-8")
    script = load_script(script_path).module
    script.train(script.Settings(preset="smoke", seeds=1), tmp_path / "run")
    assert "--script" in capture_cli_error(capsys, main, "language", tmp_path / "run")
    assert "gridworld.py" in capture_cli_error(
        capsys, main, "language", tmp_path / "run", "--script", gridworld.__file__
    )
    result = run_language(capsys, tmp_path / "run", "--script", script_path)
    assert result["message_entropy"] == result["listening"] == {"trained": 0, "untrained": 0}
    assert result["topographic_similarity"] == {"trained": None, "untrained": None}


@pytest.mark.parametrize("name", ["emnav-format1", "gridworld-format1-lstm", "gridworld-format2-paper"])
def test_language_opens_earlier_formats(capsys, name):
    assert main(["language", FIXTURES / name]) == 0
    [mean_row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| mean")]
    trained, untrained = map(float, mean_row.split("|")[5].split("/"))
    assert trained >= 0 and untrained > 0  # entropy


def test_language_rejects_run_without_messages(tmp_path, capsys):
    gridworld.train(gridworld.Settings(preset="smoke", seeds=1, channel="none"), tmp_path)
    assert "no message passes" in capture_cli_error(capsys, main, "language", tmp_path)
