"""The intervals, the rule, and each claim on invented scores."""

import itertools

import numpy as np
import pytest
from navigation_helpers import get_stages

import emnav
import gridworld
from emnav_suite.analysis import protocol
from emnav_suite.analysis.controls import CONTROLS
from emnav_suite.analysis.statistics import compute_confidence_interval
from emnav_suite.claims.papers import CELLS, CLAIMS, GRIDWORLD, NAVIGATION
from emnav_suite.claims.verdict import (
    NOT_REPRODUCED,
    NOT_RUN,
    REPRODUCED,
    UNDECIDED,
    UNTESTABLE,
    Cell,
    Claim,
    Criterion,
)
from emnav_suite.experiments import EXPERIMENTS, navigation
from emnav_suite.report.scores import Score, Scores
from emnav_suite.report.summary import format_verdicts
from emnav_suite.report.verdicts import build_claims_block, get_samples, judge_claim
from emnav_suite.runner.worker import evaluate_untrained_pairs
from emnav_suite.runs.spec import RunSpec, get_specs


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (120, 1.980)])
def test_students_t_is_the_printed_tables(freedom, t):
    values = [-1, 1] + [0] * (freedom - 1)
    assert compute_confidence_interval(values).high * (freedom * (freedom + 1) / 2) ** 0.5 == pytest.approx(t, abs=1e-3)


def test_welch_interval_matches_r_on_the_sleep_data():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    assert compute_confidence_interval(first, second) == pytest.approx(
        (-1.58, -3.36548, 0.20548), abs=1e-4
    )  # as R's t.test gives it
    assert compute_confidence_interval([2, 2, 2], [1, 1]) == (1, 1, 1)


def test_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    result = [compute_confidence_interval(list(rng.normal(3, 4, 5)), list(rng.normal(1, 1, 5))) for _ in range(1000)]
    assert np.mean([each.low < 2 < each.high for each in result]) == pytest.approx(0.95, abs=0.02)


TMAZE = gridworld.MazeEnv(gridworld.MAZES["tmaze"], "partial")
TABLE_3 = EXPERIMENTS["table3"]
ABOVE = [29, 30, 31]  # the interval is 30 ± 2.5
AROUND = [19, 21, 23]  # its mean passes a bound of 20, and its interval does not
BELOW = [9, 10, 11]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("trained", "untrained", "expected"),
    [
        ([ABOVE], [BELOW], REPRODUCED),
        ([ABOVE], [ABOVE], UNDECIDED),
        ([ABOVE], [AROUND], UNDECIDED),
        ([AROUND], [BELOW], UNDECIDED),
        ([BELOW], [ABOVE], NOT_REPRODUCED),
        ([ABOVE], [[]], NOT_RUN),
        ([ABOVE, ABOVE], [ABOVE, BELOW], REPRODUCED),
        ([ABOVE, AROUND], [BELOW, BELOW], UNDECIDED),
        ([AROUND, BELOW], [BELOW, BELOW], NOT_REPRODUCED),
        ([BELOW, []], [BELOW, BELOW], NOT_RUN),
    ],
)
def test_verdict_follows_the_rule(sign, trained, untrained, expected):
    criteria = [Criterion("", [Cell("t", row, "m")], sign * 20, is_upper_bound=sign < 0) for row in range(len(trained))]
    samples = {"m": trained, "untrained m": untrained}
    verdict = Claim("", criteria).get_verdict(lambda cell: [sign * value for value in samples[cell.measure][cell.row]])
    assert verdict == expected


def test_estimate_effect_pairs_the_scores_of_one_row():
    values = {"a": [11, 52, 93], "b": [10, 50, 90]}
    paired = Criterion("", [Cell("t", "row", "a"), Cell("t", "row", "b")], 0)
    independent = paired._replace(cells=[Cell("t", "row", "a"), Cell("t", "other", "b")])
    half_width = 4.303 / 3**0.5
    expected = 2, 2 - half_width, 2 + half_width
    assert paired.estimate_effect(lambda cell: values[cell.measure]) == pytest.approx(expected, abs=1e-3)
    assert independent.estimate_effect(lambda cell: values[cell.measure]).low < -50


