"""Assemble report.md, and write it with results.csv, figures/ and latex/."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import emnav
from emnav_suite.claims.papers import CLAIMS
from emnav_suite.claims.verdict import NOT_RUN, RULE, UNTESTABLE
from emnav_suite.experiments import DEFAULT_EXPERIMENTS, EXPERIMENTS, gridworld, navigation
from emnav_suite.experiments.table import IMPROVED, PAPER, RECIPES, Experiment
from emnav_suite.io import log, write_text
from emnav_suite.report import examples, gridworld_figures, navigation_curves, navigation_figures
from emnav_suite.report.markup import format_latex
from emnav_suite.report.published import DOCS
from emnav_suite.report.results import Results
from emnav_suite.report.scores import Scores
from emnav_suite.report.summary import format_summary
from emnav_suite.report.tables import SOURCES_NOTE, Table, get_recipe_label
from emnav_suite.report.text import UNTRAINED, escape_markdown, format_code_span, is_untrained
from emnav_suite.report.verdicts import build_claims_block, judge_claim
from emnav_suite.runs.loading import Run

GENERATED_BANNER = (
    "> **The navigation results are from generated houses, and cannot be compared with the paper's.** For Matterport3D,"
    " give `--download`; `docs/data.md` has the details. The gridworld needs no data."
)
NO_TRACES = "Not made: `all --only figures` plays the runs for it, if the data has val-unseen houses."


def select_experiments(results: Results) -> dict[str, Experiment]:
    """Return those that have a run. One of the extras needs a run that the default tables lack."""
    default_runs = results.get_runs(DEFAULT_EXPERIMENTS)
    return {
        name: experiment
        for name, experiment in EXPERIMENTS.items()
        if any(name in DEFAULT_EXPERIMENTS or run not in default_runs for run in results.get_runs({name: experiment}))
    }


def format_link(target: Path, directory: Path) -> str:
    directory = directory.resolve()
    if target.drive != directory.drive:
        return target.as_uri()
    return quote(Path(os.path.relpath(target, directory)).as_posix())


def format_warnings(results: Results, runs: set[Run]) -> Iterator[str]:
    if results.is_generated:
        yield GENERATED_BANNER
    if is_untrained(runs):
        yield f"> **{UNTRAINED}**"
    if counts := Counter(run.provenance for run in runs if run.provenance):
        sources = ", ".join(f"{counts[provenance]} from {provenance}" for provenance in sorted(counts))
        yield (
            f"> **Of the {len(runs)} runs shown, some are not known to come from today's code: {sources}.** Their rows"
            " say so, and a row's command may give other figures today. `all` trains them again, and deletes nothing."
        )


def format_appendix(results: Results, experiments: dict[str, Experiment], notes: Sequence[str]) -> Iterator[str]:
    facts = [format_code_span(note) for note in notes]
    if absent := [name for name in EXPERIMENTS if name not in experiments]:
        facts.append(f"Tables not run: {', '.join(absent)}. `all --only NAME` makes one.")
    if count := len(results.all_runs) - len(results.get_runs(experiments)):
        facts.append(
            "Runs not shown, being older, of another preset, recipe, data or setting, or of an edited script that"
            f" `all --script` did not train: {count}."
        )
    commands = [
        [name, row_name, format_code_span(str(row.spec)).replace("|", r"\|")]
        for name, experiment in experiments.items()
        for (row_name, _), row in results.get_rows(experiment).items()
        if row.runs
    ]
    yield "# The runs"
    yield "\n".join(f"- {fact}" for fact in facts)
    yield "A row's command also needs the `--data` of its runs, if they had one."
    yield emnav.format_markdown_table(["table", "row", "command"], commands)


def get_figure_directory(results: Results, source: str) -> Path:
    return results.directory / ("figures" if source in RECIPES else f"figures-{source}")


def draw_navigation_figures(results: Results, scores: Scores) -> Iterator[str]:
    """Curves have every recipe and script. Of our runs, the paper's figures show its method, and others ours."""
    directory = results.directory / "figures"
    rows = results.get_rows(navigation.FIGURES)
    trained = {source: row.runs for (name, source), row in rows.items() if name == "r2r"}
    traced = {source: kept for source, runs in trained.items() if (kept := [run for run in runs if run.arrays])}
    games = [run for (name, _), row in rows.items() if name == "cvdn" for run in row.runs if run.arrays]
    yield examples.format_dialog_table(games[0]) if games else f"## Table 5: a CVDN dialog\n\n{NO_TRACES}"
    yield "## Figures"
    yield navigation_curves.draw_learning_curves(trained, directory)
    yield navigation_curves.draw_scores_by_vocabulary(results.get_rows(EXPERIMENTS["vocabulary"]), directory)
    if not traced:
        yield f"### Figures 3a and 4 to 7\n\n{NO_TRACES}"
        return
    yield navigation_curves.draw_scores_by_hops(traced, directory)
    yield navigation_curves.draw_similarity_by_turn(traced, directory)
    improved_runs = traced.pop(IMPROVED, None) if PAPER in traced else None
    for source, runs in traced.items():
        directory = get_figure_directory(results, source)
        if source not in RECIPES:
            yield f"## Figures: {escape_markdown(source)}"
        yield navigation_figures.draw_grounding(runs[0], scores, directory)
        yield navigation_figures.draw_messages_by_heading(runs[0], directory)
        yield navigation_figures.draw_messages_by_cluster(runs[0], directory)
        example_runs = improved_runs if improved_runs and source == PAPER else runs  # these two are not the paper's
        yield navigation_curves.draw_channel_robustness(example_runs, directory)
        yield examples.draw_episode(example_runs[0], directory)


