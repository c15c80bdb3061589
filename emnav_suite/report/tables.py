"""One experiment's table: its cells, its blocks and its caption."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import emnav
from emnav_suite.analysis.statistics import compute_confidence_interval, format_mean_and_error
from emnav_suite.experiments.table import RECIPES, Experiment
from emnav_suite.report.markup import Block, format_latex
from emnav_suite.report.scores import Score, Scores
from emnav_suite.report.text import UNTRAINED, escape_markdown, is_subset, join_unique
from emnav_suite.runs.loading import EARLIER_NETWORKS
from emnav_suite.runs.papers import PAPERS

REPORTED = "reported"
SOURCE_LABELS = {REPORTED: REPORTED, "paper": "reproduced", "improved": "improved"}
RECIPE_LABELS = {"paper": "the paper's method", "improved": "the improved recipe"}
SOURCES_NOTE = "Reported is the paper's figure, reproduced is our run of its method, and improved is our own recipe."
EARLIER_NETWORKS_NOTE = (
    "In a row marked earlier networks, reproduced is the paper recipe before release 0.5.0, and not today's emnav.py."
)
OUTDATED_NOTE = "† Measured with an earlier release, and not yet run again."
LONG_RUNS_NOTE = " The paper's recipe needs 30M steps: `--recipe paper` or `--preset full` runs it."
SCRIPTS_NOTE = "Edited scripts: {}. With two seeds or more, a difference has Welch's 95% interval."
MAX_COLUMNS = 9


def get_recipe_label(recipe: str) -> str:
    """An edited script's label is its name."""
    return RECIPE_LABELS.get(recipe, recipe)


def add_provenance_label(label: str, scores: list[Score]) -> str:
    provenances = sorted({score.provenance for score in scores} - {""}) if scores else ["failed or not run"]
    return f"{label} ({', '.join(provenances)})" if provenances else label


def format_difference(values: list[float], baseline: list[float], digits: int) -> str:
    """With its 95% interval, if each side has two values."""
    if values[1:] and baseline[1:]:
        return compute_confidence_interval(values, baseline).format(digits)
    return f"{fmean(values) - fmean(baseline):.{digits}f}"