# Where the papers print no value: one that fits their text.
STATED_VALUES = {
    ("pretraining", "all three stages", "SR"): 75,
    ("pretraining", "the joint stage alone", "SR"): 20,
    ("vocabulary-long", "V=0", "navigation SR"): 7,
    ("vocabulary-long", "V=10", "navigation SR"): 75,
    ("vocabulary-long", "V=50", "navigation SR"): 70,
    ("speakers", "speakers learn", "% of variance by cluster"): 50,
    ("speakers", "speakers learn", "% found from every heading"): 50,
    ("language", "R2R", "SR, 5 to 7 hops"): 70,
    ("language", "R2R", "SR, 8 to 10 hops"): 40,
    ("language", "R2R", "learned minus raw rho"): 0.29,
    ("language", "R2R", "learned rho, first message"): 0.3,
    ("language", "R2R", "learned rho, last message"): 0.2,
    ("language", "R2R", "learned rho, last history"): 0.4,
    ("gridworld", "passive", "p(optimal action | message, view)"): 1,
    ("gridworld", "passive", "look-ahead"): 0,
    ("gridworld", "passive-memory", "look-ahead"): 2,
    ("gridworld", "passive", "million steps to optimal"): 18,
    ("gridworld", "passive-memory", "million steps to optimal"): 4,
    ("gridworld", "active", "million steps to optimal"): 9,
    ("gridworld", "deadends", "eps-greedy reward"): 0.85,
    ("gridworld", "deadends-memory", "eps-greedy reward"): 0.96,
    ("gridworld", "active", "eps-greedy asks"): 2.06,
    ("gridworld", "active", "early share of asks"): 0.9,
    ("gridworld", "active-blind", "eps-greedy asks"): 9.76,
    ("gridworld", "active-memory", "eps-greedy asks"): 2,
    ("gridworld", "active-memory", "share of asks at junctions"): 0.9,
} | {("gridworld", row, "eps-greedy return"): 1 for row in ("passive", "active", "active-blind", "active-memory")}
UNTRAINED_VALUES = dict.fromkeys(CELLS, 0)
PAPER_VALUES = UNTRAINED_VALUES | {
    cell: STATED_VALUES[cell] if cell in STATED_VALUES else EXPERIMENTS[cell.table].paper_values[cell.row][cell.measure]
    for cell in CELLS
    if not cell.measure.startswith("untrained ")
}
TESTABLE_NAVIGATION = [claim for claim in NAVIGATION if claim.criteria]


def make_scores(
    values, seeds=20, recipe="paper", preset="full", data="Matterport3D houses, caption features", **source
):
    """A value is a number for every seed, or a list of them."""
    ranks = [Cell("gridworld", cell.row, name) for cell in values for name in ("reward", "steps to optimal")]
    source = {"code": "current", "run": "./run", "release": emnav.VERSION} | source
    return Scores(
        Score(table, row, recipe, seed, measure, np.broadcast_to(value, seeds)[seed], preset, data, **source)
        for ((table, row, measure), value), seed in itertools.product(
            (dict.fromkeys(ranks, 1) | values).items(), range(seeds)
        )
    )


def list_verdicts(scores):
    return [judge_claim(claim, scores)[0] for claim in CLAIMS]


def test_paper_values_reproduce_every_testable_claim():
    assert sorted(list_verdicts(make_scores(PAPER_VALUES))) == [UNTESTABLE] + [REPRODUCED] * 25
    for criterion in itertools.chain(*(claim.criteria for claim in CLAIMS)):
        if criterion.reported:
            effect = criterion.estimate_effect(lambda cell: [PAPER_VALUES[cell]] * 2).mean
            assert float(criterion.reported.strip("~")) == pytest.approx(effect, abs=0.051)


def test_agents_that_learn_nothing_reproduce_no_claim():
    assert sorted(list_verdicts(make_scores(UNTRAINED_VALUES))) == [UNTESTABLE] + [NOT_REPRODUCED] * 25


