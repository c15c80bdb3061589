"""The half page that opens a report: what reproduced, what did not, and what the papers did not test."""

from collections import defaultdict
from statistics import fmean

import emnav
import gridworld
from emnav_suite.claims.papers import CLAIMS
from emnav_suite.claims.verdict import NOT_RUN, PAIR_COUNT, SAMPLE_COUNT, VERDICTS
from emnav_suite.experiments import EXPERIMENTS, navigation
from emnav_suite.experiments.table import IMPROVED, PAPER
from emnav_suite.report.scores import Scores
from emnav_suite.report.tables import OUTDATED_NOTE, SOURCE_LABELS, SOURCES_NOTE, Table, add_provenance_label
from emnav_suite.report.text import escape_markdown, join_unique
from emnav_suite.report.verdicts import judge_claim

HEADLINES = {
    "R2R success in unseen houses, %": ("table1", "R2R", "unseen SR"),
    "CVDN goal progress in unseen houses, m": ("table2", "CVDN", "unseen GP"),
    "gridworld: mean reward, passive listener": ("gridworld", "passive", "eps-greedy reward"),
    "gridworld: asks of the best active listener": ("gridworld", "active", "best pair's asks"),
}
# A sentence appears if all of its scores are there. Each says what was measured, whichever way that fell.
FINDINGS: dict[str, list[tuple[str, str, str, str]]] = {
    "With its speakers frozen at their random start, the paper's method has an SR of {:.0f}, against {:.0f} when they"
    " learn.": [
        ("speakers", "frozen speakers", "SR", PAPER),
        ("speakers", "speakers learn", "SR", PAPER),
    ],
    "With its Guide muted, the paper's method has an SR of {:.0f}.": [("controls", "R2R", "known, mute-guide", PAPER)],
    "Three hand-coded symbols, with no training, have an SR of {:.0f}.": [
        ("hand-coded", "hand-coded, L=3", "SR", IMPROVED)
    ],
    "When the two agents see different features, the improved recipe has an SR of {:.0f}, and {:.0f} with frozen"
    " speakers.": [
        ("views", "L=12, learned", "SR", IMPROVED),
        ("views", "L=12, frozen speakers", "SR", IMPROVED),
    ],
}


def format_headline(scores: Scores) -> str:
    rows = []
    for label, (name, row, measure) in HEADLINES.items():
        table = Table(name, EXPERIMENTS[name], scores)
        cells = [table.format_cell(row, measure, source) for source in SOURCE_LABELS]
        if any(cells[1:]):
            rows.append([label, *cells])
    text = emnav.format_markdown_table(["", *SOURCE_LABELS.values()], rows) if rows else ""
    return f"{text}\n\n{OUTDATED_NOTE}" if "†" in text else text


def format_verdicts(scores: Scores) -> str:
    claims_by_verdict = defaultdict(list)
    for claim in CLAIMS:
        verdict, label = judge_claim(claim, scores)
        claims_by_verdict[verdict].append(claim.text + label)
    lines = [
        f"- **{verdict.capitalize()} ({len(claims)}).** {'. '.join(claims)}."
        for verdict in VERDICTS
        if (claims := claims_by_verdict[verdict])
    ]
    if missing_count := len(claims_by_verdict[NOT_RUN]):
        lines.append(
            f"- **Not run ({missing_count} of {len(CLAIMS)}).** `--only claims` makes their runs: {SAMPLE_COUNT} seeds"
            f" in the real houses, and {PAIR_COUNT} gridworld pairs for 30M steps."
        )
    return "\n".join(lines)


def format_findings(scores: Scores) -> str:
    lines = []
    for sentence, cells in FINDINGS.items():
        if all(values := [scores.get_values(*cell) for cell in cells]):
            line = "- " + sentence.format(*(fmean(each.values()) for each in values))
            row_scores = [score for table, row, _, recipe in cells for score in scores.get_row(table, row, recipe)]
            mark = " †" if any(score.is_outdated for score in row_scores) else ""
            lines.append(add_provenance_label(line, row_scores) + mark)
    return "\n".join(["What the papers did not test:", "", *lines]) if lines else ""


def format_scope(scores: Scores, preset: str) -> str:
    sentences = [f"**Scope.** {SOURCES_NOTE}"]
    if data := join_unique(
        score.data.partition(";")[0] for score in scores.all if score.table in navigation.EXPERIMENTS
    ):
        settings = emnav.configure(recipe=PAPER, preset=preset)
        updates = " + ".join(str(len(stage.configs)) for stage in emnav.get_stages(settings))
        sentences.append(
            f"Navigation uses {escape_markdown(data)}, where the paper used ResNet-18's. The paper's method keeps"
            f" the additions that `docs/method.md` names. Its default run has {updates} updates, with"
            f" {settings.layers} of the paper's 3 layers and a batch of {settings.pretraining_batch}, then"
            f" {settings.navigation_batch}, where it has 50."
        )
    if any(score.table == "gridworld" for score in scores.all):
        short, long = (gridworld.PRESET_STEPS[name] / 1e6 for name in ("quick", "full"))
        sentences.append(
            f"In the gridworld, quick is {short:g}M steps and full {long:g}M, with one setting, where the"
            " paper reports the best of a sweep."
        )
    return " ".join([*sentences, '"Not reproduced" here does not say that a paper is wrong.'])


def format_summary(scores: Scores, preset: str) -> str:
    parts = format_verdicts(scores), format_headline(scores), format_findings(scores), format_scope(scores, preset)
    return "\n\n".join(filter(None, parts))