class Table:
    """A cell's source is REPORTED, a recipe or a script; with a baseline, it is the difference of two sources."""

    def __init__(self, name: str, experiment: Experiment, scores: Scores) -> None:
        self.name = name
        self.experiment = experiment
        self.paper = PAPERS[experiment.method]
        self.scores = Scores(score for score in scores.all if score.table == name and score.row in experiment.rows)
        present = {score.recipe for score in self.scores.all}
        self.recipes = [recipe for recipe in RECIPES if recipe in present]
        self.scripts = sorted(present.difference(RECIPES))
        self.data_label = join_unique(score.data for score in self.scores.all)
        if is_subset(self.data_label):
            self.experiment = experiment._replace(paper_values={}, cited={})

    def get_values(self, row: str, measure: str, source: str) -> list[float]:
        return list(self.scores.get_values(self.name, row, measure, source).values())

    def format_cell(self, row: str, measure: str, source: str, baseline: str = "") -> str:
        if source == REPORTED:
            return str(self.experiment.paper_values.get(row, {}).get(measure, ""))
        column = self.experiment.columns[measure]
        values = self.get_values(row, measure, source)
        if not values:
            return ""
        if not baseline:
            text = column.show(values) if column.show else format_mean_and_error(values, column.digits)
            return f"{text} †" if self.scores.get_row(self.name, row, source)[0].is_outdated else text
        baseline_values = self.get_values(row, measure, baseline)
        return format_difference(values, baseline_values, column.digits) if baseline_values and not column.show else ""

    def get_sources(self) -> dict[tuple[str, ...], str]:
        """Return each column's source and baseline, with its label."""
        names = [REPORTED, *self.recipes] if self.experiment.paper_values else self.recipes
        sources: dict = {(name,): SOURCE_LABELS[name] for name in names}
        baselines = sorted(self.recipes, key=lambda recipe: recipe != self.paper.default_recipe)
        for script in self.scripts:
            sources[script,] = script
            sources |= {(script, name): f"{script} minus {SOURCE_LABELS[name]}" for name in baselines[:1]}
        return sources

    def build_blocks(self) -> list[Block]:
        experiment = self.experiment
        sources = self.get_sources()
        labels = list(sources.values())

        def format_cells(rows: Iterable[str], measures: Iterable[str]) -> list[str]:
            return [self.format_cell(row, m, *source) for row, m, source in itertools.product(rows, measures, sources)]

        def get_row_label(row: str) -> str:
            return add_provenance_label(row, [score for score in self.scores.all if score.row == row])

        def build_block(measures: Sequence[str], subheadings: list[str]) -> Block:
            rows = [[get_row_label(row), *format_cells([row], measures)] for row in experiment.rows]
            return Block(["", *measures], rows, subheadings)

        measures = [
            m for m, column in experiment.columns.items() if column.shown and any(format_cells(experiment.rows, [m]))
        ]
        if not (experiment.run_both_recipes or self.scripts):
            return [build_block(measures, [])]
        if len(experiment.rows) == 1:
            rows = [[measure, *format_cells(experiment.rows, [measure])] for measure in measures]
            blocks = [Block([*map(get_row_label, experiment.rows), *labels], rows)]
        else:
            blocks = [
                build_block(part, labels) for part in itertools.batched(measures, MAX_COLUMNS // len(sources) or 1)
            ]
        if experiment.cited:
            rows = [[agent, *map(str, values)] for agent, values in experiment.cited.items()]
            blocks.append(Block(["the paper cites (human language)", *experiment.columns], rows))
        return blocks

    def format_caption(self) -> str:
        """What the table's runs share. The report's scope has the sizes, and what the two recipes are."""
        experiment = self.experiment
        scores = self.scores.all
        trained = [s for s in scores if s.recipe in RECIPES and "method" not in experiment.rows[s.row]]
        presets = sorted({(score.recipe, score.preset) for score in trained}, reverse=True)
        recipes = " and ".join(f"{get_recipe_label(recipe)} ({preset} preset)" for recipe, preset in presets)
        if len(presets) == 2 and presets[0][1] == presets[1][1]:
            recipes = f"both recipes, {presets[0][1]} preset"
        data = ""
        pair_counts = {1 + max(score.seed for score in row) for row in self.scores.rows.values()}
        seeds = f"Mean ± SEM of {join_unique(sorted(pair_counts))} pairs"
        if self.paper.uses_houses:
            data = self.data_label
            if not any(measure.startswith("seen") for measure in experiment.columns):
                data = f"R2R val-unseen; {data}"
            counts = set(Counter((score.row, score.recipe, score.measure) for score in scores).values())
            seeds = "One seed" if counts == {1} else f"Mean ± SEM of {join_unique(sorted(counts))} seeds"
        sentences = [f"{part[0].upper()}{part[1:]}." for part in (data, recipes, seeds) if part] + [experiment.note]
        notes = {
            SCRIPTS_NOTE.format(", ".join(self.scripts)): self.scripts,
            EARLIER_NETWORKS_NOTE: any(score.provenance == EARLIER_NETWORKS for score in scores),
            OUTDATED_NOTE: any(score.is_outdated for score in scores),
            "Generated houses cannot be compared with the paper's.": emnav.GENERATED in data,
            "This is a subset of the data, so the paper's figures are left out.": is_subset(data),
            UNTRAINED: any(score.preset == "smoke" for score in scores),
        }
        return " ".join(filter(None, sentences + [note for note in notes if notes[note]]))

    def format_markdown(self) -> str:
        heading = f"## {self.experiment.title}"
        if not self.scores.all:
            return f"{heading}\n\nNo runs."
        caption = escape_markdown(self.format_caption())
        if self.experiment.run_both_recipes and self.paper.required_settings.keys() - self.recipes:
            caption += LONG_RUNS_NOTE
        return "\n\n".join([heading, caption, *map(Block.format_markdown, self.build_blocks())])

    def format_latex(self) -> str:
        title = re.sub(r"(Table \d): (.*)", r"The paper's \1, on \2", self.experiment.title)  # LaTeX numbers it too
        return format_latex(title, f"{self.format_caption()} {SOURCES_NOTE}", self.build_blocks())