def test_claim_that_untrained_agents_also_pass_is_never_reproduced():
    copied = {cell: PAPER_VALUES[cell._replace(measure=cell.measure.removeprefix("untrained "))] for cell in CELLS}
    assert REPRODUCED not in list_verdicts(make_scores(copied))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"seeds": 4}, []),
        ({"seeds": 19}, TESTABLE_NAVIGATION),
        ({"recipe": "improved"}, []),
        ({"preset": "smoke"}, []),
        ({"run": "", "release": "0.4.0"}, []),
        ({"data": emnav.GENERATED}, GRIDWORLD),
        ({"data": "Matterport3D houses (5 of 72), caption features"}, GRIDWORLD),
    ],
)
def test_claim_needs_all_its_seeds_on_the_real_data(change, expected):
    scores = make_scores(PAPER_VALUES, **change)
    assert [claim for claim in CLAIMS if judge_claim(claim, scores)[0] == REPRODUCED] == expected
    assert f"Not run ({25 - len(expected)} of 26)" in format_verdicts(scores)


def test_samples_are_the_first_five_seeds():
    cell = Cell("table1", "R2R", "unseen SR")
    assert get_samples(make_scores({cell: range(20)}), "paper", cell) == [0, 1, 2, 3, 4]


def test_gridworld_samples_are_the_best_pairs_of_disjoint_groups():
    rewards = np.zeros(20)
    rewards[[5, 10, 11, 16, 19]] = 1, 1, 0.9, 0.5, 0.1
    steps = np.full(20, np.inf)
    steps[[5, 10, 16]] = 9, 3, 1
    cell = Cell("gridworld", "active", "asks")
    values = {
        cell: range(20),
        cell._replace(measure="reward"): rewards,
        cell._replace(measure="steps to optimal"): steps,
    }
    assert get_samples(make_scores(values), "paper", cell) == [10, 11, 2, 3, 19]


def test_claims_table_has_sentences_and_ignores_the_improved_recipe():
    scores = make_scores(PAPER_VALUES, code="other code").all + make_scores(UNTRAINED_VALUES, recipe="improved").all
    assert build_claims_block(Scores(scores)).rows[0] == [
        "The agents learn to navigate unseen houses",
        "reproduced (other code)",
        "SR in row L=12 minus SR in row L=0 is above 5.",
        "68.1",
        "68.1 [68.1, 68.1]",
        "0.0 [0.0, 0.0]",
        "0.0 [0.0, 0.0]",
    ]


def test_verdict_says_if_a_row_has_no_measured_plateau(monkeypatch):
    monkeypatch.delitem(navigation.PLATEAU_FACTORS, "L=12")
    assert judge_claim(CLAIMS[0], make_scores(PAPER_VALUES)) == (REPRODUCED, " (not known to have levelled)")


def test_long_table_scales_the_updates_of_the_paper_recipe_alone(monkeypatch):
    monkeypatch.setitem(navigation.PLATEAU_FACTORS, "L=3", 4)
    short, long = (get_specs(each, "quick") for each in (TABLE_3, navigation.lengthen_rows(TABLE_3)))
    expected = {"localisation_updates": 1200, "movement_updates": 1600, "navigation_updates": 24}
    assert long["L=3", "paper"].settings == short["L=3", "paper"].settings | expected
    for key in ("L=3", "improved"), ("L=12", "paper"):
        assert long[key].settings == short[key].settings


def test_long_table_names_its_rows_with_no_measured_plateau(monkeypatch):
    monkeypatch.setattr(navigation, "PLATEAU_FACTORS", dict.fromkeys(TABLE_3.rows, 2))
    assert navigation.lengthen_rows(TABLE_3).note == TABLE_3.note
    del navigation.PLATEAU_FACTORS["L=1"], navigation.PLATEAU_FACTORS["L=3"]
    assert navigation.lengthen_rows(TABLE_3).note.endswith("not known to have levelled: L=1, L=3.")


