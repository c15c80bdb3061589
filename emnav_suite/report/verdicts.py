"""The papers' claims, judged from per-seed scores."""

from functools import partial

from emnav_suite.claims.papers import CLAIMS
from emnav_suite.claims.verdict import NOT_RUN, PAIR_COUNT, SAMPLE_COUNT, Cell, Claim
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.experiments.navigation import PLATEAU_FACTORS
from emnav_suite.experiments.table import IMPROVED, PAPER
from emnav_suite.report.markup import Block
from emnav_suite.report.scores import Scores
from emnav_suite.report.tables import add_provenance_label

REAL_HOUSES = "Matterport3D houses,"  # all of them: a subset is counted in parentheses before the comma


def select_best_pairs(scores: Scores, row: str, recipe: str) -> list[int]:
    """Return the best pair of each of SAMPLE_COUNT disjoint groups: by greedy reward, then by steps to optimal."""
    rewards, steps = (scores.get_values("gridworld", row, name, recipe) for name in ("reward", "steps to optimal"))
    if len(rewards) < (PAIR_COUNT if recipe == PAPER else SAMPLE_COUNT):
        return []
    ranked = sorted(rewards, key=lambda pair: (-rewards[pair], steps[pair], pair))
    return [next(pair for pair in ranked if pair % SAMPLE_COUNT == group) for group in range(SAMPLE_COUNT)]


def get_samples(scores: Scores, recipe: str, cell: Cell) -> list[float]:
    """Return SAMPLE_COUNT values of trained agents, on all the real houses or in the gridworld, or else none."""
    is_gridworld = cell.table == "gridworld"
    values = {
        score.seed: score.value
        for score in scores.get_row(cell.table, cell.row, recipe)
        if score.measure == cell.measure
        and score.preset != "smoke"
        and not score.is_outdated
        and (is_gridworld or score.data.startswith(REAL_HOUSES))
    }
    seeds = select_best_pairs(scores, cell.row, recipe) if is_gridworld else range(SAMPLE_COUNT)
    return [values[seed] for seed in seeds] if values.keys() >= set(seeds) else []


def judge_claim(claim: Claim, scores: Scores) -> tuple[str, str]:
    """Return the verdict, and a label for what qualifies it."""
    verdict = claim.get_verdict(partial(get_samples, scores, PAPER))
    cells = [cell for criterion in claim.criteria for cell in criterion.cells]
    if verdict == NOT_RUN or not cells:
        return verdict, ""
    label = add_provenance_label("", [s for cell in cells for s in scores.get_row(cell.table, cell.row, PAPER)])
    if any(cell.table != "gridworld" and cell.row not in PLATEAU_FACTORS for cell in cells):
        label += " (not known to have levelled)"
    return verdict, label


def build_claims_block(scores: Scores) -> Block:
    """A line for each criterion. The improved recipe's interval is shown, and never changes a verdict."""
    rows = []
    for claim in CLAIMS:
        heading = [claim.text, "".join(judge_claim(claim, scores))]
        if claim.obstacle:
            rows.append([*heading, claim.obstacle, "", "", "", ""])
        for criterion in claim.criteria:
            table, _, measure = criterion.cells[0]
            cells = []
            for each, recipe in (criterion, PAPER), (criterion.null, PAPER), (criterion, IMPROVED):
                interval = each.estimate_effect(partial(get_samples, scores, recipe))
                cells.append(interval.format(EXPERIMENTS[table].columns[measure].digits) if interval else "")
            rows.append([*heading, str(criterion), criterion.reported, *cells])
            heading = ["", ""]
    return Block(["claim", "verdict", "criterion", "reported", "reproduced", "null", "improved"], rows)
