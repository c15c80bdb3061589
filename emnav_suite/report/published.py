"""The published scores in docs/results.csv, and the parts of the docs that are generated from them."""

import re
from collections.abc import Iterable
from pathlib import Path

import emnav
from emnav_suite.claims.verdict import RULE
from emnav_suite.experiments import EXPERIMENTS
from emnav_suite.io import write_text
from emnav_suite.report.results import Results
from emnav_suite.report.scores import Scores, read_scores
from emnav_suite.report.summary import format_headline, format_summary
from emnav_suite.report.tables import Table
from emnav_suite.report.verdicts import REAL_HOUSES, build_claims_block

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE / "docs" if (PACKAGE / "docs").is_dir() else PACKAGE.parent / "docs"  # installed, or in the repository
PAGES = ("results.md", "../README.md")
REGION = re.compile(r"(<!-- made: (\S+) -->\n).*?(<!-- end -->)", re.S)


def refresh_page(page: str, scores: Scores) -> str:
    """Generate what stands between each `<!-- made: NAME -->` and `<!-- end -->`."""

    def format_region(name: str) -> str:
        if name in EXPERIMENTS:
            return Table(name, EXPERIMENTS[name], scores).format_markdown()
        if name == "claims":
            return f"{RULE}\n\n{build_claims_block(scores).format_markdown()}"
        if name == "headline":
            return format_headline(scores)
        return format_summary(scores, "quick")

    return REGION.sub(lambda match: f"{match[1]}{format_region(match[2])}\n{match[3]}", page)


def publish_scores(results: Results, names: Iterable[str], docs_directory: Path) -> None:
    """A new score replaces the old one for its seed, or the whole row if that is of other code."""
    pages = {docs_directory / name: (docs_directory / name).read_text(encoding="utf-8") for name in PAGES}
    experiments = {name: EXPERIMENTS[name] for name in names if f"made: {name} " in "".join(pages.values())}
    runs = {run.directory: run for run in results.runs}
    new_scores = []
    for score in results.get_scores(experiments).all:
        run = runs[results.directory / score.run]
        if run.code and not run.spec.script and (not run.spec.paper.uses_houses or score.data.startswith(REAL_HOUSES)):
            new_scores.append(score._replace(value=float(f"{score.value:.6g}"), code=run.code, run=""))
    message = "%s: none of the suite's runs is of the gridworld, or on all the real houses"
    emnav.check_input(new_scores, message, results.directory)

    # Two versions of the code never share a row.
    renewed = {score[:3]: score.code for score in new_scores}
    path = docs_directory / "results.csv"
    old_scores = read_scores(path).all if path.exists() else []
    kept = [score for score in old_scores if renewed.get(score[:3]) in (None, score.code)]
    scores = Scores(sorted({score[:5]: score for score in kept + new_scores}.values()))
    scores.write(path)
    for page, text in pages.items():
        write_text(page, refresh_page(text, scores))