def test_navigation_null_scores_the_initial_weights(tmp_path):
    stages = dict.fromkeys(navigation.STAGE_SETTINGS, 0)
    evaluators = []
    for name, overrides in ("trained", {"pretraining_rate": 0.01}), ("initial", stages):
        settings = emnav.configure(preset="smoke", seed=3, **overrides)
        emnav.train(settings, emnav.load_data(None, settings), tmp_path / name)
        evaluators.append(emnav.open_run(tmp_path / name))
    trained, initial = evaluators
    assert CONTROLS["untrained grounding"](trained) == CONTROLS["grounding"](initial) != CONTROLS["grounding"](trained)


def test_gridworld_null_scores_the_initial_weights():
    overrides = {"channel": "active", "seeds": 3, "steps": 20_000}
    pairs = gridworld.AgentPairs(gridworld.Settings(**overrides), gridworld.MAZES["tmaze"])
    expected = gridworld.average_episode_metrics(gridworld.sum_episode_metrics(pairs.env, gridworld.evaluate(pairs)))
    assert evaluate_untrained_pairs(RunSpec("gridworld", overrides))["greedy"] == expected


def test_full_preset_has_the_sizes_and_the_single_rate_of_the_paper():
    settings = emnav.configure(preset="full")
    assert settings.layers == 3
    assert [(each.batch_size, each.learning_rate, each.lr_multipliers) for each in get_stages(settings)] == [
        (50, 1e-3, {})
    ] * 3


def test_joint_stage_alone_has_the_learning_rates_of_pretraining():
    whole, alone = (
        get_stages(spec.configure()) for spec in get_specs(EXPERIMENTS["pretraining"], "quick", "paper").values()
    )
    assert (alone[0].learning_rate, alone[0].lr_multipliers) == (whole[0].learning_rate, emnav.LR_MULTIPLIERS)
    assert whole[-1].lr_multipliers == {}


@pytest.mark.parametrize("preset", ["smoke", "quick", "full"])
def test_run_without_pretraining_gets_as_many_updates(preset):
    rows = get_specs(EXPERIMENTS["pretraining"], preset)
    for recipe in ("paper", "improved"):
        whole, alone = (
            get_stages(emnav.configure(**rows[row, recipe].overrides)) for row in EXPERIMENTS["pretraining"].rows
        )
        assert [(stage.name, len(stage.configs)) for stage in alone] == [
            ("navigation", sum(len(each.configs) for each in whole))
        ]


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ("up up up stay right up up stay right up up", 1),  # the paper's Figure 4
        ("stay up up up right up up right up up", 0),
        ("up up stay up right up up stay right up up", 0.5),
        ("up up up right up up right up up", 0),
    ],
)
def test_describe_protocol_finds_the_share_of_asks_at_junctions(actions, expected):
    episode = {"goal": [6, 6], "actions": actions.split(), "messages": [None] * len(actions.split())}
    assert protocol.describe_protocol(TMAZE, [episode])["asks_at_junctions"] == expected


@pytest.mark.parametrize(("symbol", "expected"), [(2, 1), (1, 16 / 18)])
def test_describe_protocol_counts_a_symbol_for_two_turns_as_ambiguous(symbol, expected):
    """Both turns of a route have the view ###, so with one symbol each of the 4 turns has a probability of 0.5."""
    episodes = [
        {
            "goal": goal,
            "actions": ["up", "up", "up", turn, "up", "up", turn, "up", "up"],
            "messages": [0, 0, 0, message, 0, 0, message, 0, 0],
        }
        for goal, turn, message in (([6, 6], "right", 1), ([6, 0], "left", symbol))
    ]
    assert protocol.describe_protocol(TMAZE, episodes)["optimal_action_probability"] == pytest.approx(expected)


def test_compute_early_share_compares_the_first_and_last_fifths():
    curves = [[8, 4, 99, 0, 0, 0, 0, 99, 1, 3], [3] * 10, [0] * 10]
    assert protocol.compute_early_share(np.transpose(curves).tolist()) == pytest.approx([0.75, 0.5, 0.5])