def draw_gridworld_figures(results: Results) -> Iterator[str]:
    runs: dict[str, dict[str, Run]] = {}
    for (name, source), row in results.get_rows(EXPERIMENTS["gridworld"]).items():
        if row.runs:
            runs.setdefault(source, {})[name] = row.runs[0]
    for source in runs:
        yield f"## Figures: {escape_markdown(get_recipe_label(source))}"
        yield gridworld_figures.draw_figures(runs[source], get_figure_directory(results, source))


def write_report(results: Results, notes: Sequence[str] = ()) -> Scores:
    directory = results.directory
    experiments = select_experiments(results)
    cause = "; ".join([f"no table has a finished run at the {results.preset} preset", *results.errors[:1]])
    emnav.check_input(experiments, f"{directory}: {cause}. No report was written")
    errors = [f"Unreadable: {error}" for error in results.errors]
    all_scores = results.get_scores(EXPERIMENTS)  # a claim may rest on a table that only repeats others' runs
    scores = Scores(score for score in all_scores.all if score.table in experiments)
    tables = [Table(name, experiment, scores) for name, experiment in experiments.items()]

    def format_tables(group: dict[str, Experiment]) -> list[str]:
        return [table.format_markdown() for table in tables if table.name in group]

    with emnav.lock_directory(directory):
        scores.write(directory / "results.csv")
        for table in tables:
            if table.scores.all:
                write_text(directory / "latex" / f"{table.name}.tex", table.format_latex())
        parts = [
            "# Results",
            *format_warnings(results, results.get_runs(experiments)),
            format_summary(all_scores, results.preset),
            f"See also [the published verdicts]({format_link(DOCS / 'results.md', directory)}).",
        ]
        if any(judge_claim(claim, all_scores)[0] not in (NOT_RUN, UNTESTABLE) for claim in CLAIMS):
            block = build_claims_block(all_scores)
            parts += "# The claims", RULE, block.format_markdown()
            write_text(
                directory / "latex/claims.tex",
                format_latex("The claims", f"{RULE.replace('*', '')} {SOURCES_NOTE}", [block]),
            )
        parts += [
            "# The navigation paper",
            *format_tables(navigation.EXPERIMENTS),
            *draw_navigation_figures(results, scores),
            *format_tables(navigation.EXTRA_EXPERIMENTS),
            "# The gridworld paper",
            *format_tables(gridworld.EXPERIMENTS | gridworld.EXTRA_EXPERIMENTS),
            *draw_gridworld_figures(results),
            *format_appendix(results, experiments, [*notes, *errors]),
        ]
        write_text(directory / "report.md", "\n\n".join(filter(None, parts)) + "\n")
    log("\n".join([*errors, f"The report is {directory / 'report.md'}"]))
    return scores
